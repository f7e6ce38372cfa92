//! liburing, which enters the kernel by itself. Its functions give a negative error number, and set no `errno`.

use sidelane_core::socket::uring;
use sidelane_core::sys::fd::Fd;
use sidelane_core::sys::next::Symbol;
use sidelane_core::sys::{Errno, Result};

/// `fn NAMES[ARGUMENTS] => |real| BODY;` No function here has more than six arguments, and each fits a word.
macro_rules! ring_hooks {
    ($(fn $($name:ident)|+ [$($arguments:tt)*] => |$real:ident| $body:expr;)*) => {
        $(ring_hooks!(@names [$($name)+] [$($arguments)*] $real $body);)*
    };
    (@names [$($name:ident)+] $arguments:tt $real:ident $body:expr) => {
        $(ring_hooks!(@one $name $arguments $real $body);)+
    };
    (@one $name:ident [$($argument:pat),*] $real:ident $body:expr) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> i32 {
            static NEXT: Symbol = Symbol::new(concat!(stringify!($name), "\0"), None);
            let [$($argument),*] = [a, b, c, d, e, f];
            let errno = Errno::last();
            let $real = || call(&NEXT, [a, b, c, d, e, f]);
            let outcome: Result<usize> = $body;
            errno.set();
            outcome.map_or_else(|error| -error.0, |count| count as i32)
        }
    };
}

unsafe fn call(symbol: &Symbol, [a, b, c, d, e, f]: [usize; 6]) -> Result<usize> {
    type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> i32;
    let address = symbol.address_anywhere();
    let result =
        std::mem::transmute::<*mut std::ffi::c_void, Function>(address.ok_or(Errno(libc::ENOSYS))?)(a, b, c, d, e, f);
    usize::try_from(result).or(Err(Errno(-result)))
}

ring_hooks! {
    fn io_uring_setup[_, parameters, ..] => |real| uring::set_up(parameters as _, real);
    fn io_uring_queue_init | io_uring_queue_init_params | io_uring_queue_init_mem[_, ring, ..]
        => |real| uring::set_up_in_library(ring as _, real);
    fn io_uring_resize_rings[ring, ..] => |real| uring::set_up_in_library(ring as _, real);
    fn io_uring_enter | io_uring_enter2[ring, count, _, flags, ..] => |real| {
        uring::before_enter(Fd::returned(ring), count as u32, flags as u32);
        real()
    };
    fn io_uring_submit | io_uring_submit_and_wait | io_uring_submit_and_get_events | io_uring_submit_and_wait_timeout
        | io_uring_submit_and_wait_min_timeout | io_uring_submit_and_wait_reg[ring, ..] => |real| {
        uring::before_submit(ring as _);
        real()
    };
    fn io_uring_register[ring, operation, argument, count, ..] => |real| {
        uring::before_register(Fd::returned(ring), operation as u32, argument as _, count as u32);
        real()
    };
    fn io_uring_register_files[_, files, count, ..] => |real| with_files(files, count, real);
    fn io_uring_register_files_tags[_, files, _, count, ..] => |real| with_files(files, count, real);
    fn io_uring_register_files_update[_, _, files, count, ..] => |real| with_files(files, count, real);
    fn io_uring_register_files_update_tag[_, _, files, _, count, ..] => |real| with_files(files, count, real);
}

unsafe fn with_files(files: usize, count: usize, real: impl FnOnce() -> Result<usize>) -> Result<usize> {
    uring::before_registering_files(files as _, count as u32);
    real()
}
