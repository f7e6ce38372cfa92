//! The kernel's error numbers.

#![allow(unsafe_code, reason = "reads and writes libc's errno")]

/// An `errno` value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

pub type Result<T, E = Errno> = std::result::Result<T, E>;

impl From<rustix::io::Errno> for Errno {
    fn from(error: rustix::io::Errno) -> Self {
        Self(error.raw_os_error())
    }
}

impl Errno {
    pub const AGAIN: Self = Self(libc::EAGAIN);
    pub const BADF: Self = Self(libc::EBADF);
    pub const CANCELED: Self = Self(libc::ECANCELED);
    pub const CONNRESET: Self = Self(libc::ECONNRESET);
    pub const FAULT: Self = Self(libc::EFAULT);
    pub const INTR: Self = Self(libc::EINTR);
    pub const INVAL: Self = Self(libc::EINVAL);
    pub const MFILE: Self = Self(libc::EMFILE);
    pub const NOMEM: Self = Self(libc::ENOMEM);
    pub const PIPE: Self = Self(libc::EPIPE);
    /// As in the kernel, no program gets this. The descriptor may have changed its meaning, so the call starts over.
    pub const RESTART: Self = Self(libc::ERESTART);

    /// The calling thread's `errno`.
    #[inline]
    pub fn last() -> Self {
        // SAFETY: libc returns the address of this thread's errno.
        Self(unsafe { *libc::__errno_location() })
    }

    /// Stores this value in the calling thread's `errno`.
    #[inline]
    pub fn set(self) {
        // SAFETY: libc returns the address of this thread's errno.
        unsafe { *libc::__errno_location() = self.0 }
    }

    /// Turns a libc function's "-1 and errno" into a `Result`.
    #[inline]
    pub fn check(returned: isize) -> Result<usize> {
        usize::try_from(returned).map_err(|_| Self::last())
    }
}
