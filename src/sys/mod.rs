//! System calls, locks, and the library's own descriptors and threads.
//!
//! Nothing here goes through a libc function that the shim hooks, and nothing sets `errno`.
//!
//! Calls go through rustix where it has them. The library's descriptors have owning types of their own, since `OwnedFd`
//! would close through libc. The program's descriptors are borrowed as `Fd`.

pub mod action;
pub mod address;
pub mod aio;
pub mod allocator;
pub mod buffers;
pub mod clock;
pub mod drain_mark;
pub mod epoll;
mod errno;
pub mod eventfd;
pub mod extent;
pub mod fault;
pub mod fd;
pub mod file_lock;
pub mod files;
pub mod holders;
pub mod interface;
#[cfg(feature = "churn")]
pub mod jitter;
pub mod known;
pub mod loader;
pub mod lock;
pub mod maps;
pub mod memo;
pub mod memory;
pub mod memory_file;
pub mod memory_limit;
pub mod modules;
pub mod net;
pub mod netlink;
pub mod next;
mod number;
pub mod own_fd_table;
pub mod own_thread;
pub mod poll;
pub mod private;
pub mod process;
pub mod random;
pub mod rate;
pub mod refill;
pub mod rights;
pub mod route;
pub mod shortage;
pub mod signal;
pub mod sock_diag;
pub mod thread;
pub mod transient;
pub mod uring;

pub use errno::{Errno, Result};

/// Makes a system call with up to six arguments, each cast to a machine word. It is one expression, so that a
/// temporary that an argument points to lives until the call has returned.
macro_rules! syscall {
    ($number:ident $(, $argument:expr)* $(,)?) => {
        $crate::sys::raw(libc::$number, $crate::sys::padded([$($argument as usize),*]))
    };
}
pub(crate) use syscall;

/// Marks a place where another thread may well get in: a lock is let go, or a wait begins or ends. Only the build with
/// churn does anything here.
#[inline(always)]
pub fn race_point() {
    #[cfg(feature = "churn")]
    jitter::pause();
}

#[inline]
pub(crate) fn padded<const N: usize>(given: [usize; N]) -> [usize; 6] {
    std::array::from_fn(|index| given.get(index).copied().unwrap_or(0))
}

/// Enters the kernel. Unlike libc's wrappers, this is never a cancellation point.
///
/// # Safety
/// The arguments must be valid for that system call.
#[inline]
#[allow(unsafe_code, reason = "it is the system call instruction")]
pub unsafe fn raw(number: libc::c_long, [a, b, c, d, e, f]: [usize; 6]) -> Result<usize> {
    // SAFETY: the caller gives arguments that are valid for this system call.
    let result = unsafe { syscalls::raw::syscall6(number as usize, a, b, c, d, e, f) };
    match result as isize {
        error @ -4095..0 => Err(Errno(-error as i32)),
        _ => Ok(result),
    }
}
