//! Waits for the work that a connection has accepted, and has yet to finish.

use crate::connection::{Connection, Handle, Locked};
use crate::durations;
use crate::readiness::{wait_until, watch};
use crate::stream::Wait;
use crate::sys::clock::Instant;

/// Waits until the asynchronous writes have been sent. The kernel would have waited for them in io_submit, so a
/// shutdown or a close may follow them at once.
pub(super) fn finish_writes(mut locked: Locked) -> Option<Locked> {
    let handle = locked.handle();
    while locked.io.requests.has_writes() {
        wait_until(locked, None, |connection| (!connection.io.requests.has_writes()).then_some(()));
        locked = handle.lock()?;
    }
    Some(locked)
}

/// Gives the peer a moment to read the last bytes from the lane.
pub(super) fn await_reader(locked: Locked) -> Option<Locked> {
    let handle = locked.handle();
    watch(locked, Connection::await_reader);
    handle.lock()
}

/// Waits until a stream that is shut down has left its lane, which mostly takes only the peer's device. If this process
/// were killed before that, another holder would keep the socket open with no FIN.
pub(super) fn await_fin(handle: Handle) {
    let is_due = |connection: &Connection| connection.io.stream.output.is_leaving_for_fin();
    if let Some(locked) = handle.lock().filter(|locked| is_due(locked)) {
        let deadline = Instant::now() + durations::RESEND_WAIT;
        watch(locked, |it| (is_due(it) && Instant::now() < deadline).then_some(Wait::Change(Some(deadline))));
    }
}

/// Waits until a closed connection needs its socket no more.
pub(super) fn settle(handle: Handle, deadline: Option<Instant>) {
    let is_in_time = || deadline.is_none_or(|deadline| Instant::now() < deadline);
    if let Some(locked) = handle.lock().filter(|locked| locked.is_unsettled()) {
        watch(locked, |connection| (connection.is_unsettled() && is_in_time()).then_some(Wait::Change(deadline)));
    }
}
