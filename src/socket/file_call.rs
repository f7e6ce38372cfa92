//! What splice and sendfile have in common: a call of many steps between a connection and a pipe or file.
//!
//! It looks its two descriptors up once. Between its steps it holds nothing but its [record](calls).

use super::blocking;
use super::quiesce;
use crate::connection::{self, Connection, Direction, Handle, Locked, calls, vforked};
use crate::lane::Caller;
use crate::readiness::Waiter;
use crate::stream::{Attempt, Stop};
use crate::sys::fd::Fd;
use crate::sys::poll::{Events, PollEntry};
use crate::sys::{Errno, Result, signal};

pub(super) struct FileCall {
    handle: Handle,
    direction: Direction,
    waiter: Waiter,
    /// Whether it has waited where the kernel's call would, so that a signal may give EINTR.
    has_waited: bool,
    moved: usize,
}

impl Drop for FileCall {
    fn drop(&mut self) {
        calls::leave();
    }
}

impl FileCall {
    /// Lets `work` make the call. Gives `None` if it must start over.
    pub fn run(
        locked: Locked,
        [socket, file]: [Fd; 2],
        direction: Direction,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Option<Result<usize>> {
        let handle = locked.handle();
        let mut call = Self { handle, direction, waiter: Waiter::new(handle, None), has_waited: false, moved: 0 };
        call.waiter.renew(Some(direction));
        locked.update(|connection| connection.calls.enter_with(handle, file));
        let outcome = work(&mut call);
        let moved = call.moved;
        drop(call);
        if direction == Direction::Send && matches!(outcome, Err(Errno::PIPE)) {
            signal::raise(libc::SIGPIPE);
        }
        blocking::conclude(outcome, moved, socket)
    }

    pub fn moved(&self) -> usize {
        self.moved
    }

    /// As in the kernel, the socket's time-out starts again after each step.
    pub fn count(&mut self, moved: usize) {
        if moved != 0 {
            self.moved += moved;
            self.waiter.renew(Some(self.direction));
        }
    }

    /// Repeats `attempt` until it is done, and waits for the socket in between as it says. Each try is made with the
    /// connection locked, and gets the number that the call's file has now.
    pub fn step<T>(&mut self, mut attempt: impl FnMut(&mut Connection, Fd) -> Attempt<T>) -> Result<T> {
        let locked = self.handle.lock().ok_or(Errno::BADF)?;
        let mut is_lending = false;
        let outcome = self.waiter.run(locked, |connection, _| {
            // A signal handler has ended the record.
            let file = connection.calls.own_file().ok_or(Errno::INTR)?;
            if !connection.state.is_connected() && !is_lending {
                return Err(Errno::BADF.into());
            }
            let outcome = attempt(connection, file);
            if let Err(Stop::Wait(wait)) = outcome {
                is_lending = wait.is_loan();
                self.has_waited |= wait.is_like_tcp();
            }
            blocking::note_error(&mut connection.io, outcome, self.moved)
        });
        outcome.map_err(|error| if error == Errno::INTR { self.after_signal() } else { error })
    }

    fn after_signal(&mut self) -> Errno {
        if self.has_waited && !self.waiter.restart() { Errno::INTR } else { Errno::RESTART }
    }

    /// Waits until the socket is writable, if its mode allows.
    pub fn await_room(&mut self) -> Result<()> {
        self.step(|connection: &mut Connection, _| {
            if !connection.io.poll(Events::OUT).is_empty() {
                Ok(())
            } else if blocking::caller(&mut connection.io, 0, Direction::Send) == Caller::NonBlocking {
                Err(Errno::AGAIN.into())
            } else {
                Err(Stop::NO_ROOM)
            }
        })
    }

    /// Sleeps until the pipe may have `events`. The socket's time-out does not apply.
    pub fn await_pipe(&mut self, events: Events) -> Result<()> {
        let pipe = self.step(|connection: &mut Connection, pipe: Fd| {
            // It is woken if the pipe gets another number.
            connection.waiters.sleepers.add_current();
            if pipe.is_none() { Err(Errno::BADF.into()) } else { Ok(pipe) }
        })?;
        self.has_waited = true;
        self.waiter.renew(None);
        self.waiter.sleep_on(PollEntry::new(pipe, events)).map_err(|_| self.after_signal())?;
        self.waiter.renew(Some(self.direction));
        Ok(())
    }
}

/// Whether [`keep_for_calls`] may have anything to do.
#[inline]
pub fn is_in_call(fd: Fd) -> bool {
    calls::may_use(fd)
}

/// The program is about to close `fd`. A splice or sendfile that has it as its pipe or file goes on with a copy.
#[inline]
pub fn keep_for_calls(fd: Fd) {
    if is_in_call(fd) {
        keep_range_for_calls(fd.0 as u32, fd.0 as u32);
    }
}

/// As [`keep_for_calls`], for each number from `first` to `last`.
#[cold]
pub fn keep_range_for_calls(first: u32, last: u32) {
    let [first, last] = [first, last].map(|number| number.min(i32::MAX as u32) as i32);
    if calls::may_use_any(&(first..=last)) && quiesce::is_at_work() && !vforked::is_child() {
        connection::update_all(|connection| {
            if connection.calls.keep_files(&(first..=last)) {
                connection.waiters.sleepers.wake();
            }
        });
    }
}
