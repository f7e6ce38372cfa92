//! The kernel's ways of blocking, which sends and receives have in common: time-outs, signals and restarts.

use std::time::Duration;

use super::{Real, exit};
use crate::connection::{Connection, Direction, Io, Locked, table};
use crate::lane::Caller;
use crate::readiness::{Try, Waiter};
use crate::stream::{Attempt, Stop};
use crate::sys::fd::Fd;
use crate::sys::{Errno, Result};

/// One send or receive of the program's.
pub(super) trait Transfer {
    const DIRECTION: Direction;

    /// One try. It gives `Ok` when the call is over.
    fn attempt(&mut self, connection: &mut Connection, this_try: &mut Try) -> Attempt<()>;
    /// Whether the call starts with [`Waiter::listen`].
    fn listens(&mut self, _locked: &mut Locked) -> bool {
        false
    }
    /// Ends the call in the fewest steps, or does nothing.
    fn finish_short(&mut self, _locked: &mut Locked) -> bool {
        false
    }
    /// The bytes that the call has moved so far.
    fn moved(&self) -> usize;
    /// Whether the lane has its buffer, so that it must go on even if the socket is closed.
    fn is_lending(&self) -> bool;
}

/// Makes the call on a managed connection. Gives `None` if it must start over.
#[inline]
pub(super) fn complete<T: Transfer>(locked: Locked, fd: Fd, transfer: &mut T) -> Option<Result<usize>> {
    let outcome = run(locked, fd, transfer);
    conclude(outcome, transfer.moved(), fd)
}

/// What a call on `fd` gives that has ended so, and has moved so many bytes. `None` if it must start over.
#[inline]
pub(super) fn conclude(outcome: Result<()>, moved: usize, fd: Fd) -> Option<Result<usize>> {
    if outcome == Err(Errno::BADF) {
        // Another thread has closed the socket.
        exit::wait_for_exit();
    }
    match (outcome, moved) {
        (Err(Errno::RESTART), 0) => None,
        // The socket has been closed past the hooks, and a file has its number.
        (Err(Errno(libc::ENOTSOCK)), 0) => {
            super::closing::forget(fd);
            None
        }
        (Err(error), 0) => Some(Err(error)),
        (_, moved) => Some(Ok(moved)),
    }
}

#[inline]
fn run<T: Transfer>(locked: Locked, fd: Fd, transfer: &mut T) -> Result<()> {
    let handle = locked.handle();
    let mut waiter = Waiter::new(handle, Some(T::DIRECTION));
    // Declared after the waiter, so that the lock is gone before that is dropped.
    let mut locked = locked;
    let mut has_tried = transfer.listens(&mut locked);
    if has_tried {
        let Some(unserved) = waiter.listen(locked, |locked| transfer.finish_short(locked))? else { return Ok(()) };
        locked = unserved;
    }
    loop {
        let outcome = waiter.run(locked, |connection, this_try| {
            if !connection.state.is_connected() && !transfer.is_lending() {
                return Err(Errno::BADF.into());
            }
            has_tried = true;
            let outcome = transfer.attempt(connection, this_try);
            note_error(&mut connection.io, outcome, transfer.moved())
        });
        match outcome {
            Err(Errno::BADF) if !has_tried => return Err(Errno::RESTART),
            Err(Errno::INTR) if transfer.moved() == 0 && waiter.restart() => {
                locked = handle.lock().filter(|locked| locked.descriptors.contains(fd)).ok_or(Errno::RESTART)?
            }
            outcome => return outcome,
        }
    }
}

/// A call that has moved bytes returns their count, and leaves its error for the next.
#[inline]
pub(super) fn note_error<T>(io: &mut Io, outcome: Attempt<T>, moved: usize) -> Attempt<T> {
    if let Err(Stop::Error(error)) = outcome {
        io.note_look();
        // A splice gets EMFILE from the library itself.
        if moved != 0 && error != Errno::MFILE {
            io.keep_error(error);
        }
    }
    outcome
}

/// Whether a call with these flags gives up where it would have to wait.
#[inline]
pub(super) fn caller(io: &mut Io, flags: i32, direction: Direction) -> Caller {
    let gives_up = flags & libc::MSG_DONTWAIT != 0
        || io.options.blocking.likely_wait_limit(io.fd(), direction) == Some(Duration::ZERO);
    if gives_up { Caller::NonBlocking } else { Caller::Blocking }
}

/// Makes the call on a connection that is not managed, and lets `count` note its outcome.
pub(super) fn pass_to_kernel(
    locked: Locked,
    mut real: impl Real,
    count: impl FnOnce(&mut Connection, Result<usize>),
) -> Result<usize> {
    let handle = locked.handle();
    if locked.state.is_closed() {
        drop(locked);
        exit::wait_for_exit();
        return real();
    }
    locked.update(|connection| connection.descriptors.begin_direct_call());
    let result = real();
    handle.update(|connection| {
        connection.descriptors.end_direct_call();
        count(connection, result);
    });
    result
}

/// Leaves an error for the next call, since a call of several steps has moved bytes already.
pub(super) fn keep_error(fd: Fd, error: Errno) {
    if let Some(locked) = table::lock(fd).filter(|locked| locked.state.is_managed()) {
        locked.update(|connection| connection.io.keep_error(error));
    }
}
