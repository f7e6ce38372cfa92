//! The end of the process, which closes every connection.
//!
//! The library's exit handler is registered before any other, so that it runs last.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU32};

use super::backlog::settle;
use super::{backlog, quiesce};
use crate::connection::{Connection, Handle};
use crate::durations;
use crate::readiness::watch;
use crate::stream::Wait;
use crate::sys::clock::Instant;
use crate::sys::{lock, thread};
use crate::{connection, setup, transport};

/// The thread that is ending the process, or zero. It guards no other memory.
static EXITING: AtomicI32 = AtomicI32::new(0);

/// Closes every connection as the process ends, and waits until all accepted bytes are safe.
pub fn close_at_exit() {
    if quiesce::is_at_work() && !connection::are_unused_since_fork() {
        close_all();
    }
}

/// It is kept apart from the caller, which may have no thread-local storage.
#[inline(never)]
fn close_all() {
    EXITING.store(thread::id(), Relaxed);
    let handles = connection::all();
    let each = || handles.iter().copied().filter_map(Handle::lock);
    // All start together, so that the waits overlap.
    for locked in
        each().filter_map(backlog::finish_writes).filter(|locked| locked.state.is_managed() && locked.is_ours())
    {
        locked.update(Connection::await_reader);
    }
    for locked in each().filter_map(backlog::await_reader) {
        locked.update(|connection| {
            if connection.state.is_managed() {
                connection.close();
                connection.ownership.departure_wait(&connection.io.stream);
            } else if connection.state.is_connected() {
                connection.note_departure();
            }
        });
    }
    // Bytes that only this process has are worth any wait. Those in the kernel outlive it, if the peer is just slow.
    let deadline = Instant::now() + durations::EXIT_WAIT;
    for &handle in &handles {
        match handle.lock().filter(|locked| locked.is_unsettled() && locked.ownership.is_shared()) {
            Some(locked) => watch(locked, |connection| {
                let wait =
                    connection.ownership.departure_wait(&connection.io.stream).filter(|_| Instant::now() < deadline)?;
                Some(Wait::Change(wait.deadline().or(Some(deadline))))
            }),
            None => settle(handle, Some(deadline)),
        }
        if handle.lock().is_some_and(|locked| locked.io.stream.output.has_spooled_bytes()) {
            settle(handle, None);
        }
    }
    transport::await_removal();
}

/// A thread that finds its connection closed by exit must see no error, so it waits for the end of the process.
pub(super) fn wait_for_exit() {
    let exiting = EXITING.load(Relaxed);
    while exiting != 0 && exiting != thread::id() && !setup::stands_aside() {
        lock::wait(&AtomicU32::new(0), 0, None);
    }
}
