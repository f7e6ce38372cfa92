//! The functions of which glibc has two versions that behave differently, and which of them a caller has asked for.
//!
//! A hook has no version, so the loader gives it to callers of both. Rust's linker script leaves no way to export two.

#![allow(unsafe_code, reason = "reads the loader's tables")]

use std::ffi::{CStr, c_char, c_void};

use libc::{Elf64_Rela, Elf64_Sym};

/// The oldest version on x86-64. On AArch64 each of the functions below has only one.
pub const FIRST: &CStr = c"GLIBC_2.2.5";
/// Each such function that is hooked, with the version that has replaced the first.
const REPLACED: [(&CStr, &CStr); 4] = [
    (c"posix_spawn", c"GLIBC_2.15"),
    (c"posix_spawnp", c"GLIBC_2.15"),
    (c"lio_listio", c"GLIBC_2.4"),
    (c"lio_listio64", c"GLIBC_2.4"),
];

// From elf.h.
const DT_PLTRELSZ: u64 = 2;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_JMPREL: u64 = 23;
const DT_VERSYM: u64 = 0x6fff_fff0;
const DT_RELACOUNT: u64 = 0x6fff_fff9;
const DT_VERNEED: u64 = 0x6fff_fffe;

/// The start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    base: u64,
    _name: *const c_char,
    dynamic: *const [u64; 2],
}

/// `Elf64_Verneed`: the versions that are needed of one library.
#[repr(C)]
struct Needs {
    _others: [u32; 2],
    first: u32,
    next: u32,
}

/// `Elf64_Vernaux`.
#[repr(C)]
struct Need {
    _hash: u32,
    _flags: u16,
    index: u16,
    name: u32,
    next: u32,
}

pub fn current_of(name: &CStr) -> Option<&'static CStr> {
    REPLACED.iter().find(|function| function.0 == name).map(|function| function.1)
}

/// The object that holds this code. Neither way takes the lock of dl_iterate_phdr, which a child may inherit held.
fn object_at<'a>(code: *const c_void) -> Option<&'a LinkMap> {
    const RTLD_DL_LINKMAP: i32 = 2;
    // `struct dl_find_object`, whose fourth word is the map.
    let mut found = [std::ptr::null_mut::<c_void>(); 12];
    let mut info = std::mem::MaybeUninit::uninit();
    // SAFETY: each call has room for its answer. The object stays loaded, since its code is waiting for the hook.
    unsafe {
        // It came in glibc 2.35. dladdr1 waits for a constructor that another thread is running.
        if crate::next!(_dl_find_object(*const c_void, *mut *mut c_void) -> i32)(code, found.as_mut_ptr()) != 0 {
            libc::dladdr1(code, info.as_mut_ptr(), &raw mut found[3], RTLD_DL_LINKMAP);
        }
        found[3].cast::<LinkMap>().as_ref()
    }
}

/// The version of `name` that the object with the code at `caller` was linked against.
pub fn asked_for<'a>(caller: *const c_void, name: &CStr) -> Option<&'a CStr> {
    let object = object_at(caller)?;
    // SAFETY: the loader has relocated the object by these same tables. The dynamic section ends with a tag of zero, and
    // each chain with a step of zero.
    unsafe {
        let entries = || (0..).map(|index| *object.dynamic.add(index)).take_while(|entry| entry[0] != 0);
        let value = |tag| entries().find(|entry| entry[0] == tag).map(|entry| entry[1]);
        // The loader adds the base to only some of the addresses.
        let table = |tag| value(tag).map(|address| if address < object.base { address + object.base } else { address });
        let symbols = table(DT_SYMTAB)? as *const Elf64_Sym;
        let names = table(DT_STRTAB)?;
        let text = |offset: u32| CStr::from_ptr((names + u64::from(offset)) as *const c_char);
        let relocations = |start, size, skipped: u64| {
            let start = table(start);
            let count = value(size).unwrap_or(0) / size_of::<Elf64_Rela>() as u64;
            (skipped..count).map_while(move |index| Some(&*(start? as *const Elf64_Rela).add(index as usize)))
        };
        let calls = relocations(DT_JMPREL, DT_PLTRELSZ, 0);
        let others = relocations(DT_RELA, DT_RELASZ, value(DT_RELACOUNT).unwrap_or(0));
        let mut used = calls.chain(others).map(|relocation| (relocation.r_info >> 32) as usize);
        let symbol = used.find(|&symbol| symbol != 0 && text((*symbols.add(symbol)).st_name) == name)?;
        let index = *(table(DT_VERSYM)? as *const u16).add(symbol) & 0x7fff;
        let step = |from: u64, by: u32| (by != 0).then(|| from + u64::from(by));
        let libraries = std::iter::successors(table(DT_VERNEED), |&at| step(at, (*(at as *const Needs)).next));
        let needs = libraries.flat_map(|at| {
            std::iter::successors(step(at, (*(at as *const Needs)).first), |&at| step(at, (*(at as *const Need)).next))
        });
        needs.map(|at| &*(at as *const Need)).find(|need| need.index == index).map(|need| text(need.name))
    }
}
