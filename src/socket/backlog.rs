//! Waits for the work that a connection has accepted, and has yet to finish.

use crate::connection::{Handle, Locked};
use crate::readiness::wait_until;
use crate::sys::clock::Instant;

/// Waits until the asynchronous writes have been sent. The kernel would have waited for them in io_submit, so a
/// shutdown or a close may follow them at once.
pub(super) fn finish_writes(mut locked: Locked) -> Option<Locked> {
    let handle = locked.handle();
    while locked.has_asynchronous_writes() {
        wait_until(locked, None, |connection| (!connection.has_asynchronous_writes()).then_some(()));
        locked = handle.lock()?;
    }
    Some(locked)
}

/// Waits until a closed connection needs its socket no more.
pub(super) fn settle(handle: Handle, deadline: Option<Instant>) {
    if let Some(locked) = handle.lock().filter(|locked| locked.is_unsettled()) {
        wait_until(locked, deadline, |connection| (!connection.is_unsettled()).then_some(()));
    }
}
