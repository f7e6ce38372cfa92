//! Functions that use a descriptor without passing any other hook.

use std::ffi::{c_char, c_void};

use libc::{FILE, aiocb};
use sidelane_core::socket::concerns;
use sidelane_core::socket::escape::{after_escape, escape};
use sidelane_core::symbol;
use sidelane_core::sys::Errno;
use sidelane_core::sys::fd::Fd;
use sidelane_core::wire::Reason;

hooks! {
    fn fdopen | _IO_fdopen(fd: Fd, mode: *const c_char) -> *mut FILE, if concerns(fd) => |real| after_escape([fd], Reason::Stdio, real);
    fn vdprintf(fd: Fd, format: *const c_char, list: *mut c_void) -> i32, if concerns(fd)
        => |real| after_escape([fd], Reason::Stdio, real);
    fn __vdprintf_chk(fd: Fd, level: i32, format: *const c_char, list: *mut c_void) -> i32, if concerns(fd)
        => |real| after_escape([fd], Reason::Stdio, real);
    fn aio_read | aio_read64 | aio_write | aio_write64(request: *mut aiocb) -> i32, if !request.is_null()
        => |real| after_escape([Fd((*request).aio_fildes)], Reason::Aio, real);
}

versioned_hooks! {
    fn lio_listio | lio_listio64[_, requests, count, ..] => |real| {
        let requests = (0..count as i32).filter_map(|index| (requests as *const *mut aiocb).add(index as usize).read().as_ref());
        after_escape(requests.map(|request| Fd(request.aio_fildes)), Reason::Aio, real)
    };
}

macro_rules! printers {
    ($($name:ident by $first:ident),*) => {$(
        extern "C" fn $first(fd: Fd) -> *mut c_void {
            let errno = Errno::last();
            escape(fd, Reason::Stdio);
            errno.set();
            symbol!($name)
        }
        detour!($name => $first);
    )*};
}
printers!(dprintf by before_dprintf, __dprintf_chk by before_fortified_dprintf);

extern "C" fn before_backtrace(_frames: *const c_void, _count: i32, fd: Fd) -> *mut c_void {
    let errno = Errno::last();
    escape(fd, Reason::Stdio);
    errno.set();
    symbol!(backtrace_symbols_fd)
}
detour!(backtrace_symbols_fd => before_backtrace);
detour!(__backtrace_symbols_fd => before_backtrace);
