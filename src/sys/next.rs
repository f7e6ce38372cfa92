//! The definitions that the hooks hide: libc's, or those of a later preload.

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::Errno;

/// A function that is looked up at its first use, since hooks can run before any constructor.
pub struct Symbol {
    name: &'static CStr,
    /// Racing threads store the same address, so no ordering is needed.
    address: AtomicPtr<c_void>,
}

impl Symbol {
    /// `name` ends in a NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("a symbol's name ends in a NUL") };
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    #[inline]
    pub fn address(&self) -> *mut c_void {
        match self.address.load(Relaxed) {
            unknown if unknown.is_null() => self.look_up(),
            address => address,
        }
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        /// Stands in for a function that this libc is too old to have.
        extern "C" fn missing() -> isize {
            Errno(libc::ENOSYS).set();
            -1
        }
        let errno = Errno::last();
        // SAFETY: the name ends in a NUL.
        let found = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) };
        let address = if found.is_null() { missing as *mut c_void } else { found };
        self.address.store(address, Relaxed);
        errno.set();
        address
    }
}

/// The next definition of a C function, as a pointer that thread cancellation may unwind through.
#[macro_export]
macro_rules! next {
    ($name:ident($($argument:ty),*) -> $result:ty) => {{
        static SYMBOL: $crate::sys::next::Symbol = $crate::sys::next::Symbol::new(concat!(stringify!($name), "\0"));
        std::mem::transmute::<*mut std::ffi::c_void, unsafe extern "C-unwind" fn($($argument),*) -> $result>(
            SYMBOL.address(),
        )
    }};
}
