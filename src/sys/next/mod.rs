//! The definitions that the hooks hide: libc's, or those of a later preload.
//!
//! Each is looked up at its first use, since hooks can run before any constructor, and most are never used. A look-up
//! takes the loader's lock, which a thread in dlopen holds while a constructor waits for another thread. So all are
//! looked up before the process has a second one.

#![allow(unsafe_code, reason = "looks up libc's functions")]

mod versions;

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, fence};

use super::loader::{self, Library, Object};
use super::thread::Section;
use super::{Errno, raw, syscall};

/// Made by [`crate::symbol`].
pub struct Symbol {
    name: &'static CStr,
    /// The library to load if the process has no definition.
    home: Option<&'static CStr>,
    /// Racing threads store the same address. The `Release` store pairs with the fence in `address_for`, which then
    /// sees `first_version`.
    address: AtomicPtr<c_void>,
    /// Null unless glibc's first version of it behaves otherwise.
    first_version: AtomicPtr<c_void>,
}

impl Symbol {
    /// `name` ends in a NUL.
    pub const fn new(name: &'static str, home: Option<&'static CStr>) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("a symbol's name ends in a NUL") };
        Self { name, home, address: AtomicPtr::new(null_mut()), first_version: AtomicPtr::new(null_mut()) }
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

    /// For a function that may come with a plugin, and so not be among the next definitions. The object that has it then
    /// stays loaded.
    pub fn address_anywhere(&self) -> Option<*mut c_void> {
        self.known_address().or_else(|| {
            let _section = Section::enter();
            let address = self.find_in(libc::RTLD_NEXT).or_else(|| self.find_in_plugins())?;
            std::mem::forget(Object::at(address).and_then(|home| Library::if_loaded(home.name())));
            self.address.store(address, Relaxed);
            Some(address)
        })
    }

    #[cold]
    fn find_in_plugins(&self) -> Option<*mut c_void> {
        let is_another = |address: &*mut c_void| Object::at(*address).is_some_and(|home| !home.is_this_library());
        let mut names = Vec::new();
        loader::each_since(0, |object| names.push(object.name().to_owned()));
        let mut libraries = names.iter().filter_map(|name| Library::if_loaded(name));
        libraries.find_map(|library| self.find_in(library.handle()).filter(is_another))
    }

    /// The next definition, in the version that the code at `caller` was linked against.
    pub fn address_for(&self, caller: *const c_void) -> *mut c_void {
        let current = self.address();
        fence(Acquire);
        let first = self.first_version.load(Relaxed);
        if !first.is_null() && versions::asked_for(caller, self.name) == Some(versions::FIRST) {
            first
        } else {
            current
        }
    }

    /// Where glibc's versions of a function differ, dlsym may give either. A later preload serves for both.
    fn choose_version(&self, library: *mut c_void, found: *mut c_void) -> *mut c_void {
        let Some(current) = versions::current_of(self.name) else { return found };
        // SAFETY: the name and the version end in a NUL.
        let find = |version: &CStr| checked(unsafe { libc::dlvsym(library, self.name.as_ptr(), version.as_ptr()) });
        match [versions::FIRST, current].map(find) {
            [Some(first), Some(current)] if found == first || found == current => {
                self.first_version.store(first, Relaxed);
                current
            }
            _ => found,
        }
    }

    fn find_in(&self, library: *mut c_void) -> Option<*mut c_void> {
        // SAFETY: the name ends in a NUL.
        checked(unsafe { libc::dlsym(library, self.name.as_ptr()) }).map(|found| self.choose_version(library, found))
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        let errno = Errno::last();
        let load = |home: &CStr| {
            // The hook must not take it for the program's, which could bring rdma-core into its reach.
            let _section = Section::enter();
            // SAFETY: the name ends in a NUL.
            checked(unsafe { libc::dlopen(home.as_ptr(), libc::RTLD_NOW) })
        };
        let found = self
            .find_in(libc::RTLD_NEXT)
            .or_else(|| self.find_in(load(self.home.or_else(|| former_home(self.name))?)?));
        let address = found.unwrap_or_else(|| stand_in(self.name));
        self.address.store(address, Release);
        errno.set();
        address
    }
}

/// Takes the message of a failed call of the loader, so that the program does not find it.
fn checked(found: *mut c_void) -> Option<*mut c_void> {
    // SAFETY: dlerror has no arguments.
    Some(found).filter(|found| !found.is_null() || unsafe { libc::dlerror() }.is_null())
}

/// Before glibc 2.34 these were in libraries of their own, which a plugin may be the first to bring.
fn former_home(name: &CStr) -> Option<&'static CStr> {
    let is_among = |starts: &[&str]| starts.iter().any(|start| name.to_bytes().starts_with(start.as_bytes()));
    if is_among(&["aio_", "lio_", "shm_", "mq_", "__mq_"]) {
        Some(c"librt.so.1")
    } else {
        is_among(&["openpty", "forkpty", "login_tty"]).then_some(c"libutil.so.1")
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
        // SAFETY: the arguments are those of the program's own epoll_pwait2, and the mask has the kernel's size.
        let found = unsafe { syscall!(SYS_epoll_pwait2, epoll, events, count, limit, mask, size_of::<u64>()) };
        found.inspect_err(|error| error.set()).map_or(-1, |count| count as i32)
    }
    /// A program that finds the hook takes it for libc's wrapper, and does not make the call by itself.
    unsafe extern "C" fn wrapper<const NUMBER: libc::c_long>(a: usize, b: usize, c: usize, d: usize) -> i32 {
        // SAFETY: each of these functions takes the kernel's own arguments.
        unsafe { raw(NUMBER, [a, b, c, d, 0, 0]) }.inspect_err(|error| error.set()).map_or(-1, |fd| fd as i32)
    }
    match name.to_bytes() {
        b"epoll_pwait2" => epoll_pwait2 as _,
        b"openat2" => wrapper::<{ libc::SYS_openat2 }> as _,
        b"pidfd_getfd" => wrapper::<{ libc::SYS_pidfd_getfd }> as _,
        b"pidfd_open" => wrapper::<{ libc::SYS_pidfd_open }> as _,
        _ => missing as _,
    }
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
    let symbol_at = |address| unsafe { &*std::ptr::with_exposed_provenance::<Symbol>(address) };
    (start.expose_provenance()..end.addr()).step_by(size_of::<Symbol>()).map(symbol_at)
}

/// Call this before the program starts a thread.
pub fn look_up_all() {
    /// It avoids a second walk, and guards no other memory.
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
