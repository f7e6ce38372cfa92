//! Closing, copying and controlling descriptors.

use libc::{FILE, c_ulong};
use sidelane_core::process;
use sidelane_core::socket::{self, concerns};
use sidelane_core::sys::thread::Thread;
use sidelane_core::sys::{self, Errno, Result, fd};

fn close_between(first: u32, last: u32, flags: i32) -> Result<usize> {
    // SAFETY: no pointers.
    let close = |first, last| unsafe { sys::raw(libc::SYS_close_range, [first as _, last as _, flags as _, 0, 0, 0]) };
    match flags as u32 {
        0 => socket::close_range(first, last, close),
        libc::CLOSE_RANGE_UNSHARE => process::quiesced(|| socket::close_range(first, last, close)),
        _ => close(first, last),
    }
}

hooks! {
    fn close | __close(fd: i32) -> i32, if concerns(fd) || Thread::current().is_inside() => |real| socket::close(fd, real);
    fn close_range(first: u32, last: u32, flags: i32) -> i32 => |_| close_between(first, last, flags);
    fn closefrom(first: i32) -> i32 => |_| close_between(first.max(0) as u32, u32::MAX, 0).or_else(|_: Errno| {
        // The kernel is older than close_range.
        let limit = sys::process::descriptor_limit().min(i32::MAX as u64) as u32;
        socket::close_range(first.max(0) as u32, limit, |first, last| {
            (first..=last).for_each(|number| fd::close(number as i32));
            Ok(0)
        })
    });
    fn fclose(stream: *mut FILE) -> i32, if !stream.is_null() => |mut real| {
        socket::close_stream(libc::fileno(stream));
        real()
    };
    fn dup(fd: i32) -> i32 => |real| socket::dup(fd, real);
    fn dup2 | __dup2(fd: i32, target: i32) -> i32, if socket::concerns_dup(fd, target)
        => |real| socket::dup_onto(fd, target, 0, real);
    fn dup3(fd: i32, target: i32, flags: i32) -> i32, if socket::concerns_dup(fd, target)
        => |real| socket::dup_onto(fd, target, flags, real);
    fn fcntl | fcntl64 | __fcntl(fd: i32, command: i32, argument: usize)
        -> i32, if concerns(fd) || matches!(command, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC)
        => |real| socket::fcntl(fd, command, argument, real);
    fn ioctl(fd: i32, request: c_ulong, argument: *mut i32) -> i32, if concerns(fd) && !Thread::current().is_inside()
        => |real| socket::ioctl(fd, request, argument, real);
}
