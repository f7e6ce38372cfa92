use std::collections::BTreeSet;
use std::process::Command;

use super::aarch64::AArch64;
use super::{Native, flow, harmless, image, sites};

/// The calls that the scan finds in a library of this code. With `is_recorded`, the code has an unwind record.
fn calls(code: &str, is_recorded: bool) -> Vec<Option<u32>> {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("code.s");
    let library = folder.path().join("code.so");
    let (start, end) = if is_recorded { (".cfi_startproc", ".cfi_endproc") } else { ("", "") };
    std::fs::write(&source, format!(".intel_syntax noprefix\n.text\n{start}\n{code}\nret\n{end}\n")).unwrap();
    let options = ["-shared", "-nostdlib", "-Wl,--eh-frame-hdr", "-o"];
    assert!(Command::new("cc").args(options).args([&library, &source]).status().unwrap().success());
    let mut found = BTreeSet::new();
    let note = |number| {
        found.insert(number);
        false
    };
    image::of_file(&library, |image| sites::any::<Native>(image, &mut Vec::new(), note)).unwrap();
    found.into_iter().collect()
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_number_is_followed_back_through_its_function() {
    for (code, expected) in [
        ("mov eax, 202; mov r8d, 1; syscall", &[Some(202)][..]),
        ("xor eax, eax; syscall", &[Some(0)]),
        ("push 39; pop rax; syscall", &[Some(39)]),
        ("mov ebx, 202; 1: mov eax, ebx; syscall; call rdi; test eax, eax; jnz 1b", &[Some(202)]),
        ("mov eax, 1; test edi, edi; jz 1f; mov eax, 39; 1: syscall", &[Some(1), Some(39)]),
        ("mov eax, 39; jmp 1f; nop; 1: syscall", &[Some(39)]),
        ("mov rax, rdi; syscall", &[None]),
        ("mov r9d, 202; call rdi; mov eax, r9d; syscall", &[None]),
        ("mov eax, 39; 1: syscall; jmp 1b", &[None]),
        ("mov eax, 39; mov ah, 1; syscall", &[None]),
        ("mov eax, 39; cpuid; syscall", &[None]),
        ("mov eax, 39; cmovz eax, edi; syscall", &[None]),
        ("mov eax, 39; jmp rdi; syscall", &[None]),
        ("jg 2f; mov eax, 39; 1: syscall; ret; .cfi_endproc; .cfi_startproc; 2: mov eax, 1; jmp 1b", &[None]),
        ("jg 2f; 1: mov eax, 39; syscall; ret; .cfi_endproc; .cfi_startproc; 2: mov eax, 1; jmp 1b", &[Some(39)]),
    ] {
        assert_eq!(calls(code, true), expected, "{code}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_same_bytes_inside_another_instruction_are_no_call() {
    for code in ["mov eax, 0x050f", "movabs rax, 0x050f00000001b8", "lea rdi, [rsi + 0x050fc031]"] {
        assert_eq!(calls(&format!(".fill 200, 1, 0x90; {code}"), true), [], "{code}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn code_with_no_unwind_record_counts_if_it_gives_a_likely_number() {
    for (code, expected) in [
        ("mov eax, 441; mov r10, rcx; syscall", &[Some(441)][..]),
        ("mov eax, 202; mov r8d, 1; syscall", &[Some(202)]),
        ("mov rax, rdi; mov rdi, rsi; syscall", &[None]),
        ("mov rax, [rsp + 8]; syscall", &[None]),
        ("mov eax, 70000; syscall", &[]),
        (".fill 200, 1, 0; .byte 0x0f, 0x05", &[]),
    ] {
        assert_eq!(calls(code, false), expected, "{code}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_call_is_found_on_each_side_of_the_border_between_two_reads() {
    for before in sites::CHUNK - 8..sites::CHUNK {
        assert_eq!(calls(&format!(".fill {before}, 1, 0x90; mov eax, 1; syscall"), false), [Some(1)], "{before}");
    }
}

#[test]
fn a_number_is_followed_on_aarch64() {
    const SVC: u32 = 0xd400_0001;
    const MOV_X8_98: u32 = 0xd280_0c48;
    const MOV_W8_64: u32 = 0x5280_0808;
    const MOV_X19_98: u32 = 0xd280_0c53;
    const MOV_X8_X19: u32 = 0xaa13_03e8;
    const LDP_X7_X8: u32 = 0xa940_23e7;
    const CBZ_PAST_NEXT: u32 = 0xb400_0040;
    const CBNZ_TO_PREVIOUS: u32 = 0xb5ff_ffe0;
    const BLR_X0: u32 = 0xd63f_0000;
    for (words, expected) in [
        (&[MOV_X8_98, SVC, CBNZ_TO_PREVIOUS][..], Some(BTreeSet::from([98]))),
        (&[MOV_X19_98, BLR_X0, MOV_X8_X19, SVC], Some(BTreeSet::from([98]))),
        (&[MOV_W8_64, CBZ_PAST_NEXT, MOV_X8_98, SVC], Some(BTreeSet::from([64, 98]))),
        (&[MOV_X8_98, BLR_X0, SVC], None),
        (&[MOV_X8_98, LDP_X7_X8, SVC], None),
        (&[MOV_X8_X19, SVC], None),
    ] {
        let code: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let function: Vec<_> = flow::decode::<AArch64>(&code).collect();
        let site = words.iter().position(|&word| word == SVC).unwrap();
        assert_eq!(flow::numbers::<AArch64>(&function, site, &[]).map(BTreeSet::from_iter), expected, "{words:x?}");
    }
}

#[test]
fn a_library_is_known_by_its_whole_name_with_or_without_a_wheels_hash() {
    for name in [c"/lib/libc.so.6", c"linux-vdso.so.1", c"/x/libgomp-a34b3233.so.1.0.0", c"liburing-ffi.so.2"] {
        assert!(harmless::is_library(name), "{name:?}");
    }
    for name in [c"", c"/lib/libc-client.so.2007e", c"/libc.so.6/plugin.so", c"libgomp-plugin.so", c"libcurl.so.4"] {
        assert!(!harmless::is_library(name), "{name:?}");
    }
}
