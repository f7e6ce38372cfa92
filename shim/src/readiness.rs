//! poll, select and epoll.

use std::ptr::null;

use libc::{fd_set, nfds_t, sigset_t, timespec, timeval};
use sidelane_core::readiness::epoll::{self, Clock};
use sidelane_core::readiness::{self, Limit, Patience, Sets};
use sidelane_core::socket::{self, Real, concerns};
use sidelane_core::sys::epoll::EpollEvent;
use sidelane_core::sys::fd::Fd;
use sidelane_core::sys::poll::{Events, PollEntry};
use sidelane_core::sys::{Errno, Result, extent, fault};

#[inline]
pub unsafe fn any_concerns(entries: *const PollEntry, count: nfds_t) -> bool {
    let len = count as u32 as usize;
    readiness::is_within_limit(len)
        && fault::check_readable(entries, len).is_ok()
        && (0..len).any(|index| readiness::concerns((*entries.add(index)).fd))
}

pub unsafe fn poll_all(entries: *mut PollEntry, count: nfds_t, patience: &mut Patience) -> Result<usize> {
    fault::check_writable(entries, count as u32 as usize)?;
    readiness::poll(std::slice::from_raw_parts_mut(entries, count as u32 as usize), patience)
}

#[inline]
unsafe fn poll_for(entries: *mut PollEntry, count: nfds_t, milliseconds: i32) -> Result<usize> {
    poll_all(entries, count, &mut Patience::new(Limit::from_milliseconds(milliseconds), None))
}

/// An argument that may be null.
#[inline]
unsafe fn optional<'a, T>(value: *const T) -> Result<Option<&'a T>> {
    (!value.is_null()).then(|| fault::check_readable(value, 1).map(|()| &*value)).transpose()
}

/// The kernel reads only the first eight bytes of a signal mask.
#[inline]
unsafe fn optional_mask<'a>(mask: *const sigset_t) -> Result<Option<&'a sigset_t>> {
    optional(mask.cast::<u64>()).map(|_| mask.as_ref())
}

pub unsafe fn patience<'a>(timeout: *const timespec, mask: *const sigset_t) -> Result<Patience<'a>> {
    Ok(Patience::new(Limit::from_timespec(optional(timeout)?)?, optional_mask(mask)?))
}

/// Sets may be shorter than `count` bits, since the kernel reads no further than its table of descriptors reaches.
pub unsafe fn sets(count: i32, sets: [*mut fd_set; 3]) -> Result<Sets> {
    let checked = |count: i32| {
        let words = (count.max(0) as usize).min(libc::FD_SETSIZE).div_ceil(64);
        let mut given = sets.into_iter().filter(|set| !set.is_null());
        given.try_for_each(|set| fault::check_writable(set.cast::<u64>(), words)).map(|()| Sets::new(count, sets))
    };
    checked(count).or_else(|_| checked(count.min(extent::known())))
}

/// As in the kernel, a time-out that cannot be written to is only left as it is.
unsafe fn wait_for_sets_within(sets: &Sets, timeout: *mut timeval) -> Result<usize> {
    let mut left = optional(timeout)?.copied();
    let count = readiness::wait_for_sets_within(sets, left.as_mut());
    if let Some(left) = left {
        let _ = fault::write(timeout, left);
    }
    count
}

/// How many events the array has room for. Only its two ends are touched, unless the last is bad.
#[inline]
unsafe fn room_for_events(events: *mut EpollEvent, count: usize) -> usize {
    if count == 0 || fault::check_writable(events, 1).is_err() {
        0
    } else if fault::check_readable(events.wrapping_add(count - 1), 1).is_ok() {
        count
    } else {
        (0..count).take_while(|&index| fault::check_writable(events.add(index), 1).is_ok()).count()
    }
}

/// As in the kernel, a bad array fails the call only once there is an event, and that event is kept.
#[cold]
unsafe fn refuse_array(epoll: Fd, (events, count): (*mut EpollEvent, i32), patience: &mut Patience) -> Result<usize> {
    // The kernel judges the other arguments.
    call_next!(epoll_pwait(epoll => Fd, events => *mut EpollEvent, count => i32, 0 => i32, null() => *const sigset_t) -> i32)?;
    let ready = readiness::poll(&mut [PollEntry::new(epoll, Events::IN)], patience)?;
    if ready == 0 { Ok(0) } else { Err(Errno::FAULT) }
}

