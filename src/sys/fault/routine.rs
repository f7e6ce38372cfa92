//! The copy that may fault. It uses no stack and no saved register, so it can be left from any instruction.

#![allow(unsafe_code, reason = "it is assembly")]

/// Wraps one processor's instructions. Those of the copy come first, and those of the failing return after them.
macro_rules! routine {
    ([$($copy:literal),* $(,)?], [$($failure:literal),* $(,)?]) => {
        std::arch::global_asm!(
            ".pushsection .text.sidelane_copy, \"ax\", %progbits",
            ".globl sidelane_copy, sidelane_copy_failed",
            ".hidden sidelane_copy, sidelane_copy_failed",
            ".type sidelane_copy, %function",
            ".balign 64",
            "sidelane_copy:",
            ".cfi_startproc",
            $($copy,)*
            "sidelane_copy_failed:",
            $($failure,)*
            ".cfi_endproc",
            ".size sidelane_copy, . - sidelane_copy",
            ".popsection",
        );
    };
}

// Short copies are two moves that may overlap, one from each end. On AMD's Zen 3, `rep movsb` runs at a fifteenth of its
// speed if the target's offset in its page is just past the source's. A large buffer from malloc lies so to a ring.
#[cfg(target_arch = "x86_64")]
routine!(
    [
        "   mov eax, 1",
        "   cmp rdx, 64",
        "   ja .Labove_64",
        "   cmp edx, 32",
        "   jbe .Lup_to_32",
        "   movups xmm0, [rsi]; movups xmm1, [rsi + 16]; movups xmm2, [rsi + rdx - 32]; movups xmm3, [rsi + rdx - 16]",
        "   movups [rdi], xmm0; movups [rdi + 16], xmm1; movups [rdi + rdx - 32], xmm2; movups [rdi + rdx - 16], xmm3",
        "   ret",
        ".Lup_to_32:",
        "   cmp edx, 16",
        "   jb .Lbelow_16",
        "   movups xmm0, [rsi]; movups xmm1, [rsi + rdx - 16]",
        "   movups [rdi], xmm0; movups [rdi + rdx - 16], xmm1",
        "   ret",
        ".Lbelow_16:",
        "   cmp edx, 4",
        "   jb .Lbelow_4",
        "   cmp edx, 8",
        "   jb .Lbelow_8",
        "   mov rcx, [rsi]; mov rsi, [rsi + rdx - 8]",
        "   mov [rdi], rcx; mov [rdi + rdx - 8], rsi",
        "   ret",
        ".Lbelow_8:",
        "   mov ecx, [rsi]; mov esi, [rsi + rdx - 4]",
        "   mov [rdi], ecx; mov [rdi + rdx - 4], esi",
        "   ret",
        ".Lnext_byte:",
        "   movzx ecx, byte ptr [rsi + rdx]; mov [rdi + rdx], cl",
        ".Lbelow_4:",
        "   sub edx, 1",
        "   jae .Lnext_byte",
        "   ret",
        ".Labove_64:",
        "   cmp rdx, 1024",
        "   jae .Llong",
        ".Lby_lines:",
        "   lea r8, [rsi + rdx - 64]; lea r9, [rdi + rdx - 64]",
        ".Lnext_line:",
        "   movups xmm0, [rsi]; movups xmm1, [rsi + 16]; movups xmm2, [rsi + 32]; movups xmm3, [rsi + 48]",
        "   movups [rdi], xmm0; movups [rdi + 16], xmm1; movups [rdi + 32], xmm2; movups [rdi + 48], xmm3",
        "   add rsi, 64; add rdi, 64",
        "   cmp rdi, r9",
        "   jb .Lnext_line",
        "   movups xmm0, [r8]; movups xmm1, [r8 + 16]; movups xmm2, [r8 + 32]; movups xmm3, [r8 + 48]",
        "   movups [r9], xmm0; movups [r9 + 16], xmm1; movups [r9 + 32], xmm2; movups [r9 + 48], xmm3",
        "   ret",
        ".Llong:",
        "   lea ecx, [rdi - 1]; sub ecx, esi; test ecx, 0xfc0",
        "   jz .Lby_lines",
        "   mov rcx, rdx",
        "   rep movsb",
        "   ret",
        ".globl sidelane_stream_lines",
        ".hidden sidelane_stream_lines",
        ".balign 16",
        "sidelane_stream_lines:",
        "   movups xmm0, [rsi]; movups xmm1, [rsi + 16]; movups xmm2, [rsi + 32]; movups xmm3, [rsi + 48]",
        "   movntps [rdi], xmm0; movntps [rdi + 16], xmm1; movntps [rdi + 32], xmm2; movntps [rdi + 48], xmm3",
        "   add rsi, 64; add rdi, 64; sub rdx, 64",
        "   jnz sidelane_stream_lines",
        "   sfence",
        "   mov eax, 1",
        "   ret",
    ],
    // No streaming store may land after those of the next copy.
    ["sfence", "xor eax, eax", "ret"]
);

#[cfg(target_arch = "aarch64")]
routine!(
    [
        "   add x3, x0, x2; add x4, x1, x2",
        "   cmp x2, 32",
        "   b.hi .Labove_32",
        "   cmp x2, 16",
        "   b.lo .Lbelow_16",
        "   ldr q0, [x1]; ldur q1, [x4, -16]",
        "   str q0, [x0]; stur q1, [x3, -16]",
        "   b .Ldone",
        ".Lnext_byte:",
        "   ldrb w5, [x1, x2]; strb w5, [x0, x2]",
        ".Lbelow_16:",
        "   subs x2, x2, 1",
        "   b.hs .Lnext_byte",
        "   b .Ldone",
        ".Labove_32:",
        "   ldp q0, q1, [x1], 32; stp q0, q1, [x0], 32",
        "   sub x2, x2, 32",
        "   cmp x2, 32",
        "   b.hi .Labove_32",
        "   ldp q0, q1, [x4, -32]; stp q0, q1, [x3, -32]",
        ".Ldone:",
        "   mov w0, 1",
        "   ret",
    ],
    ["mov w0, 0", "ret"]
);

