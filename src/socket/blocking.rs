//! The kernel's ways of blocking, which sends and receives have in common: time-outs, signals and restarts.

use std::ops::ControlFlow::{Break, Continue};
use std::time::Duration;

use super::{Real, exit};
use crate::connection::{Connection, Direction, Locked, table};
use crate::lane::Caller;
use crate::readiness::{Stop, Waiter};
use crate::stream::Progress;
use crate::sys::fd::Fd;
use crate::sys::{Errno, Result};

/// One send or receive of the program's.
pub(super) trait Transfer {
    const DIRECTION: Direction;

    /// One try. It gives `None` when the call is over.
    fn attempt(&mut self, connection: &mut Connection, is_signalled: bool) -> Result<Option<Progress>>;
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

/// Why a call has ended before its time.
pub(super) enum Halt {
    Failed(Errno),
    /// Another thread has closed the socket.
    Closed,
    /// The descriptor may have changed its meaning, so the call starts over as the kernel's would.
    Restart,
}

/// Makes the call on a managed connection. Gives `None` if it must start over.
#[inline]
pub(super) fn complete<T: Transfer>(locked: Locked, fd: Fd, transfer: &mut T) -> Option<Result<usize>> {
    let outcome = run(locked, fd, transfer);
    conclude(outcome, transfer.moved(), fd)
}

/// What a call on `fd` gives that has ended so, and has moved so many bytes. `None` if it must start over.
#[inline]
pub(super) fn conclude(outcome: Result<(), Halt>, moved: usize, fd: Fd) -> Option<Result<usize>> {
    match (outcome, moved) {
        (Err(Halt::Restart), 0) => None,
        // The socket has been closed past the hooks, and a file has its number.
        (Err(Halt::Failed(Errno(libc::ENOTSOCK))), 0) => {
            super::closing::forget(fd);
            None
        }
        (Err(Halt::Failed(error)), 0) => Some(Err(error)),
        (Err(Halt::Closed), moved) => {
            exit::wait_for_exit();
            Some(if moved == 0 { Err(Errno::BADF) } else { Ok(moved) })
        }
        (_, moved) => Some(Ok(moved)),
    }
}

#[inline]
fn run<T: Transfer>(locked: Locked, fd: Fd, transfer: &mut T) -> Result<(), Halt> {
    let handle = locked.handle();
    let (mut waiter, mut has_tried) = (Waiter::new(handle, Some(T::DIRECTION)), false);
    // Declared after the waiter, so that the lock is gone before that is dropped.
    let mut locked = locked;
    if transfer.listens(&mut locked) {
        has_tried = true;
        let Some(unserved) = waiter.listen(locked, |locked| transfer.finish_short(locked)).or(Err(Halt::Closed))?
        else {
            return Ok(());
        };
        locked = unserved;
    }
    loop {
        let outcome = waiter.run(locked, |connection, is_signalled| {
            if !connection.is_connected() && !transfer.is_lending() {
                return Break(Err(if has_tried { Halt::Closed } else { Halt::Restart }));
            }
            has_tried = true;
            match transfer.attempt(connection, is_signalled) {
                Ok(progress) => progress.map_or(Break(Ok(())), Continue),
                Err(error) => Break(Err(fail(connection, error, transfer.moved()))),
            }
        });
        match outcome {
            Ok(outcome) => return outcome,
            Err(Stop::Gone) => return Err(if has_tried { Halt::Closed } else { Halt::Restart }),
            Err(Stop::TimedOut) => return Err(Halt::Failed(Errno::AGAIN)),
            Err(Stop::Signalled) if transfer.moved() != 0 || !waiter.restart() => {
                return Err(Halt::Failed(Errno::INTR));
            }
            Err(Stop::Signalled) => {
                locked = handle.lock().filter(|locked| locked.has_descriptor(fd)).ok_or(Halt::Restart)?
            }
        }
    }
}

/// A call that has moved bytes returns their count, and leaves the error for the next.
pub(super) fn fail(connection: &mut Connection, error: Errno, moved: usize) -> Halt {
    connection.note_look();
    // A splice gets EMFILE from the library itself.
    if moved != 0 && error != Errno::MFILE {
        connection.keep_error(error);
    }
    Halt::Failed(error)
}

/// Whether a call with these flags gives up where it would have to wait.
#[inline]
pub(super) fn caller(connection: &mut Connection, flags: i32, direction: Direction) -> Caller {
    let gives_up = flags & libc::MSG_DONTWAIT != 0 || connection.likely_wait_limit(direction) == Some(Duration::ZERO);
    if gives_up { Caller::NonBlocking } else { Caller::Blocking }
}

/// Makes the call on a connection that is not managed, and lets `count` note its outcome.
pub(super) fn pass_to_kernel(
    locked: Locked,
    mut real: impl Real,
    count: impl FnOnce(&mut Connection, Result<usize>),
) -> Result<usize> {
    let handle = locked.handle();
    if locked.is_closed() {
        drop(locked);
        exit::wait_for_exit();
        return real();
    }
    locked.update(Connection::begin_direct_call);
    let result = real();
    handle.update(|connection| {
        connection.end_direct_call();
        count(connection, result);
    });
    result
}

/// Leaves an error for the next call, since a call of several steps has moved bytes already.
pub(super) fn keep_error(fd: Fd, error: Errno) {
    if let Some(locked) = table::lock(fd).filter(|locked| locked.is_managed()) {
        locked.update(|connection| connection.keep_error(error));
    }
}
