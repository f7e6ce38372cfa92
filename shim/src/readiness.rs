//! poll, select and epoll.

use libc::{fd_set, nfds_t, sigset_t, timespec, timeval};
use sidelane_core::readiness::epoll::{self, Clock};
use sidelane_core::readiness::{self, Limit, Patience, Sets};
use sidelane_core::socket::{self, Real, concerns};
use sidelane_core::sys::Result;
use sidelane_core::sys::epoll::EpollEvent;
use sidelane_core::sys::fd::Fd;
use sidelane_core::sys::poll::PollEntry;

#[inline]
pub unsafe fn any_concerns(entries: *const PollEntry, count: nfds_t) -> bool {
    let len = count as u32 as usize;
    !entries.is_null()
        && readiness::is_within_limit(len)
        && (0..len).any(|index| readiness::concerns((*entries.add(index)).fd))
}

pub unsafe fn poll_all(entries: *mut PollEntry, count: nfds_t, patience: &mut Patience) -> Result<usize> {
    readiness::poll(std::slice::from_raw_parts_mut(entries, count as u32 as usize), patience)
}

#[inline]
unsafe fn poll_for(entries: *mut PollEntry, count: nfds_t, milliseconds: i32) -> Result<usize> {
    poll_all(entries, count, &mut Patience::new(Limit::from_milliseconds(milliseconds), None))
}

pub unsafe fn patience<'a>(timeout: *const timespec, mask: *const sigset_t) -> Result<Patience<'a>> {
    Ok(Patience::new(Limit::from_timespec(timeout.as_ref())?, mask.as_ref()))
}

#[inline]
unsafe fn wait_for_events(
    epoll: Fd,
    (events, count): (*mut EpollEvent, i32),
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
            Sets::new(count, [read, write, except]),
            |sets| readiness::wait_for_sets_within(sets, timeout.as_mut()),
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
    fn epoll_ctl(epoll: Fd, operation: i32, fd: Fd, event: *mut EpollEvent) -> i32, if concerns(fd) => |real| {
        let wanted = (operation != libc::EPOLL_CTL_DEL && !event.is_null()).then(|| event.read_unaligned());
        socket::epoll_control(epoll, operation, fd, wanted, real)
    };
    fn epoll_wait(epoll: Fd, events: *mut EpollEvent, count: i32, milliseconds: i32) -> i32, if concerns(epoll) => |real| {
        let patience = Patience::new(Limit::from_milliseconds(milliseconds), None);
        wait_for_events(epoll, (events, count), patience, Clock::Milliseconds, real)
    };
    fn epoll_pwait(epoll: Fd, events: *mut EpollEvent, count: i32, milliseconds: i32, mask: *const sigset_t)
        -> i32, if concerns(epoll) => |real| {
            let patience = Patience::new(Limit::from_milliseconds(milliseconds), mask.as_ref());
            wait_for_events(epoll, (events, count), patience, Clock::Milliseconds, real)
        };
    fn epoll_pwait2(epoll: Fd, events: *mut EpollEvent, count: i32, timeout: *const timespec, mask: *const sigset_t)
        -> i32, if concerns(epoll)
        => |real| wait_for_events(epoll, (events, count), patience(timeout, mask)?, Clock::Nanoseconds, real);
}