unsafe extern "C" {
    fn sidelane_copy(to: *mut u8, from: *const u8, len: usize) -> bool;
    fn sidelane_copy_failed();
    /// `to` is aligned to a cache line, and `len` is one or more of those.
    #[cfg(target_arch = "x86_64")]
    fn sidelane_stream_lines(to: *mut u8, from: *const u8, len: usize) -> bool;
}

/// Returns false at a bad address, and then any of the bytes may have been copied.
///
/// # Safety
/// The two ranges are the same or do not overlap, and the caller may write to `to`. Unless [`arm`](super::arm) has been
/// called, a bad address is a crash.
#[inline(always)]
#[must_use]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) -> bool {
    // SAFETY: the routine touches only those two ranges.
    unsafe { sidelane_copy(to, from, len) }
}

/// Whether [`stream`] differs from [`copy`] on this processor.
pub const CAN_STREAM: bool = cfg!(target_arch = "x86_64");

/// As [`copy`], by stores that pass the caches by. Any later store is ordered after them.
///
/// # Safety
/// As for [`copy`].
#[must_use]
pub unsafe fn stream(from: *const u8, to: *mut u8, len: usize) -> bool {
    #[cfg(target_arch = "x86_64")]
    if let head = to.align_offset(64).min(len)
        && let lines @ 1.. = (len - head) / 64 * 64
    {
        let tail = head + lines;
        // SAFETY: the three parts make up the caller's ranges, and the middle one is whole, aligned lines.
        return unsafe {
            copy(from, to, head)
                && sidelane_stream_lines(to.wrapping_add(head), from.wrapping_add(head), lines)
                && copy(from.wrapping_add(tail), to.wrapping_add(tail), len - tail)
        };
    }
    // SAFETY: the caller may write to `to`, and ensures that the ranges are the same or do not overlap.
    unsafe { copy(from, to, len) }
}

/// If the thread has faulted inside the routine, makes it go on at the failing return. Returns whether that was so.
pub(super) fn recover(context: &mut libc::ucontext_t) -> bool {
    #[cfg(target_arch = "x86_64")]
    let instruction = &mut context.uc_mcontext.gregs[libc::REG_RIP as usize];
    #[cfg(target_arch = "aarch64")]
    let instruction = &mut context.uc_mcontext.pc;
    let [start, failure] = [sidelane_copy as *const (), sidelane_copy_failed as *const ()].map(<*const ()>::addr);
    let is_inside = (start..failure).contains(&(*instruction as usize));
    if is_inside {
        *instruction = failure as _;
    }
    is_inside
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MprotectFlags, mprotect};

    use super::*;
    use crate::sys::memory::{Mapping, page_size};

    type Copier = unsafe fn(*const u8, *mut u8, usize) -> bool;
    const COPIERS: [Copier; 2] = [copy, stream];

    fn lengths() -> impl Iterator<Item = usize> {
        (0..200).chain([511, 512, 1023, 1024, 1025, 3000])
    }

    #[test]
    fn each_length_moves_exactly_its_bytes_at_any_alignment() {
        let from = Vec::from_iter((0..4000).map(|n| (n % 251 + 1) as u8));
        for (copier, len) in COPIERS.into_iter().flat_map(|copier| lengths().map(move |len| (copier, len))) {
            for offset in [0, 1, 17, 63] {
                let mut to = vec![0; offset + len + 64];
                // SAFETY: both vectors are long enough.
                assert!(unsafe { copier(from[3..].as_ptr(), to[offset..].as_mut_ptr(), len) });
                assert_eq!(to, [&vec![0; offset], &from[3..][..len], &[0; 64][..]].concat());
            }
        }
    }

    #[test]
    fn a_long_copy_moves_exactly_its_bytes_at_any_distance() {
        let pattern = Vec::from_iter((0..3 * 4096).map(|n| (n % 251) as u8));
        for target in 4096..2 * 4096 {
            let (mut found, mut expected) = (pattern.clone(), pattern.clone());
            expected.copy_within(..1500, target);
            let start = found.as_mut_ptr();
            // SAFETY: both ranges lie in the vector, and the first ends before the second begins.
            assert!(unsafe { copy(start, start.wrapping_add(target), 1500) });
            assert!(found == expected, "{target}");
        }
    }

    #[test]
    fn one_bad_byte_at_either_end_fails_the_copy_and_a_bad_neighbour_does_not() {
        crate::sys::fault::arm();
        let page = page_size();
        let mut good = [0; 3000];
        let mapping = Mapping::anonymous(3 * page).unwrap();
        for guard in [0, 2 * page] {
            // SAFETY: the page belongs to the mapping.
            unsafe { mprotect(mapping.at(guard).cast(), page, MprotectFlags::empty()) }.unwrap();
        }
        for (copier, len) in COPIERS.into_iter().flat_map(|copier| lengths().skip(1).map(move |len| (copier, len))) {
            let last = 2 * page - len;
            for (start, is_good) in [(page - 1, false), (page, true), (last, true), (last + 1, false)] {
                let other = mapping.at(start);
                let good = good.as_mut_ptr();
                // SAFETY: nothing else uses the mapping or the array.
                assert_eq!(unsafe { [copier(other, good, len), copier(good, other, len)] }, [is_good; 2], "{len}");
            }
        }
    }
}
