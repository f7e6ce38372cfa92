//! The libc hooks. Each decodes its arguments, calls one function of the library, and sets `errno`.
//!
//! Every function here is as unsafe as the libc function of its name, and its man page is its safety contract.

#![allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "the contracts are the man pages")]

#[macro_use]
mod hook;
#[macro_use]
mod variadic;
#[macro_use]
mod versions;

mod credentials;
mod descriptors;
mod escapes;
mod exec;
mod files;
mod limits;
mod loader;
mod memory;
mod names;
mod process;
mod readiness;
mod signals;
mod sockets;
mod syscall;
mod transfer;
mod unwinder;
mod uring;
mod verbs;

use sidelane_core::sys::allocator::Allocator;
use sidelane_core::sys::fd::Fd;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

#[unsafe(export_name = "sidelane_instance")]
static INSTANCE: &std::sync::atomic::AtomicBool = &sidelane_core::process::INSTANCE;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = constructor;

extern "C" fn constructor() {
    // Thread cancellation needs unwinding, but a panic must never unwind into the program.
    std::panic::set_hook(Box::new(|panic| {
        let _ = sidelane_core::sys::fd::write(Fd::STDERR, format!("sidelane: {panic}\n").as_bytes());
        std::process::abort()
    }));
    sidelane_core::process::init();
    if loader::has_thread_sanitizer() {
        // It sees the library's copies and none of its locks, so it would report false races.
        sidelane_core::setup::note_confinement();
    }
    process::next_exit();
    sidelane_core::socket::inherit();
}
