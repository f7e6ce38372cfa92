//! Hooks that Rust cannot express: those with any number of arguments, and vfork, which returns twice on one stack.

/// Calls `$first` with the hook's first arguments, and then jumps to the address that it returns, with every argument
/// and the stack as they came.
macro_rules! detour {
    ($name:ident => $first:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                ".cfi_startproc",
                ".irp register, rax, rdi, rsi, rdx, rcx, r8, r9",
                "push \\register",
                ".cfi_adjust_cfa_offset 8",
                ".endr",
                "sub rsp, 128",
                ".cfi_adjust_cfa_offset 128",
                ".irp index, 0, 1, 2, 3, 4, 5, 6, 7",
                "movups [rsp + 16 * \\index], xmm\\index",
                ".endr",
                "call {first}",
                "mov r11, rax",
                ".irp index, 0, 1, 2, 3, 4, 5, 6, 7",
                "movups xmm\\index, [rsp + 16 * \\index]",
                ".endr",
                "add rsp, 128",
                ".cfi_adjust_cfa_offset -128",
                ".irp register, r9, r8, rcx, rdx, rsi, rdi, rax",
                "pop \\register",
                ".cfi_adjust_cfa_offset -8",
                ".endr",
                "jmp r11",
                ".cfi_endproc",
                first = sym $first,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "stp x29, x30, [sp, #-208]!",
                ".irp index, 0, 1, 2, 3, 4, 5, 6, 7",
                "str x\\index, [sp, #16 + 8 * \\index]",
                "str q\\index, [sp, #80 + 16 * \\index]",
                ".endr",
                "bl {first}",
                "mov x16, x0",
                ".irp index, 0, 1, 2, 3, 4, 5, 6, 7",
                "ldr x\\index, [sp, #16 + 8 * \\index]",
                "ldr q\\index, [sp, #80 + 16 * \\index]",
                ".endr",
                "ldp x29, x30, [sp], #208",
                "br x16",
                first = sym $first,
            );
        }
    };
}

/// Calls `$with_list` with the hook's first argument, and an array of all the others, which are pointers.
macro_rules! listed {
    ($name:ident => $with_list:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name() {
            // The arguments in registers go just below those on the stack.
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                "pop r11",
                ".irp register, r9, r8, rcx, rdx, rsi, r11",
                "push \\register",
                ".endr",
                "lea rsi, [rsp + 8]",
                "call {with_list}",
                "pop r11",
                "add rsp, 40",
                "push r11",
                "ret",
                with_list = sym $with_list,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "stp x29, x30, [sp, #-80]!",
                ".irp index, 1, 2, 3, 4, 5, 6, 7",
                "str x\\index, [sp, #16 + 8 * \\index]",
                ".endr",
                "add x1, sp, #24",
                "bl {with_list}",
                "ldp x29, x30, [sp], #80",
                "ret",
                with_list = sym $with_list,
            );
        }
    };
}

/// Wraps a function with no arguments whose stack frame does not last. `$before` gets the return address, and gives the
/// function and whether to wrap it. `$after` gets its result, and gives that and the return address.
macro_rules! returning_twice {
    ($name:ident => $before:path, $after:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                "mov rdi, [rsp]",
                "push rdi",
                "call {before}",
                "pop rdi",
                "test rdx, rdx",
                "jnz 2f",
                "jmp rax",
                "2: pop rdi",
                "call rax",
                "mov edi, eax",
                "call {after}",
                "push rdx",
                "ret",
                before = sym $before,
                after = sym $after,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "stp x29, x30, [sp, #-16]!",
                "mov x0, x30",
                "bl {before}",
                "ldp x29, x30, [sp], #16",
                "mov x16, x0",
                "cbnz x1, 2f",
                "br x16",
                "2: blr x16",
                "bl {after}",
                "ret x1",
                before = sym $before,
                after = sym $after,
            );
        }
    };
}
