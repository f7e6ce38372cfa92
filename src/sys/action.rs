//! The action that the kernel takes on a signal.

#![allow(unsafe_code, reason = "installs and runs signal handlers")]

use std::ffi::c_void;

use libc::{SA_NODEFER, SA_RESETHAND, SA_RESTART, SA_SIGINFO, sigaction, siginfo_t};

use super::{Errno, Result};
use crate::next;

/// A handler in the low bits, and its flags in the top four, so that one load gives a matching pair.
#[derive(Clone, Copy)]
pub struct Handler(pub usize);

impl Handler {
    const FLAGS: [i32; 4] = [SA_SIGINFO, SA_RESTART, SA_RESETHAND, SA_NODEFER];
    const FIRST_BIT: usize = 60;

    pub fn of(action: &sigaction) -> Self {
        let bit = |index: usize| usize::from(action.sa_flags & Self::FLAGS[index] != 0) << (Self::FIRST_BIT + index);
        Self(action.sa_sigaction | bit(0) | bit(1) | bit(2) | bit(3))
    }

    pub fn address(self) -> usize {
        self.0 & ((1 << Self::FIRST_BIT) - 1)
    }

    pub fn flags(self) -> i32 {
        (0..4)
            .filter(|index| self.0 >> (Self::FIRST_BIT + index) & 1 != 0)
            .fold(0, |all, index| all | Self::FLAGS[index])
    }

    /// `action`, with this handler and its flags in place of the library's.
    pub fn restored_in(self, action: sigaction) -> sigaction {
        let other_flags = action.sa_flags & !(SA_SIGINFO | SA_RESTART);
        sigaction { sa_sigaction: self.address(), sa_flags: other_flags | self.flags(), ..action }
    }

    /// # Safety
    /// It is a function that was given for this signal, and the other arguments are the kernel's.
    #[inline]
    pub unsafe fn call(self, signal: i32, info: *mut siginfo_t, context: *mut c_void) {
        type Function = unsafe extern "C-unwind" fn(i32, *mut siginfo_t, *mut c_void);
        // SAFETY: a handler that takes fewer arguments ignores the rest.
        unsafe { std::mem::transmute::<usize, Function>(self.address())(signal, info, context) }
    }
}

pub fn default() -> sigaction {
    // SAFETY: all zeroes is the default action.
    unsafe { std::mem::zeroed() }
}

type SetAction = unsafe extern "C-unwind" fn(i32, Option<&sigaction>, &mut sigaction) -> i32;

fn libc_function() -> SetAction {
    // SAFETY: the type is sigaction's.
    unsafe { next!(sigaction(i32, Option<&sigaction>, &mut sigaction) -> i32) }
}

/// Finds libc's function now, so that no later [`exchange`] waits for the loader's lock.
pub fn look_up() {
    libc_function();
}

/// Sets the action if one is given, and returns the one before. It leaves `errno` alone.
///
/// # Safety
/// The new action's handler is `SIG_DFL`, `SIG_IGN` or a function that may run on this signal.
pub unsafe fn exchange(signal: i32, new: Option<&sigaction>) -> Result<sigaction> {
    let mut old = default();
    let errno = Errno::last();
    // SAFETY: both structures outlive the call, and the caller ensures that the handler may run on this signal.
    let outcome = Errno::check(unsafe { libc_function()(signal, new, &mut old) } as isize);
    errno.set();
    outcome.map(|_| old)
}
