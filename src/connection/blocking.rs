//! Whether a call blocks, and for how long.
//!
//! The kernel has these settings, and a raw system call or another holder can change them unseen. So it is asked before a
//! call sleeps. It is also asked before a call gives up, unless nothing points to either.

use std::time::Duration;

use super::notes::{Note, Notes};
use crate::raw_calls;
use crate::sys::fd::Fd;
use crate::sys::{fd, net};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Receive,
    Send,
}

impl Direction {
    /// The direction whose time-out this option at level SOL_SOCKET sets.
    pub fn of_timeout(option: i32) -> Option<Self> {
        const SO_RCVTIMEO_NEW: i32 = 66;
        const SO_SNDTIMEO_NEW: i32 = 67;
        match option {
            libc::SO_RCVTIMEO | SO_RCVTIMEO_NEW => Some(Self::Receive),
            libc::SO_SNDTIMEO | SO_SNDTIMEO_NEW => Some(Self::Send),
            _ => None,
        }
    }

    fn timeout_option(self) -> i32 {
        match self {
            Self::Receive => libc::SO_RCVTIMEO,
            Self::Send => libc::SO_SNDTIMEO,
        }
    }

    fn negative_note(self) -> Note {
        match self {
            Self::Receive => Note::NegativeReceiveTimeout,
            Self::Send => Note::NegativeSendTimeout,
        }
    }

    fn bit(self) -> u32 {
        1 << self as u32
    }
}

#[derive(Clone, Copy, Default)]
pub struct Blocking {
    /// For each direction, how long the kernel last said that a call may wait. `None` is for ever.
    last_limits: [Option<Duration>; 2],
    /// For each direction, whether the program has changed nothing through the hooks since.
    is_known: [bool; 2],
    /// Whether a setting has been seen to change past the hooks.
    has_changed_unseen: bool,
    /// A bit for each direction whose time-out is negative. That means "do not wait", and reads back as "for ever".
    negative_timeouts: u32,
    /// Whether other processes have the socket, so that those bits are kept in its notes.
    is_shared: bool,
}

impl Blocking {
    pub(super) fn new(is_nonblocking: bool) -> Self {
        Self { last_limits: [is_nonblocking.then_some(Duration::ZERO); 2], is_known: [true; 2], ..Self::default() }
    }

    /// An accepted socket has its listener's time-outs.
    pub(super) fn for_accepted(self, is_nonblocking: bool) -> Self {
        Self {
            negative_timeouts: self.negative_timeouts,
            is_known: [is_nonblocking; 2],
            ..Self::new(is_nonblocking || self.negative_timeouts != 0)
        }
    }

    /// How long a call may wait, by the kernel's settings now. `None` is for ever.
    pub fn wait_limit(&mut self, socket: Fd, direction: Direction) -> Option<Duration> {
        let last = self.last_wait_limit(direction);
        let is_known = std::mem::replace(&mut self.is_known[direction as usize], true);
        let is_trusted = is_known && !self.is_shared && !self.has_changed_unseen;
        if last == Some(Duration::ZERO) && is_trusted && raw_calls::has_found_none() {
            return last;
        }
        let limit = if fd::is_nonblocking(socket) { Some(Duration::ZERO) } else { self.timeout(socket, direction) };
        self.has_changed_unseen |= is_known && limit != last;
        self.last_limits[direction as usize] = limit;
        limit
    }

    /// Whether [`Blocking::wait_limit`] is zero, for one system call less.
    pub fn never_waits(&self, socket: Fd, direction: Direction) -> bool {
        fd::is_nonblocking(socket)
            || (self.has_negative_timeout(socket, direction) && self.timeout(socket, direction) == Some(Duration::ZERO))
    }

    /// As [`Blocking::wait_limit`], but a limit that allows waiting may be out of date.
    #[inline]
    pub fn likely_wait_limit(&mut self, socket: Fd, direction: Direction) -> Option<Duration> {
        match self.last_wait_limit(direction) {
            Some(Duration::ZERO) => self.wait_limit(socket, direction),
            limit => limit,
        }
    }

    #[inline]
    pub fn last_wait_limit(&self, direction: Direction) -> Option<Duration> {
        self.last_limits[direction as usize]
    }

    /// The program may have changed a setting.
    pub fn forget_wait_limits(&mut self) {
        self.last_limits = [Some(Duration::ZERO); 2];
        self.is_known = [false; 2];
    }

    fn timeout(&self, socket: Fd, direction: Direction) -> Option<Duration> {
        let limit: libc::timeval = net::option(socket, libc::SOL_SOCKET, direction.timeout_option()).ok()?;
        let limit = Duration::new(limit.tv_sec as u64, limit.tv_usec as u32 * 1000);
        (!limit.is_zero() || self.has_negative_timeout(socket, direction)).then_some(limit)
    }

    fn has_negative_timeout(&self, socket: Fd, direction: Direction) -> bool {
        match self.is_shared {
            true => Notes(socket).has(direction.negative_note()),
            false => self.negative_timeouts & direction.bit() != 0,
        }
    }

    pub(super) fn share(&mut self, socket: Fd) {
        self.is_shared = true;
        for direction in [Direction::Receive, Direction::Send] {
            if self.negative_timeouts & direction.bit() != 0 {
                let _ = Notes(socket).set(direction.negative_note(), true);
            }
        }
    }

    /// The kernel has taken a time-out from the program.
    pub fn note_timeout(&mut self, socket: Fd, direction: Direction, is_negative: bool) {
        let directions = &mut self.negative_timeouts;
        *directions = *directions & !direction.bit() | if is_negative { direction.bit() } else { 0 };
        if self.is_shared {
            let _ = Notes(socket).set(direction.negative_note(), is_negative);
        }
        self.forget_wait_limits();
    }
}
