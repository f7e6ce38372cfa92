//! The definitions that the hooks hide: libc's, or those of a later preload.
//!
//! Each is looked up at its first use, since hooks can run before any constructor, and most are never used. A look-up
//! takes the loader's lock, which a thread in dlopen holds while a constructor waits for another thread. So all are
//! looked up before the process has a second one.

#![allow(unsafe_code, reason = "looks up libc's functions")]

use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use super::thread::Section;
use super::{Errno, syscall};

/// Made by [`crate::symbol`].
pub struct Symbol {
    name: &'static CStr,
    /// The library to load if the process has no definition.
    home: Option<&'static CStr>,
    /// Racing threads store the same address, so no ordering is needed.
    address: AtomicPtr<c_void>,
}

impl Symbol {
    /// `name` ends in a NUL.
    pub const fn new(name: &'static str, home: Option<&'static CStr>) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("a symbol's name ends in a NUL") };
        Self { name, home, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    pub fn name(&self) -> &'static CStr {
        self.name
    }

    /// `None` until it has been looked up.
    #[inline(always)]
    pub fn known_address(&self) -> Option<*mut c_void> {
        Some(self.address.load(Relaxed)).filter(|address| !address.is_null())
    }

    #[inline]
    pub fn address(&self) -> *mut c_void {
        self.known_address().unwrap_or_else(|| self.look_up())
    }

    /// For a function that may come with a plugin, and so not be among the next definitions. Whichever of `libraries` is
    /// loaded then stays so.
    pub fn address_among(&self, libraries: &[&CStr]) -> Option<*mut c_void> {
        if self.address.load(Relaxed).is_null() {
            // SAFETY: the names end in a NUL.
            let keep = |name: &&CStr| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
            let loaded: Vec<_> = libraries.iter().map(keep).filter(|library| !library.is_null()).collect();
            let found = [libc::RTLD_NEXT].into_iter().chain(loaded).find_map(|library| self.find_in(library));
            self.address.store(found?, Relaxed);
        }
        Some(self.address.load(Relaxed))
    }

    fn find_in(&self, library: *mut c_void) -> Option<*mut c_void> {
        // SAFETY: the name ends in a NUL. A failure's message is taken, so that the program does not find it.
        unsafe {
            Some(libc::dlsym(library, self.name.as_ptr())).filter(|found| !found.is_null() || libc::dlerror().is_null())
        }
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        let errno = Errno::last();
        let load = |home: &CStr| {
            // The hook must not take it for the program's, which could bring rdma-core into its reach.
            let _section = Section::enter();
            // SAFETY: the name ends in a NUL.
            Some(unsafe { libc::dlopen(home.as_ptr(), libc::RTLD_NOW) }).filter(|it| !it.is_null())
        };
        let found = self.find_in(libc::RTLD_NEXT).or_else(|| self.find_in(load(self.home?)?));
        let address = found.unwrap_or_else(|| stand_in(self.name));
        self.address.store(address, Relaxed);
        errno.set();
        address
    }
}

/// For a function that this libc is too old to have.
fn stand_in(name: &CStr) -> *mut c_void {
    extern "C" fn missing() -> isize {
        Errno(libc::ENOSYS).set();
        -1
    }
    /// Before glibc 2.35, programs make this call through `syscall`, which the hooks turn into the function.
    unsafe extern "C" fn epoll_pwait2(epoll: i32, events: usize, count: i32, limit: usize, mask: usize) -> i32 {
        // SAFETY: the caller's promise.
        let found = unsafe { syscall!(SYS_epoll_pwait2, epoll, events, count, limit, mask, size_of::<u64>()) };
        found.inspect_err(|error| error.set()).map_or(-1, |count| count as i32)
    }
    if name == c"epoll_pwait2" { epoll_pwait2 as *mut c_void } else { missing as *mut c_void }
}

/// Every symbol that the library may look up.
pub fn all() -> impl Iterator<Item = &'static Symbol> {
    // The linker defines these around the section.
    unsafe extern "C" {
        static __start_sidelane_symbols: u8;
        static __stop_sidelane_symbols: u8;
    }
    let [start, end] = [&raw const __start_sidelane_symbols, &raw const __stop_sidelane_symbols];
    // SAFETY: the section holds nothing but symbols, with no gap since all have one size and alignment.
    let symbol_at = |place| unsafe { &*std::ptr::with_exposed_provenance::<Symbol>(place) };
    (start.expose_provenance()..end.addr()).step_by(size_of::<Symbol>()).map(symbol_at)
}

/// Call this before the program starts a thread.
pub fn look_up_all() {
    /// It only saves work.
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.swap(true, Relaxed) {
        all().for_each(|symbol| _ = symbol.address());
    }
}

/// The address of the next definition of a name, which may be in a library that is not loaded yet.
/// After `static`, it gives the [`Symbol`] itself.
#[macro_export]
macro_rules! symbol {
    (static $name:ident, $home:expr) => {{
        #[unsafe(link_section = "sidelane_symbols")]
        static SYMBOL: $crate::sys::next::Symbol =
            $crate::sys::next::Symbol::new(concat!(stringify!($name), "\0"), $home);
        &SYMBOL
    }};
    ($name:ident) => {
        $crate::symbol!($name, None)
    };
    ($name:ident, $home:expr) => {
        $crate::symbol!(static $name, $home).address()
    };
}

/// The next definition of a C function, as a pointer that thread cancellation may unwind through.
#[macro_export]
macro_rules! next {
    ($name:ident($($argument:ty),*) -> $result:ty) => {
        std::mem::transmute::<*mut std::ffi::c_void, unsafe extern "C-unwind" fn($($argument),*) -> $result>(
            $crate::symbol!($name),
        )
    };
}
