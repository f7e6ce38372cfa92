//! poll, select and epoll.

use std::time::Duration;

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use sidelane_core::readiness::epoll::{self, Clock};
use sidelane_core::readiness::{self, Limit, Patience, Sets};
use sidelane_core::socket::{self, Real, concerns, escape};
use sidelane_core::sys::{Errno, Result};
use sidelane_core::wire::Reason;

#[inline]
pub unsafe fn any_concerns(entries: *const pollfd, count: nfds_t) -> bool {
    let len = count as u32 as usize;
    !entries.is_null()
        && readiness::is_within_limit(len)
        && (0..len).any(|index| readiness::concerns((*entries.add(index)).fd))
}

pub unsafe fn poll_all(entries: *mut pollfd, count: nfds_t, patience: &mut Patience) -> Result<usize> {
    readiness::poll(std::slice::from_raw_parts_mut(entries, count as u32 as usize), patience)
}

#[inline]
unsafe fn poll_for(entries: *mut pollfd, count: nfds_t, milliseconds: i32) -> Result<usize> {
    poll_all(entries, count, &mut Patience::new(Limit::from_milliseconds(milliseconds), None))
}

pub unsafe fn patience<'a>(timeout: *const timespec, mask: *const sigset_t) -> Result<Patience<'a>> {
    Ok(Patience::new(Limit::from_timespec(timeout.as_ref())?, mask.as_ref()))
}

/// Linux's select leaves the time that is left in its time-out.
unsafe fn select_for(sets: &Sets, timeout: Option<&mut timeval>) -> Result<usize> {
    let limit = match timeout.as_deref() {
        None => None,
        Some(&timeval { tv_sec: seconds @ 0.., tv_usec: microseconds @ 0.. }) => {
            Some(Duration::from_secs(seconds as u64).saturating_add(Duration::from_micros(microseconds as u64)))
        }
        Some(_) => return Err(Errno::INVAL),
    };
    let mut patience = Patience::new(Limit(limit), None);
    let count = readiness::wait_for_sets(sets, &mut patience);
    if let (Some(timeout), Some(left)) = (timeout, patience.remaining()) {
        *timeout = timeval { tv_sec: left.as_secs().min(i64::MAX as u64) as _, tv_usec: left.subsec_micros().into() };
    }
    count
}

#[inline]
unsafe fn wait_for_events(
    epoll: i32,
    (events, count): (*mut epoll_event, i32),
    mut patience: Patience,
    clock: Clock,
    mut real: impl Real,
) -> Result<usize> {
    if events.is_null() || count <= 0 {
        return real();
    }
    epoll::wait(epoll, std::slice::from_raw_parts_mut(events, count as usize), &mut patience, clock)
        .unwrap_or_else(real)
}

hooks! {
    fn poll | __poll(entries: *mut pollfd, count: nfds_t, milliseconds: i32) -> i32, if any_concerns(entries, count)
        => |_| poll_for(entries, count, milliseconds);
    fn __poll_chk(entries: *mut pollfd, count: nfds_t, milliseconds: i32, room: usize)
        -> i32, if count as usize <= room / size_of::<pollfd>() && any_concerns(entries, count)
        => |_| poll_for(entries, count, milliseconds);
    fn ppoll(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t)
        -> i32, if any_concerns(entries, count)
        => |_| poll_all(entries, count, &mut patience(timeout, mask)?);
    fn __ppoll_chk(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, room: usize)
        -> i32, if count as usize <= room / size_of::<pollfd>() && any_concerns(entries, count)
        => |_| poll_all(entries, count, &mut patience(timeout, mask)?);

    fn select | __select(count: i32, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval)
        -> i32 => |_| readiness::select(
            Sets::new(count, [read, write, except]),
            |sets| select_for(sets, timeout.as_mut()),
            |count| call_next!(select(
                count => i32, read => *mut fd_set, write => *mut fd_set, except => *mut fd_set, timeout => *mut timeval
            ) -> i32),
        );
    fn pselect(
        count: i32, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec,
        mask: *const sigset_t,
    ) -> i32 => |_| readiness::select(
        Sets::new(count, [read, write, except]),
        |sets| readiness::wait_for_sets(sets, &mut patience(timeout, mask)?),
        |count| call_next!(pselect(
            count => i32, read => *mut fd_set, write => *mut fd_set, except => *mut fd_set,
            timeout => *const timespec, mask => *const sigset_t
        ) -> i32),
    );

    fn epoll_create(size: i32) -> i32 => |real| socket::epoll_create(real);
    fn epoll_create1(flags: i32) -> i32 => |real| socket::epoll_create(real);
    fn epoll_ctl(epoll: i32, operation: i32, fd: i32, event: *mut epoll_event) -> i32, if concerns(fd) => |real| {
        let wanted = (operation != libc::EPOLL_CTL_DEL && !event.is_null()).then(|| event.read_unaligned());
        epoll::control(epoll, operation, fd, wanted, real).unwrap_or_else(|| {
            real().inspect(|_| escape::escape(fd, Reason::Passed))
        })
    };
    fn epoll_wait(epoll: i32, events: *mut epoll_event, count: i32, milliseconds: i32) -> i32, if concerns(epoll) => |real| {
        let patience = Patience::new(Limit::from_milliseconds(milliseconds), None);
        wait_for_events(epoll, (events, count), patience, Clock::Milliseconds, real)
    };
    fn epoll_pwait(epoll: i32, events: *mut epoll_event, count: i32, milliseconds: i32, mask: *const sigset_t)
        -> i32, if concerns(epoll) => |real| {
            let patience = Patience::new(Limit::from_milliseconds(milliseconds), mask.as_ref());
            wait_for_events(epoll, (events, count), patience, Clock::Milliseconds, real)
        };
    fn epoll_pwait2(epoll: i32, events: *mut epoll_event, count: i32, timeout: *const timespec, mask: *const sigset_t)
        -> i32, if concerns(epoll)
        => |real| wait_for_events(epoll, (events, count), patience(timeout, mask)?, Clock::Nanoseconds, real);
}
