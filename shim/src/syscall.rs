//! libc's `syscall`, which reaches everything that the other hooks cover.

use std::slice;

use libc::{c_long, timespec};
use sidelane_core::process::{self, bare, clone};
use sidelane_core::readiness::{self as waiting, Patience};
use sidelane_core::socket::{self, aio, concerns, quiesce, uring};
use sidelane_core::sys::aio::reveal;
use sidelane_core::sys::fd::Fd;
use sidelane_core::sys::thread::Thread;
use sidelane_core::sys::{Result, clock, raw};

use crate::hook::{Argument, Returned, answer, is_doubtful};
use crate::{credentials, descriptors, files, memory, readiness, sockets, transfer};

type Arguments = [usize; 6];

/// The size of the first `struct clone_args`.
const CLONE_ARGUMENTS: usize = 64;
const SYS_IO_PGETEVENTS: c_long = if cfg!(target_arch = "x86_64") { 333 } else { 292 };

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    let next = sidelane_core::next!(syscall(c_long, usize, usize, usize, usize, usize, usize) -> c_long);
    let real = || next(number, a, b, c, d, e, f);
    if number == libc::SYS_futex || bare::is_caller() { real() } else { follow(number, [a, b, c, d, e, f], &real) }
}

/// Inlined, this could touch thread-local storage before the test for a caller that has none.
#[inline(never)]
unsafe fn follow(number: c_long, arguments: Arguments, real: &dyn Fn() -> c_long) -> c_long {
    if Thread::current().is_inside() {
        return real();
    }
    by_hook(number, arguments).or_else(|| around(number, arguments, real)).unwrap_or_else(real)
}

/// Calls whose libc function takes the kernel's own arguments.
unsafe fn by_hook(number: c_long, [a, b, c, d, e, f]: Arguments) -> Option<c_long> {
    let on_ours = concerns(Fd(a as i32)) || is_doubtful(&Fd(a as i32));
    macro_rules! via {
        ($hook:path $(, $argument:ident)*) => { $hook($(Argument::from_word($argument)),*) as c_long };
    }
    Some(match number {
        libc::SYS_read if on_ours => via!(transfer::read, a, b, c),
        libc::SYS_write if on_ours => via!(transfer::write, a, b, c),
        libc::SYS_readv if on_ours => via!(transfer::readv, a, b, c),
        libc::SYS_writev if on_ours => via!(transfer::writev, a, b, c),
        libc::SYS_preadv2 if on_ours => via!(transfer::preadv2, a, b, c, d, f),
        libc::SYS_pwritev2 if on_ours => via!(transfer::pwritev2, a, b, c, d, f),
        libc::SYS_recvfrom if on_ours => via!(transfer::recvfrom, a, b, c, d, e, f),
        libc::SYS_sendto if on_ours => via!(transfer::sendto, a, b, c, d, e, f),
        libc::SYS_recvmsg => via!(transfer::recvmsg, a, b, c),
        libc::SYS_recvmmsg if on_ours => via!(transfer::recvmmsg, a, b, c, d, e),
        libc::SYS_sendmsg => via!(transfer::sendmsg, a, b, c),
        libc::SYS_sendmmsg => via!(transfer::sendmmsg, a, b, c, d),
        libc::SYS_sendfile => via!(transfer::sendfile, a, b, c, d),
        libc::SYS_splice => via!(transfer::splice, a, b, c, d, e, f),
        libc::SYS_socket => via!(sockets::socket, a, b, c),
        libc::SYS_bind if on_ours => via!(sockets::bind, a, b, c),
        libc::SYS_connect if on_ours => via!(sockets::connect, a, b, c),
        libc::SYS_listen if on_ours => via!(sockets::listen, a, b),
        libc::SYS_accept => via!(sockets::accept, a, b, c),
        libc::SYS_accept4 => via!(sockets::accept4, a, b, c, d),
        libc::SYS_shutdown if on_ours => via!(sockets::shutdown, a, b),
        libc::SYS_setsockopt if on_ours => via!(sockets::setsockopt, a, b, c, d, e),
        libc::SYS_getsockopt if on_ours => via!(sockets::getsockopt, a, b, c, d, e),
        libc::SYS_close if on_ours || socket::is_in_call(Fd::returned(a)) => via!(descriptors::close, a),
        libc::SYS_close_range => via!(descriptors::close_range, a, b, c),
        libc::SYS_dup => via!(descriptors::dup, a),
        libc::SYS_dup3 => via!(descriptors::dup3, a, b, c),
        libc::SYS_fcntl if on_ours => via!(descriptors::fcntl, a, b, c),
        libc::SYS_ioctl if on_ours => via!(descriptors::ioctl, a, b, c),
        libc::SYS_epoll_create1 => via!(readiness::epoll_create1, a),
        libc::SYS_epoll_ctl => via!(readiness::epoll_ctl, a, b, c, d),
        libc::SYS_epoll_pwait if on_ours => via!(readiness::epoll_pwait, a, b, c, d, e),
        libc::SYS_epoll_pwait2 if on_ours => via!(readiness::epoll_pwait2, a, b, c, d, e),
        libc::SYS_madvise if c as i32 == memory::MADV_GUARD_INSTALL => via!(memory::madvise, a, b, c),
        libc::SYS_shmat => via!(memory::shmat, a, b, c),
        libc::SYS_prctl => via!(credentials::prctl, a, b, c, d, e),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_dup2 => via!(descriptors::dup2, a, b),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => via!(readiness::poll, a, b, c),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => via!(readiness::select, a, b, c, d, e),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_create => via!(readiness::epoll_create, a),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait if on_ours => via!(readiness::epoll_wait, a, b, c, d),
        _ => return None,
    })
}

