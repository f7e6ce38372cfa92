//! The library's own use of poll, epoll and eventfd.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{epoll_event, pollfd};

use super::loan::Loan;
use super::private::PrivateFd;
use super::{Result, clock, fd, syscall};

pub fn entry(fd: RawFd, events: i16) -> pollfd {
    pollfd { fd, events, revents: 0 }
}

pub fn wait(entries: &mut [pollfd], limit: Option<Duration>) -> Result<usize> {
    let mut limit = limit.map(clock::timespec);
    let limit = limit.as_mut().map_or(std::ptr::null_mut(), std::ptr::from_mut);
    // SAFETY: the entries and the time-out are writable, and outlive the call.
    unsafe { syscall!(SYS_ppoll, entries.as_mut_ptr(), entries.len(), limit, 0, 8) }
}

/// The events that `fd` has now.
pub fn now(fd: RawFd, events: i16) -> i16 {
    let mut entries = [entry(fd, events)];
    let _ = wait(&mut entries, Some(Duration::ZERO));
    entries[0].revents
}

pub fn epoll_create() -> Result<PrivateFd> {
    // SAFETY: no pointers.
    PrivateFd::adopt(unsafe { syscall!(SYS_epoll_create1, libc::EPOLL_CLOEXEC) }? as RawFd)
}

pub fn epoll_control(set: RawFd, operation: i32, fd: RawFd, events: u32, data: u64) -> Result<()> {
    let event = epoll_event { events, u64: data };
    // SAFETY: `event` outlives the call.
    unsafe { syscall!(SYS_epoll_ctl, set, operation, fd, &raw const event) }.map(drop)
}

pub fn epoll_remove(set: RawFd, fd: RawFd) {
    let _ = epoll_control(set, libc::EPOLL_CTL_DEL, fd, 0, 0);
}

/// Waits for events. The limit is rounded up to milliseconds.
pub fn epoll_wait(set: RawFd, events: &mut [epoll_event], limit: Option<Duration>) -> Result<usize> {
    // SAFETY: the slice is writable.
    unsafe { syscall!(SYS_epoll_pwait, set, events.as_mut_ptr(), events.len(), milliseconds(limit), 0, 8) }
}

/// A time-out as poll and epoll_wait take it.
pub fn milliseconds(limit: Option<Duration>) -> i32 {
    limit.map_or(-1, |limit| limit.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128) as i32)
}

/// A descriptor that any thread can make readable.
pub struct Event(PrivateFd);

impl Event {
    pub fn new() -> Result<Self> {
        let _loan = Loan::begin();
        // SAFETY: no pointers.
        let event = unsafe { syscall!(SYS_eventfd2, 0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) }?;
        PrivateFd::adopt(event as RawFd).map(Self)
    }

    pub fn fd(&self) -> RawFd {
        self.0.get()
    }

    pub fn set(&self) {
        let _ = fd::write(self.fd(), &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _ = fd::read(self.fd(), &mut [0; 8]);
    }
}
