//! A descriptor's number.

#![allow(unsafe_code, reason = "borrows raw descriptors")]

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, RawFd};

/// A borrowed descriptor. It has no lifetime, since the program may close its own at any moment.
///
/// Those that the library owns are a [`super::fd::TransientFd`] or a [`super::private::PrivateFd`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Fd(pub RawFd);

impl Fd {
    /// poll passes over it, and every other call gives EBADF.
    pub const NONE: Self = Self(-1);
    pub const STDERR: Self = Self(libc::STDERR_FILENO);

    /// The descriptor that a call has returned.
    #[inline]
    pub fn returned(number: usize) -> Self {
        Self(number as RawFd)
    }

    /// Its index in a table. That of a negative number lies beyond any.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    #[inline]
    pub fn is_none(self) -> bool {
        self.0 < 0
    }

    /// Whether it is the standard input, output or error.
    pub fn is_standard(self) -> bool {
        self.0 <= libc::STDERR_FILENO
    }
}

impl AsFd for Fd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number is not -1, and the kernel checks it at each call. No descriptor has the largest.
        unsafe { BorrowedFd::borrow_raw(if self.is_none() { RawFd::MAX } else { self.0 }) }
    }
}

impl fmt::Display for Fd {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}
