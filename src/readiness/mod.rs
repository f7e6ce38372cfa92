//! poll, select and epoll, and the wait inside a blocking call. Each spins for a bounded time, and then sleeps.
//!
//! A socket can change its path while a thread waits on it. These rules keep that out of the program's sight:
//!
//! - poll and select note each socket's revision before they sleep, and ask again if it has moved.
//! - Bytes that a wait has called readable stay readable through a hand-back, and room that it has reported stays
//!   usable.
//! - An edge trigger fires only when a count of arrivals or of refused sends has grown. Those count over all paths.
//! - The kernel gets one poll entry for each of the program's, and epoll's events are fetched into an array of our own.
//! - A blocked send on TCP tries again only when the socket is writable, as the kernel's would.
//! - ppoll, pselect and epoll_pwait may sleep several times. The signals in their mask stay blocked in between.

pub mod epoll;
mod pace;
mod poll;
mod select;
mod sleep;
mod spin;
mod waiter;

pub use poll::{concerns, is_within_limit, poll};
pub use select::{Sets, select, wait_for_sets, wait_for_sets_within};
pub use sleep::{Limit, Patience};
pub use spin::spin_until;
pub use waiter::{Try, Waiter, wait_until, watch};
