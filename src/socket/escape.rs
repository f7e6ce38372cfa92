//! Takes a connection off its lane before its descriptor is used where the hooks cannot follow.

use super::backlog;
use crate::connection::{Connection, Handle, table};
use crate::readiness::wait_until;
use crate::stream::Successor;
use crate::sys::fd::{self, Fd};
use crate::wire::Reason;
use crate::{connection, setup};

/// Hands back, waits until the kernel socket has all that the library owes it, and then calls `finish`.
pub fn release(handle: Handle, successor: Successor, reason: Reason, mut finish: impl FnMut(&mut Connection, Reason)) {
    let Some(locked) = handle.lock().and_then(backlog::finish_writes) else { return };
    wait_until(locked, None, |connection| {
        if connection.check_socket() && connection.state.is_managed() {
            connection.io.try_release(successor, reason).then(|| finish(connection, reason))
        } else {
            connection.veto(reason);
            Some(())
        }
    });
}

/// Keeps the connection on TCP for good. The program goes on using it through the hooks.
pub fn pin(fd: Fd, reason: Reason) {
    if let Some(handle) = table::handle(fd).filter(|_| !setup::stands_aside()) {
        release(handle, Successor::Itself, reason, |connection, reason| connection.io.pin(reason));
    }
}

/// As [`pin`], for a feature that only the kernel has.
#[cold]
pub fn pin_for(fd: Fd, feature: &'static str) {
    pin_with_detail(fd, Reason::SocketOption, feature);
}

#[cold]
pub fn pin_with_detail(fd: Fd, reason: Reason, feature: &'static str) {
    if let Some(handle) = table::handle(fd).filter(|_| !setup::stands_aside()) {
        handle.update(|connection| connection.io.options.note_kernel_only(feature));
        release(handle, Successor::Itself, reason, |connection, reason| connection.io.pin(reason));
    }
}

/// Makes the descriptor work for code that knows nothing of the library.
#[inline]
pub fn escape(fd: Fd, reason: Reason) {
    if let Some(handle) = table::handle(fd).filter(|_| !setup::stands_aside()) {
        release(handle, Successor::Other, reason, Connection::escape);
    }
}

/// Makes a call that uses these descriptors where the hooks cannot follow.
pub fn after_escape<T>(fds: impl IntoIterator<Item = Fd>, reason: Reason, call: impl FnOnce() -> T) -> T {
    fds.into_iter().for_each(|fd| escape(fd, reason));
    call()
}

/// `copy` has come from some process's descriptor `fd`. If that was this process, the hooks do not follow the copy.
pub fn escape_if_copied(fd: Fd, copy: Fd) {
    if table::is_tracked(fd) && fd::inode(fd) == fd::inode(copy) {
        escape(fd, Reason::UntrackedIo);
    }
}

/// Lets every connection escape, and keeps all later ones on TCP.
pub fn escape_all(reason: Reason) {
    if !setup::stands_aside() {
        setup::veto(reason);
        escape_open(reason);
    }
}

/// Lets every connection that is open now escape.
pub fn escape_open(reason: Reason) {
    for handle in connection::all() {
        release(handle, Successor::Other, reason, Connection::escape);
        handle.update(|connection| {
            connection.with_waiters(|waiters, socket| waiters.memberships.leave(socket.mode(), |_| true))
        });
    }
}

/// Gives the kernel's epoll sets the program's own data back, for a socket that has escaped.
pub(super) fn leave_sets(fd: Fd) {
    table::handle(fd).and_then(|handle| {
        handle.update(|connection| {
            connection.with_waiters(|waiters, socket| waiters.memberships.leave(socket.mode(), |_| true))
        })
    });
}
