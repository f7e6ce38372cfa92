//! System calls, locks and lazily loaded verbs.
//!
//! Nothing here goes through a libc function that the shim hooks, and nothing sets `errno`.

pub mod address;
pub mod allocator;
pub mod buffers;
pub mod clock;
mod errno;
pub mod fd;
pub mod lock;
pub mod memory;
pub mod net;
pub mod next;
pub mod poll;
pub mod private;
pub mod task;
pub mod verbs;

pub use errno::{Errno, Result};

/// Makes a system call with up to six arguments, each cast to a machine word.
macro_rules! syscall {
    ($number:ident $(, $argument:expr)* $(,)?) => {{
        let given: &[usize] = &[$($argument as usize),*];
        let mut words = [0; 6];
        words[..given.len()].copy_from_slice(given);
        $crate::sys::raw(libc::$number, words)
    }};
}
pub(crate) use syscall;

/// Enters the kernel. Unlike libc's wrappers, this is never a cancellation point.
///
/// # Safety
/// The arguments must be valid for that system call.
#[inline]
pub unsafe fn raw(number: libc::c_long, [a, b, c, d, e, f]: [usize; 6]) -> Result<usize> {
    // SAFETY: the caller's promise.
    let result = unsafe { syscalls::raw::syscall6(number as usize, a, b, c, d, e, f) };
    match result as isize {
        error @ -4095..0 => Err(Errno(-error as i32)),
        _ => Ok(result),
    }
}
