//! Stands in for libgcc_s, and loads it at first need. Linking it is a third of what the library adds to a start-up.
//!
//! Cancellation and exceptions unwind through the hooks with the process's own unwinder, so a static copy would not do.

macro_rules! forward {
    ($($name:ident),* $(,)?) => {$(
        #[allow(non_snake_case)]
        mod $name {
            /// None takes more than three arguments, and each of those fits an integer register.
            unsafe extern "C-unwind" fn forward(first: usize, second: usize, third: usize) -> usize {
                type Function = unsafe extern "C-unwind" fn(usize, usize, usize) -> usize;
                let address = sidelane_core::symbol!($name, Some(c"libgcc_s.so.1"));
                std::mem::transmute::<*mut std::ffi::c_void, Function>(address)(first, second, third)
            }

            // Rust would export an unmangled function, which would hide the process's own.
            std::arch::global_asm!(
                concat!(".globl ", stringify!($name)),
                concat!(".hidden ", stringify!($name)),
                concat!(".type ", stringify!($name), ", %function"),
                concat!(stringify!($name), ":"),
                #[cfg(target_arch = "x86_64")]
                "jmp {forward}",
                #[cfg(target_arch = "aarch64")]
                "b {forward}",
                forward = sym forward,
            );
        }
    )*};
}

forward!(
    _Unwind_Backtrace,
    _Unwind_DeleteException,
    _Unwind_GetDataRelBase,
    _Unwind_GetIP,
    _Unwind_GetIPInfo,
    _Unwind_GetLanguageSpecificData,
    _Unwind_GetRegionStart,
    _Unwind_GetTextRelBase,
    _Unwind_RaiseException,
    _Unwind_Resume,
    _Unwind_SetGR,
    _Unwind_SetIP,
);
