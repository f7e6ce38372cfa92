//! epoll over any mix of connections and kernel descriptors, at a cost that follows the busy ones alone.
//!
//! A registration on a lane is hot or cold. Hot ones are looked at in memory at every wait. One that stays quiet has
//! its bell armed and turns cold, and the kernel's set then tells when the bell rings.

mod control;
mod scan;
mod wait;

pub use control::control;
pub use scan::expose;
pub(super) use scan::expose_to_poll;
pub use wait::{Clock, wait};
