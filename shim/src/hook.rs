//! Defines hooks.

use sidelane_core::sys::fd::Fd;
use sidelane_core::sys::{Errno, Result, known, private};

/// A C return type whose failure is -1 or null, with `errno` set.
pub trait Returned: Copy {
    const FAILURE: Self;
    fn from_count(count: usize) -> Self;
    fn to_result(self) -> Result<usize>;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Returned for $integer {
            const FAILURE: Self = -1;

            #[inline]
            fn from_count(count: usize) -> Self {
                count as Self
            }

            #[inline]
            fn to_result(self) -> Result<usize> {
                if self == -1 { Err(Errno::last()) } else { Ok(self as usize) }
            }
        }
    )*};
}
integers!(i32, i64, isize);

impl<T> Returned for *mut T {
    const FAILURE: Self = std::ptr::null_mut();

    fn from_count(address: usize) -> Self {
        address as Self
    }

    fn to_result(self) -> Result<usize> {
        if self.is_null() { Err(Errno::last()) } else { Ok(self as usize) }
    }
}

/// A C argument, as `syscall` gets it in a machine word.
pub trait Argument: Sized {
    fn from_word(word: usize) -> Self;

    #[inline(always)]
    fn descriptor(&self) -> Fd {
        Fd::NONE
    }

    /// The argument as it is, except that a descriptor which the program must find closed becomes a number that is
    /// never open.
    #[inline(always)]
    fn vetted(self) -> Self {
        self
    }
}

macro_rules! arguments {
    ($([$($generic:ident)?] $type:ty),*) => {$(
        impl<$($generic)?> Argument for $type {
            fn from_word(word: usize) -> Self {
                word as Self
            }
        }
    )*};
}
arguments!([] i32, [] u32, [] i64, [] u64, [] usize, [T] *const T, [T] *mut T);

impl Argument for Fd {
    fn from_word(word: usize) -> Self {
        Self::returned(word)
    }

    #[inline(always)]
    fn descriptor(&self) -> Fd {
        *self
    }

    #[inline]
    fn vetted(self) -> Self {
        if private::is_closed_to_program(self) { Self(i32::MAX) } else { self }
    }
}

#[inline(always)]
pub fn is_doubtful(argument: &impl Argument) -> bool {
    known::is_doubtful(argument.descriptor().index())
}

/// Turns the outcome of `work` into C's form. A success leaves `errno` as it was.
#[inline]
pub fn answer<T: Returned>(work: impl FnOnce() -> Result<usize>) -> T {
    // SAFETY: libc returns the address of this thread's errno.
    let errno = unsafe { &mut *libc::__errno_location().cast::<std::cell::Cell<i32>>() };
    let before = errno.get();
    let outcome = work();
    errno.set(outcome.err().map_or(before, |error| error.0));
    outcome.map_or(T::FAILURE, T::from_count)
}

/// `fn NAMES(ARGUMENTS) -> TYPE, if CONDITION => |real| BODY;`
///
/// Each name is exported. Unless the condition holds, the call goes straight to the next definition of that name.
/// Otherwise the body gives a `Result`, and `real()` makes the program's call as it came. A number that the program
/// does not have never reaches the kernel, where it could hit one of the library's descriptors.
macro_rules! hooks {
    ($(fn $($name:ident)|+ ($($arguments:tt)*) -> $returned:ty $(, if $condition:expr)? => |$real:pat_param| $body:expr;)*) => {
        $(hooks!(@names [$($name)+] ($($arguments)*) $returned, [$($condition)?] $real, $body);)*
    };
    (@names [$($name:ident)+] $arguments:tt $returned:ty, $condition:tt $real:pat_param, $body:expr) => {
        $(hooks!(@one $name $arguments $returned, $condition $real, $body);)+
    };
    (@one $name:ident ($($argument:ident: $type:ty),* $(,)?) $returned:ty, [$($condition:expr)?] $real:pat_param, $body:expr) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $returned {
            type Next = unsafe extern "C-unwind" fn($($type),*) -> $returned;

            #[inline(always)]
            fn symbol() -> &'static sidelane_core::sys::next::Symbol {
                sidelane_core::symbol!(static $name, None)
            }

            #[inline(always)]
            unsafe fn next($($argument: $type),*) -> $returned {
                match symbol().known_address() {
                    Some(address) => std::mem::transmute::<*mut std::ffi::c_void, Next>(address)($($argument),*),
                    None => next_at_first($($argument),*),
                }
            }

            // The functions below are kept apart, so that other descriptors' calls set up no stack frame.
            #[cold]
            #[inline(never)]
            unsafe extern "C-unwind" fn next_at_first($($argument: $type),*) -> $returned {
                std::mem::transmute::<*mut std::ffi::c_void, Next>(symbol().address())($($argument),*)
            }

            #[inline(never)]
            unsafe extern "C-unwind" fn ours($($argument: $type),*) -> $returned {
                #[allow(unused_mut)]
                let $real = || $crate::hook::Returned::to_result(vetted($($argument),*));
                $crate::hook::answer(|| $body)
            }

            #[cold]
            #[inline(never)]
            unsafe extern "C-unwind" fn ours_deferred($($argument: $type),*) -> $returned {
                sidelane_core::process::cancel::deferred(move || ours($($argument),*))
            }

            #[inline(always)]
            unsafe fn vetted($($argument: $type),*) -> $returned {
                next($($crate::hook::Argument::vetted($argument)),*)
            }

            #[cold]
            #[inline(never)]
            unsafe extern "C-unwind" fn in_doubt($($argument: $type),*) -> $returned {
                sidelane_core::process::cancel::deferred(move || vetted($($argument),*))
            }

            if sidelane_core::process::bare::is_caller() {
                return next($($argument),*);
            }
            match true $(&& $condition)? {
                false if false $(|| $crate::hook::is_doubtful(&$argument))* => in_doubt($($argument),*),
                false => next($($argument),*),
                true if sidelane_core::process::cancel::may_be_asynchronous() => ours_deferred($($argument),*),
                true => ours($($argument),*),
            }
        }
    };
}

/// Calls the next definition of a function with other arguments than the program's.
macro_rules! call_next {
    ($name:ident($($argument:expr => $type:ty),*) -> $returned:ty) => {
        $crate::hook::Returned::to_result(sidelane_core::next!($name($($type),*) -> $returned)($($crate::hook::Argument::vetted($argument)),*))
    };
}
