//! The real device: owning handles for libibverbs and librdmacm objects.

mod cm;
mod context;
mod lane_device;
mod library;
mod maps;
pub mod monitor;
mod objects;
mod ports;
mod provider;
mod queue_pair;
mod shared_context;

use std::net::SocketAddr;
use std::sync::Arc;

pub use cm::{CmEvent, CmId, ConnectData, EventChannel, PathRecord, PortSpace};
pub use context::{Context, Port, fears_fork, outcome_of_fork_init};
pub use lane_device::Verbs;
pub(crate) use library::LIBRARY;
pub use library::{before_new_root, has_devices, has_new_root, is_load_settled, load, provided_devices, sysfs};
pub use ports::{has_port_on, host_has_devices};
pub(crate) use shared_context::SHARED_CONTEXTS;
pub use shared_context::{drop_alarms, note_removals, removal_alarms, share_with_program};

use crate::sys::Result;

/// A new identifier with a local address. `None` if no device that can carry a lane has that.
pub fn bind(channel: &Arc<EventChannel>, address: SocketAddr, space: PortSpace) -> Result<Option<CmId>> {
    // librdmacm opens a device for its first identifier, and `shared_context` then hides its descriptors.
    let _numbers = library::begin_opening();
    let id = CmId::new(channel, space)?;
    let is_usable = id.bind(address)?;
    if !id.shared_context().is_null() {
        shared_context::ensure(&id, address);
    }
    Ok(is_usable.then_some(id))
}

/// A forked child has none of its parent's devices.
pub(crate) fn forget_in_child() {
    context::forget_in_child();
    monitor::forget_in_child();
}
