//! Functions that use a descriptor without passing any other hook.

use std::ffi::{CStr, c_char, c_void};

use libc::{FILE, aiocb};
use sidelane_core::socket::escape::{escape, escape_all};
use sidelane_core::socket::{Real, concerns};
use sidelane_core::symbol;
use sidelane_core::sys::{Errno, Result};
use sidelane_core::wire::Reason;

fn after_escape(fds: &[i32], reason: Reason, mut real: impl Real) -> Result<usize> {
    fds.iter().for_each(|&fd| escape(fd, reason));
    real()
}

hooks! {
    fn fdopen(fd: i32, mode: *const c_char) -> *mut FILE, if concerns(fd) => |real| after_escape(&[fd], Reason::Stdio, real);
    fn vdprintf(fd: i32, format: *const c_char, list: *mut c_void) -> i32, if concerns(fd)
        => |real| after_escape(&[fd], Reason::Stdio, real);
    fn __vdprintf_chk(fd: i32, level: i32, format: *const c_char, list: *mut c_void) -> i32, if concerns(fd)
        => |real| after_escape(&[fd], Reason::Stdio, real);
    fn splice(from: i32, from_offset: *mut i64, to: i32, to_offset: *mut i64, len: usize, flags: u32)
        -> isize, if concerns(from) || concerns(to)
        => |real| after_escape(&[from, to], Reason::Splice, real);
    fn aio_read | aio_read64 | aio_write | aio_write64(request: *mut aiocb) -> i32, if !request.is_null()
        => |real| after_escape(&[(*request).aio_fildes], Reason::Aio, real);
    fn lio_listio | lio_listio64(mode: i32, requests: *const *mut aiocb, count: i32, event: *mut c_void) -> i32 => |mut real| {
        let requests = (0..count).filter_map(|index| requests.offset(index as isize).read().as_ref());
        requests.for_each(|request| escape(request.aio_fildes, Reason::Aio));
        real()
    };
}

macro_rules! printers {
    ($($name:ident by $first:ident),*) => {$(
        extern "C" fn $first(fd: i32) -> *mut c_void {
            let errno = Errno::last();
            escape(fd, Reason::Stdio);
            errno.set();
            symbol!($name)
        }
        detour!($name => $first);
    )*};
}
printers!(dprintf by before_dprintf, __dprintf_chk by before_fortified_dprintf);

/// liburing enters the kernel by itself. If a plug-in has brought it in, it is not among the next definitions.
unsafe fn set_up_ring(name: &CStr, arguments: [usize; 5]) -> i32 {
    let loaded = [c"liburing.so.2", c"liburing-ffi.so.2", c"liburing.so.1"]
        .into_iter()
        .map(|library| libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))
        .filter(|library| !library.is_null());
    let mut found = [libc::RTLD_NEXT].into_iter().chain(loaded).map(|library| libc::dlsym(library, name.as_ptr()));
    let Some(function) = found.find(|function| !function.is_null()) else { return -libc::ENOSYS };
    let [a, b, c, d, e] = arguments;
    let result = std::mem::transmute::<*mut c_void, extern "C" fn(usize, usize, usize, usize, usize) -> i32>(function)(
        a, b, c, d, e,
    );
    if result >= 0 {
        escape_all(Reason::IoUring);
    }
    result
}

macro_rules! rings {
    ($($name:ident $text:literal),*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize) -> i32 {
            set_up_ring($text, [a, b, c, d, e])
        }
    )*};
}
rings!(
    io_uring_setup c"io_uring_setup",
    io_uring_queue_init c"io_uring_queue_init",
    io_uring_queue_init_params c"io_uring_queue_init_params",
    io_uring_queue_init_mem c"io_uring_queue_init_mem"
);
