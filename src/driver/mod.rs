//! Joins a stream to its TCP socket, its descriptors, the threads that wait for it, and the background thread.
//!
//! Locks are taken in this order, always inside a [`crate::sys::thread::Section`]: the pool, one connection, the list of
//! epoll sets, one epoll set, the AIO outbox, the service, the tap, the RDMA libraries, the private descriptors,
//! the heap.

mod blocking;
mod calls;
#[cfg(feature = "churn")]
mod churn;
mod connection;
mod idle;
mod inspect;
pub mod interest;
mod pool;
pub mod requests;
mod searches;
pub mod service;
pub mod setup;
pub mod share;
pub mod table;
mod tapped;
mod tcp;
pub mod waker;
mod watched;

pub use blocking::{Blocking, Direction};
pub use calls::LARGEST_LOW_WATER;
pub use connection::{Connection, Stage};
pub use pool::{Handle, Held, all, each_held, hold_all, is_unused, release_all};
pub use searches::{could_reach, load_libraries};
pub use tcp::Tcp;
