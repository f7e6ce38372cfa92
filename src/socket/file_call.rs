//! What splice and sendfile have in common: a call of many steps between a connection and a pipe or file.
//!
//! It looks its two descriptors up once. Between its steps it holds nothing but its [record](calls).

use std::ops::ControlFlow::{self, Break, Continue};

use super::blocking::{self, Halt};
use super::quiesce;
use crate::connection::{self, Connection, Direction, Handle, Locked, calls, vforked};
use crate::lane::Caller;
use crate::readiness::{Stop, Waiter};
use crate::stream::{Progress, Wait};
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

/// One try, with the connection locked. It gets the number that the call's file has now.
pub(super) trait Attempt<T>: FnMut(&mut Connection, Fd) -> Result<ControlFlow<T, Wait>> {}

impl<T, F: FnMut(&mut Connection, Fd) -> Result<ControlFlow<T, Wait>>> Attempt<T> for F {}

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
        work: impl FnOnce(&mut Self) -> Result<(), Halt>,
    ) -> Option<Result<usize>> {
        let handle = locked.handle();
        let mut call = Self { handle, direction, waiter: Waiter::new(handle, None), has_waited: false, moved: 0 };
        call.waiter.renew(Some(direction));
        locked.update(|connection| connection.enter_call_with(file));
        let (outcome, moved) = (work(&mut call), call.moved);
        drop(call);
        if direction == Direction::Send && matches!(outcome, Err(Halt::Failed(Errno::PIPE))) {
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

    /// Repeats `attempt` until it breaks off, and waits for the socket in between as it says.
    pub fn step<T>(&mut self, mut attempt: impl Attempt<T>) -> Result<T, Halt> {
        let (locked, mut is_lending) = (self.handle.lock().ok_or(Halt::Closed)?, false);
        let outcome = self.waiter.run(locked, |connection, _| {
            let Some(file) = connection.file_of_call() else { return Break(None) };
            if !connection.is_connected() && !is_lending {
                return Break(Some(Err(Halt::Closed)));
            }
            match attempt(connection, file) {
                Ok(Break(found)) => Break(Some(Ok(found))),
                Ok(Continue(wait)) => {
                    is_lending = wait.is_loan();
                    self.has_waited |= wait.is_like_tcp();
                    Continue(Progress::waiting(wait))
                }
                Err(error) => Break(Some(Err(blocking::fail(connection, error, self.moved)))),
            }
        });
        match outcome {
            Ok(Some(outcome)) => outcome,
            Ok(None) | Err(Stop::Signalled) => Err(self.after_signal()),
            Err(Stop::TimedOut) => Err(Halt::Failed(Errno::AGAIN)),
            Err(Stop::Gone) => Err(Halt::Closed),
        }
    }

    fn after_signal(&mut self) -> Halt {
        if self.has_waited && !self.waiter.restart() { Halt::Failed(Errno::INTR) } else { Halt::Restart }
    }

    /// Waits until the socket is writable, if its mode allows.
    pub fn await_room(&mut self) -> Result<(), Halt> {
        self.step(|connection: &mut Connection, _| {
            if !connection.poll(Events::OUT).is_empty() {
                Ok(Break(()))
            } else if blocking::caller(connection, 0, Direction::Send) == Caller::NonBlocking {
                Err(Errno::AGAIN)
            } else {
                Ok(Continue(Wait::Ready(Events::OUT)))
            }
        })
    }

    /// Sleeps until the pipe may have `events`. The socket's time-out does not apply.
    pub fn await_pipe(&mut self, events: Events) -> Result<(), Halt> {
        let pipe = self.step(|connection: &mut Connection, pipe: Fd| {
            connection.prepare_sleep_on_file();
            if pipe.is_none() { Err(Errno::BADF) } else { Ok(Break(pipe)) }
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
        connection::update_all(|connection| connection.keep_files(&(first..=last)));
    }
}
