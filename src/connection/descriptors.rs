//! The program's descriptors for one socket, and the library's own once those are gone.

use std::time::Duration;

use log::Level;
use smallvec::SmallVec;

use super::epoll::Fate;
use super::ownership::INHERITED_NUMBERS;
use super::{Connection, table};
use crate::sys::fd::Fd;
use crate::sys::private::PrivateFd;
use crate::sys::{Result, fd};

pub struct Descriptors {
    program: SmallVec<[Fd; 2]>,
    /// Keeps the socket open after the program has closed it.
    keeper: Option<PrivateFd>,
    /// Calls that are in the kernel by themselves. One that began before connect could swallow a record.
    direct_calls: u32,
    /// Whether code that knows nothing of the library may use the socket.
    has_escaped: bool,
}

impl Descriptors {
    pub(super) fn new(fd: Fd) -> Self {
        Self { program: [fd].into_iter().collect(), keeper: None, direct_calls: 0, has_escaped: false }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.program.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.program.clear();
    }

    /// Whether an heir could find one of them, and miss another.
    pub(super) fn may_hide_one(&self) -> bool {
        self.program.len() > 1 && self.program.iter().any(|fd| fd.0 >= INHERITED_NUMBERS)
    }

    pub(super) fn has_direct_calls(&self) -> bool {
        self.direct_calls != 0
    }

    pub(super) fn has_escaped(&self) -> bool {
        self.has_escaped
    }

    pub(super) fn note_escape(&mut self) {
        self.has_escaped = true;
    }

    pub fn contains(&self, fd: Fd) -> bool {
        self.program.contains(&fd)
    }

    pub fn survives_exec(&self) -> bool {
        self.program.iter().any(|&fd| fd::survives_exec(fd))
    }

    /// A call is about to go straight to the kernel.
    pub fn begin_direct_call(&mut self) {
        self.direct_calls += 1;
    }

    pub fn end_direct_call(&mut self) {
        self.direct_calls = self.direct_calls.saturating_sub(1);
    }

    /// Takes `fd` off the program's descriptors, and gives another of them if there is one.
    fn remove(&mut self, fd: Fd) -> Option<Fd> {
        self.program.retain(|known| *known != fd);
        self.program.first().copied()
    }

    pub(super) fn reset_in_child(&mut self) {
        self.direct_calls = 0;
        self.has_escaped = false;
    }
}

/// What is left to do for a descriptor that is being closed.
pub enum Closure {
    /// The library has forgotten it, and the program's own call can close it.
    ByKernel,
    /// Close it by [`Connection::close_descriptor`] before the lock is given up, and then linger for this long.
    Now(Fate, Option<Duration>),
    /// The library has no descriptor to spare, so this one must serve until the stream has settled.
    OnceSettled(Fate),
}

impl Connection {
    pub fn add_descriptor(&mut self, fd: Fd) {
        self.descriptors.program.push(fd);
        if table::can_track(fd) {
            table::set_socket(fd, self.handle);
        }
    }

    /// Makes the library use the socket through `fd`, since the descriptor that it used is about to be closed.
    fn use_descriptor(&mut self, fd: Fd) {
        self.subscription.cancel_tcp();
        self.news.recheck();
        self.io.tcp.use_descriptor(fd);
    }

    /// Gives the connection a descriptor of the library's own.
    fn keep_open(&mut self) -> bool {
        let Ok(keeper) = PrivateFd::duplicate(self.io.fd()) else { return false };
        self.use_descriptor(keeper.get());
        self.descriptors.keeper = Some(keeper);
        true
    }

    /// Gives up the number `fd`, if the library's own descriptor for the socket has it.
    pub fn move_keeper(&mut self, fd: Fd) {
        if self.descriptors.keeper.as_ref().is_some_and(|keeper| keeper.get() == fd) && self.keep_open() {
            self.waiters.sleepers.wake();
        }
    }

    /// Whether closing one descriptor would end this process's use of the stream.
    pub fn ends_with_next_close(&self) -> bool {
        self.state.is_managed() && self.descriptors.program.len() == 1 && self.calls.is_empty()
    }

