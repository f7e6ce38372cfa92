//! Waits for the work that a connection has accepted, and has yet to finish.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::connection::{self, Connection, Handle, Locked};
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

/// Whether a shutdown has returned before its FIN since the last fork. It guards no other memory.
static MAY_OWE_FIN: AtomicBool = AtomicBool::new(false);

pub(super) fn note_owed_fin() {
    MAY_OWE_FIN.store(true, Relaxed);
}

/// Waits until each stream that is shut down has left its lane, which takes only the peer's device. If this process were
/// killed before that, a child would keep the socket open with no FIN.
pub fn finish_shutdowns() {
    if !MAY_OWE_FIN.load(Relaxed) || !MAY_OWE_FIN.swap(false, Relaxed) {
        return;
    }
    let deadline = Instant::now() + durations::RESEND_WAIT;
    connection::all().into_iter().filter_map(Handle::lock).for_each(|locked| await_fin(locked, deadline));
}

pub(super) fn await_fin(locked: Locked, deadline: Instant) {
    let is_due = |connection: &Connection| connection.io.stream.output.is_leaving_for_fin();
    if is_due(&locked) {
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
