//! fcntl, ioctl and epoll_ctl.

#![allow(unsafe_code, reason = "reads and writes an ioctl's argument")]

use super::{Real, dup, escape};
use crate::connection::{Connection, table};
use crate::readiness::{Try, Waiter};
use crate::stream::Receiver;
use crate::sys::epoll::EpollEvent;
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::sys::private::is_hidden;
use crate::sys::{Errno, Result, fault};
use crate::wire::Reason;

fn change_mode(fd: Fd, mut real: impl Real) -> Result<usize> {
    let Some(locked) = table::lock(fd) else { return real() };
    locked.update(|connection| {
        connection.io.options.blocking.forget_wait_limits();
        real()
    })
}

pub fn fcntl(fd: Fd, command: i32, argument: usize, mut real: impl Real) -> Result<usize> {
    match command {
        _ if is_hidden(fd) => Err(Errno::BADF),
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => dup(fd, real),
        libc::F_SETFD if argument as i32 & libc::FD_CLOEXEC == 0 && table::escapes_in_vfork_child(fd) => real(),
        libc::F_SETFL => {
            if argument as i32 & libc::O_ASYNC != 0 {
                escape::pin_for(fd, "O_ASYNC");
            }
            change_mode(fd, real)
        }
        _ => real(),
    }
}

/// # Safety
/// `argument` is what the request takes, or a bad address.
pub unsafe fn ioctl(fd: Fd, request: libc::c_ulong, argument: *mut i32, mut real: impl Real) -> Result<usize> {
    // The kernel reads only the low half, and some callers extend its sign.
    let request = libc::c_ulong::from(request as u32);
    match request {
        _ if is_hidden(fd) => Err(Errno::BADF),
        libc::FIONCLEX if table::escapes_in_vfork_child(fd) => real(),
        _ if argument.is_null() => real(),
        libc::FIONBIO => change_mode(fd, real),
        libc::FIOASYNC => {
            // SAFETY: the request takes an int.
            if unsafe { fault::read(argument) }? != 0 {
                escape::pin_for(fd, "FIOASYNC");
            }
            real()
        }
        libc::FIONREAD | libc::TIOCOUTQ | libc::SIOCOUTQNSD => {
            let Some(locked) = table::lock(fd).filter(|locked| locked.state.is_managed()) else { return real() };
            let mut receiver = Receiver::default();
            let answer = |connection: &mut Connection, _: &mut Try| {
                let backlog = match request {
                    _ if !connection.state.is_connected() => return Err(Errno::BADF.into()),
                    libc::FIONREAD => connection.io.try_count_unread(&mut receiver)?,
                    _ => {
                        // A program may wait for the count to fall, so a full ring must count as one that it has found so.
                        connection.io.poll(Events::OUT);
                        connection.io.send_queue()
                    }
                };
                // SAFETY: each of these requests stores an int.
                let stored = |_| unsafe { argument.read_unaligned() };
                let in_kernel = if backlog.includes_kernel { real().map(stored)? } else { 0 };
                Ok(in_kernel.saturating_add(backlog.in_library as i32))
            };
            let count = Waiter::new(locked.handle(), None).run(locked, answer)?;
            // SAFETY: the program has given that int for the answer.
            unsafe { fault::write(argument, count) }.map(|()| 0)
        }
        _ => real(),
    }
}

/// epoll_ctl. A socket that joins an instance which the library does not follow leaves its lane.
pub fn epoll_control(
    epoll: Fd,
    operation: i32,
    fd: Fd,
    wanted: Option<EpollEvent>,
    mut real: impl Real,
) -> Result<usize> {
    crate::readiness::epoll::control(epoll, operation, fd, wanted, &mut real)
        .unwrap_or_else(|| real().inspect(|_| escape::escape(fd, Reason::Passed)))
}