#[inline]
unsafe fn wait_for_events(
    epoll: Fd,
    (events, count): (*mut EpollEvent, i32),
    mut patience: Patience,
    clock: Clock,
    real: impl Real,
) -> Result<usize> {
    let count @ 1.. = room_for_events(events, count.max(0) as usize) else {
        return refuse_array(epoll, (events, count), &mut patience);
    };
    epoll::wait(epoll, std::slice::from_raw_parts_mut(events, count), &mut patience, clock).unwrap_or_else(real)
}

hooks! {
    fn poll | __poll(entries: *mut PollEntry, count: nfds_t, milliseconds: i32) -> i32, if any_concerns(entries, count)
        => |_| poll_for(entries, count, milliseconds);
    fn __poll_chk(entries: *mut PollEntry, count: nfds_t, milliseconds: i32, room: usize)
        -> i32, if count as usize <= room / size_of::<PollEntry>() && any_concerns(entries, count)
        => |_| poll_for(entries, count, milliseconds);
    fn ppoll(entries: *mut PollEntry, count: nfds_t, timeout: *const timespec, mask: *const sigset_t)
        -> i32, if any_concerns(entries, count)
        => |_| poll_all(entries, count, &mut patience(timeout, mask)?);
    fn __ppoll_chk(entries: *mut PollEntry, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, room: usize)
        -> i32, if count as usize <= room / size_of::<PollEntry>() && any_concerns(entries, count)
        => |_| poll_all(entries, count, &mut patience(timeout, mask)?);

    fn select | __select(count: i32, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval)
        -> i32 => |_| readiness::select(
            sets(count, [read, write, except])?,
            |sets| wait_for_sets_within(sets, timeout),
            |count| call_next!(select(
                count => i32, read => *mut fd_set, write => *mut fd_set, except => *mut fd_set, timeout => *mut timeval
            ) -> i32),
        );
    fn pselect(
        count: i32, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec,
        mask: *const sigset_t,
    ) -> i32 => |_| readiness::select(
        sets(count, [read, write, except])?,
        |sets| readiness::wait_for_sets(sets, &mut patience(timeout, mask)?),
        |count| call_next!(pselect(
            count => i32, read => *mut fd_set, write => *mut fd_set, except => *mut fd_set,
            timeout => *const timespec, mask => *const sigset_t
        ) -> i32),
    );

    fn epoll_create(size: i32) -> i32 => |real| socket::epoll_create(real);
    fn epoll_create1(flags: i32) -> i32 => |real| socket::epoll_create(real);
    fn epoll_ctl(epoll: Fd, operation: i32, fd: Fd, event: *mut EpollEvent) -> i32, if concerns(epoll) || concerns(fd) => |mut real| {
        // For any other descriptor the library only notes what the kernel has taken.
        let done = (!concerns(fd)).then(&mut real).transpose()?;
        let wanted = (operation != libc::EPOLL_CTL_DEL && !event.is_null()).then(|| fault::read(event)).transpose()?;
        socket::epoll_control(epoll, operation, fd, wanted, || done.map_or_else(&mut real, Ok))
    };
    fn epoll_wait(epoll: Fd, events: *mut EpollEvent, count: i32, milliseconds: i32) -> i32, if concerns(epoll) => |real| {
        let patience = Patience::new(Limit::from_milliseconds(milliseconds), None);
        wait_for_events(epoll, (events, count), patience, Clock::Milliseconds, real)
    };
    fn epoll_pwait(epoll: Fd, events: *mut EpollEvent, count: i32, milliseconds: i32, mask: *const sigset_t)
        -> i32, if concerns(epoll) => |real| {
            let patience = Patience::new(Limit::from_milliseconds(milliseconds), optional_mask(mask)?);
            wait_for_events(epoll, (events, count), patience, Clock::Milliseconds, real)
        };
    fn epoll_pwait2(epoll: Fd, events: *mut EpollEvent, count: i32, timeout: *const timespec, mask: *const sigset_t)
        -> i32, if concerns(epoll)
        => |real| wait_for_events(epoll, (events, count), patience(timeout, mask)?, Clock::Nanoseconds, real);
}
