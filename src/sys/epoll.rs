//! The library's own use of epoll.

#![allow(unsafe_code, reason = "makes two of the system calls itself")]

use std::time::Duration;

use rustix::event::epoll;
pub use rustix::event::epoll::EventFlags as EpollFlags;

use super::Result;
use super::fd::Fd;
use super::private::PrivateFd;

/// `struct epoll_event`. rustix's holds a pointer, and so cannot pass between threads.
#[derive(Clone, Copy)]
#[repr(C)]
#[cfg_attr(target_arch = "x86_64", repr(packed))]
pub struct EpollEvent {
    pub flags: EpollFlags,
    pub data: u64,
}

const _: () = assert!(size_of::<EpollEvent>() == size_of::<epoll::Event>());

impl EpollEvent {
    pub const UNUSED: Self = Self { flags: EpollFlags::empty(), data: 0 };
}

pub fn create() -> Result<PrivateFd> {
    PrivateFd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))
}

pub fn add(set: Fd, fd: Fd, flags: EpollFlags, data: u64) -> Result<()> {
    Ok(epoll::add(set, fd, epoll::EventData::new_u64(data), flags)?)
}

pub fn modify(set: Fd, fd: Fd, flags: EpollFlags, data: u64) -> Result<()> {
    Ok(epoll::modify(set, fd, epoll::EventData::new_u64(data), flags)?)
}

pub fn add_or_modify(set: Fd, fd: Fd, flags: EpollFlags, data: u64) -> Result<()> {
    add(set, fd, flags, data).or_else(|_| modify(set, fd, flags, data))
}

pub fn remove(set: Fd, fd: Fd) {
    let _ = epoll::delete(set, fd);
}

/// Waits for events. The limit is rounded up to milliseconds, and cut down to a day.
pub fn wait(set: Fd, events: &mut [EpollEvent], limit: Option<Duration>) -> Result<usize> {
    /// Far below what the call's `int` of milliseconds can hold.
    const DAY: Duration = Duration::from_secs(86_400);
    let milliseconds = super::poll::milliseconds(limit.map(|limit| limit.min(DAY)));
    // rustix leaves the last argument uninitialised, which memcheck reports.
    // SAFETY: the events are writable, and have the kernel's layout.
    unsafe { super::syscall!(SYS_epoll_pwait, set.0, events.as_mut_ptr(), events.len(), milliseconds, 0, 0) }
}

/// epoll_ctl on the program's behalf, with any operation.
#[allow(unsafe_code, reason = "rustix has no call that takes the operation")]
pub fn control_as_given(set: Fd, operation: i32, fd: Fd, event: Option<EpollEvent>) -> Result<usize> {
    let event = event.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: the event is null or readable.
    unsafe { super::syscall!(SYS_epoll_ctl, set.0, operation, fd.0, event) }
}
