//! The events of a descriptor, and the library's own use of poll.

#![allow(unsafe_code, reason = "rustix's poll cannot pass over a negative number")]

use std::time::Duration;

use rustix::event::epoll::EventFlags;

use super::fd::Fd;
use super::{Result, clock, syscall};

bitflags::bitflags! {
    /// As poll has them. epoll's low bits are the same.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct Events: u16 {
        const IN = libc::POLLIN as u16;
        const PRI = libc::POLLPRI as u16;
        const OUT = libc::POLLOUT as u16;
        const ERR = libc::POLLERR as u16;
        const HUP = libc::POLLHUP as u16;
        const NVAL = libc::POLLNVAL as u16;
        const RDHUP = libc::POLLRDHUP as u16;

        const READABLE = (libc::POLLIN | libc::POLLRDNORM) as u16;
        const WRITABLE = (libc::POLLOUT | libc::POLLWRNORM) as u16;
        /// All that concerns receiving.
        const INPUT = (libc::POLLIN | libc::POLLRDNORM | libc::POLLPRI | libc::POLLRDBAND | libc::POLLRDHUP) as u16;
        /// All that concerns sending.
        const OUTPUT = (libc::POLLOUT | libc::POLLWRNORM | libc::POLLWRBAND) as u16;
        /// These are reported without being asked for.
        const UNASKED = (libc::POLLERR | libc::POLLHUP) as u16;
        const _ = !0;
    }
}

impl Events {
    /// These events if `condition` holds, and otherwise none.
    #[inline]
    pub fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::empty() }
    }

    #[inline]
    pub fn from_epoll(flags: EventFlags) -> Self {
        Self::from_bits_retain(flags.bits() as u16)
    }

    #[inline]
    pub fn to_epoll(self) -> EventFlags {
        EventFlags::from_bits_retain(self.bits().into())
    }
}

/// `struct pollfd`. rustix's cannot hold the negative numbers that poll passes over.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PollEntry {
    pub fd: Fd,
    pub wanted: Events,
    pub found: Events,
}

const _: () = assert!(size_of::<PollEntry>() == size_of::<libc::pollfd>());

impl PollEntry {
    pub const UNUSED: Self = Self::new(Fd::NONE, Events::empty());

    pub const fn new(fd: Fd, wanted: Events) -> Self {
        Self { fd, wanted, found: Events::empty() }
    }
}

pub fn wait(entries: &mut [PollEntry], limit: Option<Duration>) -> Result<usize> {
    let mut limit = limit.map(clock::timespec);
    let limit = limit.as_mut().map_or(std::ptr::null_mut(), std::ptr::from_mut);
    // SAFETY: the entries and the time-out are writable, and outlive the call.
    unsafe { syscall!(SYS_ppoll, entries.as_mut_ptr(), entries.len(), limit, 0, 8) }
}

/// The events that `fd` has now.
pub fn now(fd: Fd, wanted: Events) -> Events {
    let mut entries = [PollEntry::new(fd, wanted)];
    let _ = wait(&mut entries, Some(Duration::ZERO));
    entries[0].found
}

/// A time-out as poll and epoll_wait take it.
pub fn milliseconds(limit: Option<Duration>) -> i32 {
    limit.map_or(-1, |limit| limit.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128) as i32)
}
