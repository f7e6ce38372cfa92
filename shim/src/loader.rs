//! The dynamic loader. It finds a library by the path of whoever calls it, so these hooks jump to it.

use std::ffi::{CStr, c_char, c_void};

use sidelane_core::process::plugins;
use sidelane_core::symbol;

unsafe fn text<'a>(file: *const c_char) -> Option<&'a CStr> {
    (!file.is_null()).then(|| CStr::from_ptr(file))
}

unsafe extern "C" fn before_dlopen(file: *const c_char, flags: i32) -> *mut c_void {
    plugins::before_open(text(file), flags);
    symbol!(dlopen)
}

unsafe extern "C" fn before_dlmopen(namespace: libc::Lmid_t, file: *const c_char, flags: i32) -> *mut c_void {
    plugins::before_open_in(namespace, text(file), flags);
    symbol!(dlmopen)
}

detour!(dlopen => before_dlopen);
detour!(dlmopen => before_dlmopen);

/// The `_init` of each object calls this name, if anything defines it. That is after the object and all that it needs
/// have been mapped, and before its constructors.
#[unsafe(no_mangle)]
pub extern "C" fn __gmon_start__() {
    plugins::before_constructors();
}

/// AddressSanitizer refuses to start unless it is the first library, for fear that another hides its `malloc`.
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

// Stable Rust has no weak references.
std::arch::global_asm!(
    ".weak __tsan_init",
    ".pushsection .data.rel.ro",
    ".balign 8",
    ".globl sidelane_tsan_init",
    ".hidden sidelane_tsan_init",
    "sidelane_tsan_init: .quad __tsan_init",
    ".popsection",
);

pub fn has_thread_sanitizer() -> bool {
    unsafe extern "C" {
        safe static sidelane_tsan_init: usize;
    }
    sidelane_tsan_init != 0
}
