//! Hooks for the functions of which glibc has two versions. Each passes the call to the one that its caller asked for.

/// `fn NAMES[ARGUMENTS] => |real| BODY;` The function returns an `i32`, and has up to six arguments, each of one word.
macro_rules! versioned_hooks {
    (fn $($name:ident)|+ [$($arguments:tt)*] => |$real:ident| $body:expr;) => {
        versioned_hooks!(@names [$($name)+] [$($arguments)*] $real $body);
    };
    (@names [$($name:ident)+] $arguments:tt $real:ident $body:expr) => {
        $(versioned_hooks!(@one $name $arguments $real $body);)+
    };
    (@one $name:ident [$($argument:pat),*] $real:ident $body:expr) => {
        const _: () = {
            use std::ffi::c_void;

            use $crate::hook::{Returned, answer};

            type Next = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> i32;

            unsafe extern "C-unwind" fn hook(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, caller: usize) -> i32 {
                let symbol = sidelane_core::symbol!(static $name, None);
                let [$($argument),*] = [a, b, c, d, e, f];
                sidelane_core::process::cancel::deferred(|| answer(|| {
                    let next = std::mem::transmute::<*mut c_void, Next>(symbol.address_for(caller as _));
                    let $real = || next(a, b, c, d, e, f).to_result();
                    $body
                }))
            }

            /// The return address becomes a seventh argument.
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(
                    ".cfi_startproc",
                    "push qword ptr [rsp]",
                    ".cfi_adjust_cfa_offset 8",
                    "call {hook}",
                    "pop rcx",
                    ".cfi_adjust_cfa_offset -8",
                    "ret",
                    ".cfi_endproc",
                    hook = sym hook,
                );
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!("mov x6, x30", "b {hook}", hook = sym hook);
            }
        };
    };
}
