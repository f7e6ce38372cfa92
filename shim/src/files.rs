//! Calls that open other descriptors. None may fail for want of a number that we hold, and none may be taken for a
//! socket that had its number and was closed unseen.

use std::ffi::{c_char, c_void};

use libc::{DIR, FILE, mode_t};
use sidelane_core::socket::{self, Real, evict, with_room};
use sidelane_core::sys::Result;
use sidelane_core::sys::fd::Fd;

unsafe fn open_pair(ends: *mut i32, real: impl Real) -> Result<usize> {
    with_room(real).inspect(|_| ends.cast::<[Fd; 2]>().read_unaligned().into_iter().for_each(evict))
}

unsafe fn open_stream(real: impl Real) -> Result<usize> {
    with_room(real).inspect(|&stream| evict(Fd(libc::fileno(stream as *mut FILE))))
}

/// closedir has no hook.
unsafe fn open_folder(real: impl Real) -> Result<usize> {
    with_room(real).inspect(|&folder| socket::note_unhooked(Fd(libc::dirfd(folder as *mut DIR))))
}

hooks! {
    fn open | open64(path: *const c_char, flags: i32, mode: mode_t) -> i32 => |real| socket::open(real);
    fn __open_2 | __open64_2(path: *const c_char, flags: i32) -> i32 => |real| socket::open(real);
    fn openat | openat64(folder: i32, path: *const c_char, flags: i32, mode: mode_t) -> i32 => |real| socket::open(real);
    fn __openat_2 | __openat64_2(folder: i32, path: *const c_char, flags: i32) -> i32 => |real| socket::open(real);
    fn creat | creat64(path: *const c_char, mode: mode_t) -> i32 => |real| socket::open(real);
    fn fopen | fopen64(path: *const c_char, mode: *const c_char) -> *mut FILE => |real| open_stream(real);
    fn tmpfile | tmpfile64() -> *mut FILE => |real| open_stream(real);
    fn opendir(path: *const c_char) -> *mut DIR => |real| open_folder(real);
    fn pipe(ends: *mut i32) -> i32 => |real| open_pair(ends, real);
    fn pipe2(ends: *mut i32, flags: i32) -> i32 => |real| open_pair(ends, real);
    fn socketpair(domain: i32, kind: i32, protocol: i32, ends: *mut i32) -> i32 => |real| open_pair(ends, real);
    fn eventfd(count: u32, flags: i32) -> i32 => |real| socket::open(real);
    fn timerfd_create(clock: i32, flags: i32) -> i32 => |real| socket::open(real);
    fn signalfd(fd: Fd, signals: *const c_void, flags: i32) -> i32 => |real| socket::open(real);
    fn memfd_create(name: *const c_char, flags: u32) -> i32 => |real| socket::open(real);
    fn inotify_init() -> i32 => |real| socket::open(real);
    fn inotify_init1(flags: i32) -> i32 => |real| socket::open(real);
    fn shm_open(name: *const c_char, flags: i32, mode: mode_t) -> i32 => |real| socket::open(real);

    // A failed call has spoilt its template, so these cannot be made again.
    fn mkstemp | mkstemp64(template: *mut c_char) -> i32 => |real| socket::open_once(real);
    fn mkostemp | mkostemp64 | mkstemps | mkstemps64(template: *mut c_char, detail: i32) -> i32 => |real| socket::open_once(real);
    fn mkostemps | mkostemps64(template: *mut c_char, suffix: i32, flags: i32) -> i32 => |real| socket::open_once(real);
}
