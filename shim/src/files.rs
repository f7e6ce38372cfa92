//! Calls that open other descriptors. None may fail for want of a number that we hold, and none may be taken for a
//! socket that had its number and was closed unseen.

use std::ffi::{c_char, c_void};

use libc::{DIR, FILE, mode_t};
use sidelane_core::socket::{self, Real, escape, evict, with_room};
use sidelane_core::sys::Result;
use sidelane_core::sys::fd::Fd;

pub unsafe fn open_pair(ends: *mut i32, real: impl Real) -> Result<usize> {
    with_room(real).inspect(|_| ends.cast::<[Fd; 2]>().read_unaligned().into_iter().for_each(evict))
}

unsafe fn open_stream(real: impl Real) -> Result<usize> {
    with_room(real).inspect(|&stream| evict(Fd(libc::fileno(stream as *mut FILE))))
}

/// closedir has no hook, so the descriptor will be closed unseen.
unsafe fn open_folder(real: impl Real) -> Result<usize> {
    with_room(real).inspect(|&folder| socket::note_unhooked(Fd(libc::dirfd(folder as *mut DIR))))
}

/// freopen closes the stream's descriptor even if it fails, so it cannot be made again.
unsafe fn reopen_stream(stream: *mut FILE, mut real: impl Real) -> Result<usize> {
    socket::keep_for_calls(Fd(libc::fileno(stream)));
    socket::close_stream(Fd(libc::fileno(stream)));
    real().inspect(|_| socket::note_unhooked(Fd(libc::fileno(stream))))
}

pub fn copy_from_process(theirs: Fd, real: impl Real) -> Result<usize> {
    socket::open(real).inspect(|&copy| escape::escape_if_copied(theirs, Fd::returned(copy)))
}

/// Whether this system call's result is always a descriptor, of a kind that the library does not follow.
#[rustfmt::skip]
pub fn gives_descriptor(number: libc::c_long) -> bool {
    use libc::*;
    #[cfg(target_arch = "x86_64")]
    if [SYS_open, SYS_creat, SYS_eventfd, SYS_signalfd, SYS_inotify_init].contains(&number) {
        return true;
    }
    [
        SYS_openat, SYS_openat2, SYS_open_by_handle_at, SYS_memfd_create, SYS_memfd_secret, SYS_eventfd2, SYS_signalfd4,
        SYS_timerfd_create, SYS_inotify_init1, SYS_fanotify_init, SYS_pidfd_open, SYS_perf_event_open, SYS_mq_open,
        SYS_fsopen, SYS_fsmount, SYS_fspick, SYS_open_tree,
    ].contains(&number)
}

/// libc has replaced the standard descriptors with a terminal, past the hooks.
fn evict_standard() {
    (0..3).map(Fd).for_each(evict);
}

hooks! {
    fn open | open64 | __open | __open64(path: *const c_char, flags: i32, mode: mode_t) -> i32 => |real| socket::open(real);
    fn __open_2 | __open64_2(path: *const c_char, flags: i32) -> i32 => |real| socket::open(real);
    fn openat | openat64(folder: i32, path: *const c_char, flags: i32, mode: mode_t) -> i32 => |real| socket::open(real);
    fn __openat_2 | __openat64_2(folder: i32, path: *const c_char, flags: i32) -> i32 => |real| socket::open(real);
    fn creat | creat64(path: *const c_char, mode: mode_t) -> i32 => |real| socket::open(real);
    fn fopen | fopen64 | _IO_fopen(path: *const c_char, mode: *const c_char) -> *mut FILE => |real| open_stream(real);
    fn tmpfile | tmpfile64() -> *mut FILE => |real| open_stream(real);
    fn opendir(path: *const c_char) -> *mut DIR => |real| open_folder(real);
    fn pipe | __pipe(ends: *mut i32) -> i32 => |real| open_pair(ends, real);
    fn pipe2(ends: *mut i32, flags: i32) -> i32 => |real| open_pair(ends, real);
    fn socketpair(domain: i32, kind: i32, protocol: i32, ends: *mut i32) -> i32 => |real| open_pair(ends, real);
    fn eventfd(count: u32, flags: i32) -> i32 => |real| socket::open(real);
    fn timerfd_create(clock: i32, flags: i32) -> i32 => |real| socket::open(real);
    fn signalfd(fd: Fd, signals: *const c_void, flags: i32) -> i32 => |real| socket::open(real);
    fn memfd_create(name: *const c_char, flags: u32) -> i32 => |real| socket::open(real);
    fn inotify_init() -> i32 => |real| socket::open(real);
    fn inotify_init1(flags: i32) -> i32 => |real| socket::open(real);
    fn shm_open(name: *const c_char, flags: i32, mode: mode_t) -> i32 => |real| socket::open(real);
    fn setmntent | __setmntent(path: *const c_char, mode: *const c_char) -> *mut FILE => |real| open_stream(real);
    fn mq_open(name: *const c_char, flags: i32, mode: mode_t, attributes: *mut c_void) -> i32 => |real| socket::open(real);
    fn __mq_open_2(name: *const c_char, flags: i32) -> i32 => |real| socket::open(real);
    fn openat2(folder: i32, path: *const c_char, how: *const c_void, size: usize) -> i32 => |real| socket::open(real);
    fn open_by_handle_at(mount: i32, handle: *mut c_void, flags: i32) -> i32 => |real| socket::open(real);
    fn fanotify_init(flags: u32, event_flags: u32) -> i32 => |real| socket::open(real);
    fn pidfd_open(pid: i32, flags: u32) -> i32 => |real| socket::open(real);
    fn pidfd_getfd(process: i32, theirs: i32, flags: u32) -> i32
        => |real| copy_from_process(Fd(theirs), real);
    fn freopen | freopen64(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE, if !stream.is_null()
        => |real| reopen_stream(stream, real);

    fn posix_openpt(flags: i32) -> i32 => |real| socket::open(real);
    fn getpt() -> i32 => |real| socket::open(real);
    fn openpty(master: *mut Fd, slave: *mut Fd, name: *mut c_char, modes: *const c_void, size: *const c_void) -> i32
        => |real| with_room(real).inspect(|_| [*master, *slave].into_iter().for_each(evict));
    fn forkpty(master: *mut Fd, name: *mut c_char, modes: *const c_void, size: *const c_void) -> i32
        => |mut real| real().inspect(|&child| if child == 0 { evict_standard() } else { evict(*master) });
    fn login_tty(terminal: Fd) -> i32 => |mut real| real().inspect(|_| {
        evict_standard();
        socket::note_unhooked(terminal);
    });

    // A failed call has spoilt its template, so these cannot be made again.
    fn mkstemp | mkstemp64(template: *mut c_char) -> i32 => |real| socket::open_once(real);
    fn mkostemp | mkostemp64 | mkstemps | mkstemps64(template: *mut c_char, detail: i32) -> i32 => |real| socket::open_once(real);
    fn mkostemps | mkostemps64(template: *mut c_char, suffix: i32, flags: i32) -> i32 => |real| socket::open_once(real);
}
