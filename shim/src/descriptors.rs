//! Closing, copying and controlling descriptors.

use libc::{FILE, c_ulong};
use sidelane_core::socket::{self, concerns};
use sidelane_core::sys::fd::Fd;
use sidelane_core::sys::thread::Thread;
use sidelane_core::sys::transient::are_turns_taken;

hooks! {
    fn close | __close(fd: Fd)
        -> i32, if concerns(fd) || are_turns_taken() || socket::is_in_call(fd) || Thread::current().is_inside()
        => |_| {
            socket::keep_for_calls(fd);
            socket::close(fd, || call_next!(close(fd.0 => i32) -> i32))
        };
    fn close_range(first: u32, last: u32, flags: u32) -> i32 => |_| {
        if flags == 0 {
            socket::keep_range_for_calls(first, last);
        }
        socket::close_range(first, last, flags)
    };
    fn closefrom(first: i32) -> i32 => |_| {
        socket::keep_range_for_calls(first.max(0) as u32, u32::MAX);
        socket::close_from(first.max(0) as u32)
    };
    fn fclose | _IO_fclose(stream: *mut FILE) -> i32, if !stream.is_null() => |mut real| {
        socket::keep_for_calls(Fd(libc::fileno(stream)));
        socket::close_stream(Fd(libc::fileno(stream)));
        real()
    };
    fn dup(fd: Fd) -> i32 => |real| socket::dup(fd, real);
    fn dup2 | __dup2(fd: Fd, target: i32) -> i32, if socket::concerns_dup(fd, Fd(target))
        => |real| socket::dup_onto(fd, Fd(target), 0, real);
    fn dup3(fd: Fd, target: i32, flags: i32) -> i32, if socket::concerns_dup(fd, Fd(target))
        => |real| socket::dup_onto(fd, Fd(target), flags, real);
    fn fcntl | fcntl64 | __fcntl(fd: Fd, command: i32, argument: usize)
        -> i32, if concerns(fd) || matches!(command, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC)
        => |real| socket::fcntl(fd, command, argument, real);
    fn ioctl(fd: Fd, request: c_ulong, argument: *mut i32) -> i32, if concerns(fd) && !Thread::current().is_inside()
        => |real| socket::ioctl(fd, request, argument, real);
}
