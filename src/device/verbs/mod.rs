//! The real device: owning handles for libibverbs and librdmacm objects.

mod cm;
mod lane_device;
mod library;
mod maps;
pub mod monitor;
mod objects;
mod queue_pair;

pub use cm::{CmEvent, CmId, EventChannel, Greeting};
pub use lane_device::Verbs;
pub(crate) use library::LIBRARY;
pub use library::{has_devices, load, sysfs};
pub(crate) use objects::forget_contexts;
