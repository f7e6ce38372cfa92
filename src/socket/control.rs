//! fcntl and ioctl.

use std::os::fd::RawFd;

use super::{Real, dup, escape, offer};
use crate::driver::{Held, table};
use crate::sys::private::is_hidden;
use crate::sys::{Errno, Result};
use crate::wire::Reason;

fn change_mode(fd: RawFd, mut real: impl Real) -> Result<usize> {
    let mut held = table::lock(fd);
    held.iter_mut().for_each(|held| held.forget_wait_limits());
    real()
}

pub fn fcntl(fd: RawFd, command: i32, argument: usize, mut real: impl Real) -> Result<usize> {
    match command {
        _ if is_hidden(fd) => Err(Errno::BADF),
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => dup(fd, real),
        libc::F_SETFL => {
            if argument as i32 & libc::O_ASYNC != 0 {
                escape::pin(fd, Reason::SocketOption);
            }
            change_mode(fd, real)
        }
        _ => real(),
    }
}

/// # Safety
/// `argument` is what the request takes, or null.
pub unsafe fn ioctl(fd: RawFd, request: libc::c_ulong, argument: *mut i32, mut real: impl Real) -> Result<usize> {
    // The kernel reads only the low half, and some callers extend its sign.
    let request = libc::c_ulong::from(request as u32);
    match request {
        _ if is_hidden(fd) => Err(Errno::BADF),
        _ if argument.is_null() => real(),
        libc::FIONBIO => change_mode(fd, real),
        libc::FIOASYNC => {
            // SAFETY: the request takes an int.
            if unsafe { argument.read_unaligned() } != 0 {
                escape::pin(fd, Reason::SocketOption);
            }
            real()
        }
        libc::FIONREAD | libc::TIOCOUTQ | libc::SIOCOUTQNSD => {
            let Some(mut held) = table::lock(fd).and_then(Held::claimed).filter(|held| held.is_open()) else {
                return real();
            };
            if request == libc::FIONREAD {
                held = offer::await_offered(held)?;
            }
            let connection = &mut *held;
            let (ours, kernel_counts) = match request {
                libc::FIONREAD => {
                    let (unread, kernel_counts) = connection.stream.unread(&mut connection.tcp);
                    (unread - connection.stream.offered(), kernel_counts)
                }
                _ => connection.stream.unsent(),
            };
            // SAFETY: each of these requests stores an int.
            unsafe {
                let in_kernel = if kernel_counts { real().map(|_| argument.read_unaligned())? } else { 0 };
                argument.write_unaligned(in_kernel.saturating_add(ours as i32));
            }
            Ok(0)
        }
        _ => real(),
    }
}