/// Unlike libc's ppoll and pselect, the kernel's leave the time that is left in the time-out.
unsafe fn timed(timeout: usize, mask: usize, wait: impl FnOnce(&mut Patience) -> Result<usize>) -> Result<usize> {
    let mut patience = readiness::patience(timeout as _, mask as _)?;
    let count = wait(&mut patience);
    if let Some(left) = patience.remaining() {
        let _ = sidelane_core::sys::fault::write(timeout as *mut timespec, clock::timespec(left));
    }
    count
}

/// Calls that the library must act before or after.
unsafe fn around(number: c_long, [a, b, c, d, e, f]: Arguments, call: &dyn Fn() -> c_long) -> Option<c_long> {
    let real = || call().to_result();
    let cloned = |flags, has_stack| clone::by_system_call(flags, has_stack, || call() as isize) as c_long;
    Some(match number {
        libc::SYS_ppoll if readiness::any_concerns(a as _, b as _) => {
            answer(|| timed(c, d, |patience| readiness::poll_all(a as _, b as _, patience)))
        }
        libc::SYS_pselect6 => answer(|| {
            let mask = || (f as *const usize).as_ref().copied().unwrap_or(0);
            waiting::select(
                readiness::sets(a as i32, [b as _, c as _, d as _])?,
                |sets| timed(e, mask(), |patience| waiting::wait_for_sets(sets, patience)),
                |count| raw(number, [count as usize, b, c, d, e, f]),
            )
        }),
        libc::SYS_pidfd_getfd => answer(|| files::copy_from_process(Fd::returned(b), real)),
        libc::SYS_pipe2 => answer(|| files::open_pair(a as _, real)),
        libc::SYS_socketpair => answer(|| files::open_pair(d as _, real)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_pipe => answer(|| files::open_pair(a as _, real)),
        _ if files::gives_descriptor(number) => answer(|| socket::open(real)),
        libc::SYS_io_uring_setup => answer(|| uring::set_up(b as _, real)),
        libc::SYS_io_uring_enter => answer(|| {
            uring::before_enter(Fd::returned(a), b as u32, d as u32);
            real()
        }),
        libc::SYS_io_uring_register => answer(|| {
            uring::before_register(Fd::returned(a), b as u32, c as _, d as u32);
            real()
        }),
        libc::SYS_io_submit if c != 0 && b as isize > 0 => {
            answer(|| aio::submit(a, slice::from_raw_parts(c as _, b), real))
        }
        libc::SYS_io_cancel => answer(|| aio::cancel(a, b as u64, real)),
        libc::SYS_io_destroy => answer(|| aio::destroy(a, real)),
        libc::SYS_io_getevents | SYS_IO_PGETEVENTS if d != 0 => {
            answer(|| real().inspect(|&count| reveal(slice::from_raw_parts_mut(d as _, count))))
        }
        libc::SYS_userfaultfd => {
            answer(|| quiesce::during(|| real().inspect(|_| sidelane_core::device::verbs::monitor::stand_aside())))
        }
        libc::SYS_execve | libc::SYS_execveat => answer(|| quiesce::exec(real)),
        libc::SYS_exit_group => {
            socket::close_at_exit();
            call()
        }
        libc::SYS_clone => cloned(a as i32, b != 0),
        libc::SYS_clone3 if a != 0 && b >= CLONE_ARGUMENTS => {
            // The start of `struct clone_args`.
            let [flags, _pidfd, _child_id, _parent_id, _signal, stack] = (a as *const [u64; 6]).read_unaligned();
            cloned(flags as i32, stack != 0)
        }
        #[cfg(target_arch = "x86_64")]
        libc::SYS_fork => cloned(0, false),
        libc::SYS_seccomp if (a, b) == (0, 0) || (a == libc::SECCOMP_SET_MODE_FILTER as usize && c != 0) => {
            answer(|| process::confined(real))
        }
        libc::SYS_setns => answer(|| process::enter_namespace(b as i32, real)),
        libc::SYS_chroot | libc::SYS_pivot_root => answer(|| process::change_root(real)),
        libc::SYS_setuid
        | libc::SYS_setgid
        | libc::SYS_setreuid
        | libc::SYS_setregid
        | libc::SYS_setresuid
        | libc::SYS_setresgid
        | libc::SYS_setgroups
        | libc::SYS_capset
        | libc::SYS_unshare
        | libc::SYS_landlock_restrict_self => answer(|| process::change_credentials(real)),
        _ => return None,
    })
}