    /// The program is closing `fd`.
    pub fn prepare_close(&mut self, fd: Fd) -> Closure {
        self.journal.log(Level::Trace, format_args!("close({fd})"));
        if self.state.is_managed() && (self.drop_if_lost(fd) || !self.check_socket()) {
            return Closure::ByKernel;
        }
        let other = self.descriptors.remove(fd);
        if other.is_none() && self.state.is_connected() && !self.calls.is_empty() && self.keep_open() {
            // As in the kernel, a call that is blocked on the socket keeps it open. It must not sleep on the old number.
            self.waiters.sleepers.wake();
            return Closure::Now(Fate::StaysWithLibrary, None);
        } else if !self.state.is_managed() {
            // Nothing says whether a relative holds a socket that the kernel alone serves.
            self.drop_descriptor(fd, if other.is_none() { Fate::StaysWithRelative } else { Fate::StaysWithProgram });
            return Closure::ByKernel;
        } else if let Some(other) = other {
            self.use_descriptor(other);
            return Closure::Now(Fate::StaysWithProgram, None);
        }
        self.close();
        let is_shared = self.ownership.is_shared();
        if is_shared {
            // The caller has waited for all that the other holders need.
            self.io.stream.ending.abandon();
        }
        let fate = |if_last| if is_shared { Fate::StaysWithRelative } else { if_last };
        if !self.is_unsettled() && self.io.options.may_linger {
            // The kernel's close may sleep, so it must not come under the lock.
            let _ = self.close_descriptor(fd, fate(Fate::Closes), || Ok(0));
            Closure::ByKernel
        } else if !self.is_unsettled() {
            Closure::Now(fate(Fate::Closes), None)
        } else if self.keep_open() {
            Closure::Now(fate(Fate::StaysWithLibrary), self.io.tcp.stop_lingering())
        } else {
            self.descriptors.program.push(fd);
            Closure::OnceSettled(fate(Fate::Closes))
        }
    }

    /// Frees the number `fd` by `close`. Under the lock, no other thread can reach the kernel socket in between, or find
    /// the entry on a reused number.
    pub fn close_descriptor(&mut self, fd: Fd, fate: Fate, close: impl FnOnce() -> Result<usize>) -> Result<usize> {
        self.descriptors.remove(fd);
        self.waiters.memberships.close_descriptor(fd, fate);
        if self.io.fd() == fd {
            self.use_descriptor(Fd::NONE);
        }
        let result = close();
        self.ownership.renew_notes(&mut self.io);
        table::clear_socket(fd, self.handle);
        result
    }

    /// Forgets `fd`, and makes no call on it.
    pub fn drop_descriptor(&mut self, fd: Fd, fate: Fate) {
        let other = self.descriptors.remove(fd);
        self.waiters.memberships.close_descriptor(fd, fate);
        table::clear_socket(fd, self.handle);
        self.use_descriptor(other.unwrap_or(Fd::NONE));
        if other.is_none() {
            self.close();
        }
    }

    /// Closes a connection whose last descriptor went while calls were blocked on it, once the last of those has left.
    pub fn close_if_orphaned(&mut self) {
        if self.descriptors.is_empty() && self.state.is_connected() && self.calls.is_empty() {
            self.io.tcp.stop_lingering();
            self.close();
        }
    }

    /// Forgets `fd` if it has been closed past the hooks, and so may stand for another file now. Returns whether it has.
    fn drop_if_lost(&mut self, fd: Fd) -> bool {
        let is_lost = self.io.tcp.is_lost_at(fd);
        if is_lost {
            self.drop_descriptor(fd, Fate::Closes);
        }
        is_lost
    }

    /// Makes sure of the number by which the library uses the socket. Returns whether the stream still needs it.
    pub fn check_socket(&mut self) -> bool {
        while self.drop_if_lost(self.io.fd()) {}
        self.state.needs_stream()
    }

    /// Puts another socket behind all of the program's descriptors.
    pub fn replace_socket(&mut self, socket: Fd) {
        self.use_descriptor(self.io.fd());
        let replace = || self.descriptors.program.iter().for_each(|&fd| _ = fd::replace(socket, fd));
        self.waiters.memberships.across_replacement(replace);
    }
}
