//! The end of a descriptor, and of the connection if it was the last.

use super::backlog::settle;
use super::{Real, backlog, escape, quiesce};
use crate::connection::epoll::{Fate, Set};
use crate::connection::table::Entry;
use crate::connection::{self, Closure, Locked, table, vforked};
use crate::readiness::watch;
use crate::setup;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::private;
use crate::sys::thread::Thread;
use crate::sys::{Errno, Result, fd, known, next, process, transient};
use crate::wire::Reason;

/// Frees a descriptor's number by a direct system call, so that it can be made under a lock.
type Closer<'a> = &'a mut dyn FnMut() -> Result<usize>;

pub fn close(fd: Fd, mut real: impl Real) -> Result<usize> {
    let mut close = || fd::close(fd);
    let mut real = || {
        known::forget(fd.index());
        real()
    };
    if private::is_closed_to_program(fd) {
        Err(Errno::BADF)
    } else if Thread::current().is_inside() {
        close()
    } else if !table::is_tracked(fd) || setup::stands_aside() {
        real()
    } else {
        close_with(fd, &mut close, real)
    }
}

/// fclose.
pub fn close_stream(fd: Fd) {
    close_elsewhere(fd, Reason::Stdio);
}

/// `fd` is about to be closed where the hooks cannot follow.
pub(super) fn close_elsewhere(fd: Fd, reason: Reason) {
    if table::is_tracked(fd) && !setup::stands_aside() {
        escape::escape(fd, reason);
        let _ = close_with(fd, &mut || Ok(0), || Ok(0));
    }
    known::forget(fd.index());
}

/// close_range.
pub fn close_range(first: u32, last: u32, flags: u32) -> Result<usize> {
    let close = |first, last| fd::close_range(first, last, flags);
    match flags {
        0 => close_between(first, last, close),
        libc::CLOSE_RANGE_UNSHARE => quiesce::during(|| close_between(first, last, close)),
        _ => close(first, last),
    }
}

/// closefrom.
pub fn close_from(first: u32) -> Result<usize> {
    close_range(first, u32::MAX, 0).or_else(|_| {
        // The kernel is older than close_range.
        close_between(first, process::descriptor_limit().min(i32::MAX as u64) as u32, |first, last| {
            (first..=last).for_each(|number| _ = fd::close(Fd(number as i32)));
            Ok(0)
        })
    })
}

/// Closes the program's descriptors from `first` to `last`. `close` takes each range that has none of ours.
fn close_between(first: u32, last: u32, mut close: impl FnMut(u32, u32) -> Result<usize>) -> Result<usize> {
    let [low, high] = [first, last].map(|number| Fd(number.min(i32::MAX as u32) as i32));
    if first <= last && !connection::is_unused() && vforked::is_child() {
        return private::between(first, last, &mut close);
    } else if first > last || setup::stands_aside() || Thread::current().is_inside() {
        return close(first, last);
    }
    for fd in table::within(low, high) {
        let _ = close_with(fd, &mut || fd::close(fd), || fd::close(fd));
    }
    private::between(first, last, &mut close)
}

/// Frees the number `fd`: by `real` if the kernel alone serves it, and otherwise by `closer`.
pub(super) fn close_with(fd: Fd, closer: Closer, mut real: impl Real) -> Result<usize> {
    if let Some(Entry::Epoll) = table::entry(fd) {
        Set::remove_descriptor(fd);
    }
    let Some(locked) = table::lock(fd).and_then(backlog::finish_writes).and_then(leave_lane) else { return real() };
    let handle = locked.handle();
    let mut result = None;
    let (closure, starts_rush) = locked.update(|connection| {
        let was_rush = connection.state.has_rushing_peer();
        let closure = connection.prepare_close(fd);
        if let Closure::Now(fate, _) = closure {
            result = Some(connection.close_descriptor(fd, fate, &mut *closer));
        }
        (closure, !was_rush && connection.holds_up_a_rush())
    });
    if starts_rush {
        // The background thread may not get a core before the queue has overflowed.
        connection::update_all(|connection| {
            if connection.holds_up_a_rush() && connection.is_ours() {
                connection.io.end_search(Err(Reason::ShortLived));
            }
        });
    }
    match closure {
        Closure::ByKernel | Closure::Now(_, None) => {}
        Closure::Now(_, Some(linger)) => settle(handle, Some(Instant::now() + linger)),
        Closure::OnceSettled(fate) => {
            settle(handle, None);
            result = handle.update(|connection| connection.close_descriptor(fd, fate, closer));
        }
    }
    result.unwrap_or_else(real)
}

/// Does what must come before a descriptor's close. That ends the locks by which an owner keeps other holders away.
fn leave_lane(mut locked: Locked) -> Option<Locked> {
    let handle = locked.handle();
    let is_last = locked.ends_with_next_close();
    if is_last && !locked.io.stream.is_off_lane() {
        locked = backlog::await_reader(locked)?;
    }
    let reason = if is_last { Reason::Closed } else { Reason::Forked };
    let mut is_clear = false;
    while locked.ownership.is_owner() && (!is_clear || locked.io.stream.is_settled()) {
        watch(locked, |connection| {
            connection.ownership.release(&mut connection.io, reason);
            connection.ownership.departure_wait(&connection.io.stream)
        });
        locked = handle.lock()?;
        is_clear = locked.io.stream.is_clear();
    }
    Some(locked)
}

/// Takes `fd` out of the table, without touching what the number now stands for.
pub(super) fn forget(fd: Fd) {
    if let Some(Entry::Epoll) = table::entry(fd) {
        Set::remove_descriptor(fd);
    }
    if let Some(locked) = table::lock(fd) {
        locked.update(|connection| connection.drop_descriptor(fd, Fate::Closes));
    }
}

/// Leaves every socket to the kernel, and follows none again. The program is about to restrict its system calls.
pub fn withdraw() {
    if setup::stands_aside() || Thread::current().is_inside() {
        return;
    }
    next::look_up_all();
    escape::escape_all(Reason::Seccomp);
    quiesce::finally(|| {
        if !connection::is_unused() {
            log::info!("all connections stay on TCP: {}", Reason::Seccomp.name());
            setup::show_veto(Reason::Seccomp);
        }
        table::within(Fd(0), Fd(i32::MAX)).for_each(forget);
        quiesce::drop_spares();
        private::close_loose(true);
        transient::set_turn_taking(false);
        setup::note_confinement();
    });
}
