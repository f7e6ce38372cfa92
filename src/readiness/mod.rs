//! poll, select and epoll, and the wait inside a blocking call. Each spins for a bounded time, and then sleeps.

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
pub use waiter::{Stop, Waiter, wait_until, watch};
