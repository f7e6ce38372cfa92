//! One TCP socket of the program, under all its descriptors. It joins a stream to the kernel socket, and to all who
//! wait for it: threads, epoll sets, other holders and the background thread.
//!
//! A [`Handle`] names a connection, and locking it gives a view that can only be read. Every change is made inside
//! [`Locked::update`] or [`Locked::claim`], which then pass the news on. No method waits.
//!
//! Locks are taken in the order of [`crate::sys::lock::Rank`], always inside a [`crate::sys::thread::Section`].

mod activity;
pub mod admission;
pub mod agenda;
mod blocking;
pub mod calls;
mod descriptors;
pub mod epoll;
mod history;
mod idle;
mod io;
mod journal;
mod life;
mod mailbox;
mod news;
mod notes;
mod options;
pub mod ownership;
mod peers;
mod pollable;
mod pool;
pub mod restless;
mod reuse;
mod state;
mod subscription;
pub mod table;
mod tapped;
mod tcp;
mod tending;
pub mod vforked;
mod view;
mod waiters;
pub mod waker;

pub use blocking::Direction;
pub use descriptors::Closure;
pub use idle::{evict_quiet, note_fork};
pub use io::{Io, Request};
pub use notes::{Note, Way};
pub use options::{LARGEST_LOW_WATER, Options, is_routing_option, kernel_only_option};
pub use pollable::{Mode, Pollable, Sources};
pub use pool::{Handle, Locked, all, are_unused_since_fork, count, find, is_unused, update_all};
pub(crate) use pool::{POOL, UsedConnections};
pub use tcp::census_of;
pub use tending::Budget;
pub use view::update_all_pollable;
pub use waiters::Waiters;

pub struct Connection {
    handle: Handle,
    pub state: state::State,
    pub io: Io,
    pub descriptors: descriptors::Descriptors,
    pub calls: calls::Calls,
    pub waiters: Waiters,
    pub ownership: ownership::Ownership,
    reuse: reuse::Reuse,
    subscription: subscription::Subscription,
    idleness: idle::Idleness,
    pub activity: activity::Activity,
    pub journal: journal::Journal,
    news: news::News,
}

impl Connection {
    #[inline]
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// Whether this process may use the stream without asking another.
    #[inline]
    pub fn is_ours(&self) -> bool {
        !self.ownership.is_dormant() || !self.state.needs_stream()
    }

    /// Whether the program's calls go through a stream that this process may use.
    pub fn is_active(&self) -> bool {
        self.state.is_managed() && !self.ownership.is_dormant()
    }
}
