//! One TCP socket of the program, under all its descriptors. It joins a [`Stream`] to the kernel socket, and to all
//! who wait for it: threads, epoll sets, other holders and the background thread.
//!
//! A [`Handle`] names a connection, and locking it gives a view that can only be read. Every change is a method of
//! [`Connection`], made inside [`Locked::update`] or [`Locked::claim`], which then pass the news on. No method waits.
//!
//! Locks are taken in the order of [`crate::sys::lock::Rank`], always inside a [`crate::sys::thread::Section`].

mod activity;
pub mod admission;
pub mod agenda;
mod blocking;
mod busy;
pub mod calls;
mod descriptors;
mod diagnosis;
pub mod epoll;
mod escape;
mod idle;
mod journal;
mod mailbox;
mod news;
mod operations;
mod options;
pub mod ownership;
mod peers;
mod pool;
pub mod requests;
mod room;
mod rush;
mod sleeping;
mod state;
mod subscription;
pub mod table;
mod tapped;
mod tcp;
mod tending;
pub mod vforked;
pub mod waker;

pub use blocking::Direction;
pub use descriptors::Closure;
pub use idle::EVICTION_AGE;
pub use options::{LARGEST_LOW_WATER, Options, is_routing_option, kernel_only_option};
pub(crate) use pool::{EveryConnection, POOL};
pub use pool::{Handle, Locked, all, count, find, is_unused, update_all};
pub use sleeping::Sources;
pub use tcp::census_of;
pub use tending::Means;

use crate::stream::Stream;

pub struct Connection {
    handle: Handle,
    state: state::State,
    stream: Stream,
    tcp: tcp::Tcp,
    descriptors: descriptors::Descriptors,
    options: Options,
    requests: Option<Box<requests::Requests>>,
    registrations: epoll::Registrations,
    sleepers: waker::Sleepers,
    ownership: ownership::Ownership,
    sharing: ownership::Sharing,
    subscription: subscription::Subscription,
    idleness: Option<idle::Idleness>,
    busy: busy::Busy,
    activity: activity::Activity,
    journal: journal::Journal,
    news: news::News,
}
