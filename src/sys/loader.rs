//! The objects that the dynamic loader has loaded, and libc's table of symbols.

#![allow(unsafe_code, reason = "reads and changes the loader's tables")]

use std::collections::BTreeSet;
use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};
use rustix::mm::{self, MprotectFlags};

use super::lock::{Lock, Rank};
use super::memory::page_size;
use super::thread::Section;

// From elf.h.
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const STT_FUNC: u8 = 2;

/// Held while libc's table is writable.
pub(crate) static PATCHING: Lock<()> = Lock::new(Rank::Patching, ());

/// A program or a library that stays loaded.
#[derive(Clone, Copy)]
pub struct Object {
    base: u64,
    name: &'static CStr,
    segments: &'static [Elf64_Phdr],
}

impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        self.base == other.base
    }
}

/// Before glibc 2.34, some of the hooked functions were in the others.
pub fn names_libc(file: &CStr) -> bool {
    let name = file.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    ["libc.so", "libpthread.so", "libdl.so", "librt.so", "libutil.so"]
        .iter()
        .any(|part| name.starts_with(part.as_bytes()))
}

/// Keeps an object loaded. Make one inside a section, so that the hook does not take its dlopen for the program's.
pub struct Library(*mut c_void);

impl Library {
    pub fn if_loaded(name: &CStr) -> Option<Self> {
        // SAFETY: the name ends in a NUL. A failure's message is taken, so that the program does not find it.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if handle.is_null() {
                libc::dlerror();
            }
            (!handle.is_null()).then(|| Self(handle))
        }
    }

    pub fn handle(&self) -> *mut c_void {
        self.0
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's own.
        unsafe { libc::dlclose(self.0) };
    }
}

/// Gives `visit` each object, and how many have ever been loaded, until it returns true. None is unloaded meanwhile.
///
/// Unlike dladdr, this does not wait for a constructor that another thread is running.
fn walk(mut visit: &mut dyn FnMut(Object, u64) -> bool) {
    unsafe extern "C" fn step(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> i32 {
        // SAFETY: the loader describes a loaded object, and `walk` has passed its closure.
        unsafe {
            let dl_phdr_info { dlpi_addr: base, dlpi_name, dlpi_phdr, dlpi_phnum, dlpi_adds, .. } = *info;
            let segments = std::slice::from_raw_parts(dlpi_phdr, dlpi_phnum.into());
            let object = Object { base, name: CStr::from_ptr(dlpi_name), segments };
            (*visit.cast::<&mut dyn FnMut(Object, u64) -> bool>())(object, dlpi_adds).into()
        }
    }
    // SAFETY: the closure outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step), (&raw mut visit).cast()) };
}

/// Visits at least the objects that have come since `earlier` had been loaded in all. Gives that count as it is now.
pub fn each_since(earlier: u64, mut visit: impl FnMut(Object)) -> u64 {
    let mut now = earlier;
    // The outer walk only holds the loader's lock, which is recursive. New objects join the end of the list.
    walk(&mut |_, loads| {
        now = loads;
        if now != earlier {
            let mut objects = Vec::new();
            walk(&mut |object, _| {
                objects.push(object);
                false
            });
            let old = objects.len().saturating_sub((now - earlier) as usize);
            objects.into_iter().skip(old).for_each(&mut visit);
        }
        true
    });
    now
}

impl Object {
    pub fn at(address: *const c_void) -> Option<Self> {
        let mut found = None;
        walk(&mut |object, _| {
            found = object.segment_at(address as u64).map(|_| object);
            found.is_some()
        });
        found
    }

    pub fn is_this_library(&self) -> bool {
        self.segment_at((&raw const PATCHING).addr() as u64).is_some()
    }

    pub fn segments(&self) -> &'static [Elf64_Phdr] {
        self.segments
    }

    /// Where one of the file's own addresses is mapped.
    pub fn address_of(&self, own: u64) -> usize {
        self.base.wrapping_add(own) as usize
    }

    /// Copies from one of the file's own addresses. `None` if that may not be read.
    pub fn read(&self, own: u64, into: &mut [u8]) -> Option<()> {
        let start = self.address_of(own);
        let segment = self.segment_at(start as u64).filter(|segment| segment.p_flags & libc::PF_R != 0)?;
        (into.len() as u64 <= segment.p_vaddr + segment.p_memsz - own).then(|| {
            // SAFETY: the bytes lie in a readable segment of a loaded object.
            unsafe { std::ptr::copy_nonoverlapping(start as *const u8, into.as_mut_ptr(), into.len()) }
        })
    }

    /// It is empty for the program.
    pub fn name(&self) -> &'static CStr {
        self.name
    }

    pub fn is_libc(&self) -> bool {
        names_libc(self.name)
    }

    fn segment_at(&self, address: u64) -> Option<&Elf64_Phdr> {
        let offset = address.wrapping_sub(self.base);
        self.segments.iter().find(|it| it.p_type == libc::PT_LOAD && offset.wrapping_sub(it.p_vaddr) < it.p_memsz)
    }

    /// An address in the dynamic section. The loader has added the base to it.
    fn table(&self, tag: u64) -> Option<u64> {
        let dynamic = self.segments.iter().find(|segment| segment.p_type == libc::PT_DYNAMIC)?;
        let start = (self.base + dynamic.p_vaddr) as *const [u64; 2];
        let len = dynamic.p_memsz as usize / 16;
        // SAFETY: the section is mapped, and is a list of tags and values.
        let entries = unsafe { std::slice::from_raw_parts(start, len) };
        entries.iter().find(|entry| entry[0] == tag).map(|entry| entry[1]).filter(|&at| self.segment_at(at).is_some())
    }

    /// Each function that it defines, with its name. In glibc the table of names follows that of the symbols.
    fn functions(&self) -> Option<impl Iterator<Item = (&'static CStr, *mut Elf64_Sym)>> {
        let symbols = self.table(DT_SYMTAB)?;
        let names = self.table(DT_STRTAB)?;
        let len = names.checked_sub(symbols).filter(|len| len % size_of::<Elf64_Sym>() as u64 == 0)?;
        Some((symbols..symbols + len).step_by(size_of::<Elf64_Sym>()).filter_map(move |address| {
            // SAFETY: the place is in the table, and a symbol's name ends in a NUL.
            unsafe {
                let Elf64_Sym { st_info, st_shndx, st_name, .. } = *(address as *const Elf64_Sym);
                let name = || CStr::from_ptr((names + u64::from(st_name)) as *const _);
                (st_info & 0xf == STT_FUNC && st_shndx != 0).then(|| (name(), address as *mut Elf64_Sym))
            }
        }))
    }

    /// Gives each symbol a new address. Gives `None` if the kernel refuses.
    fn patch(&self, changes: &[(&CStr, *mut Elf64_Sym, u64)]) -> Option<()> {
        let _section = Section::enter();
        let _patching = PATCHING.lock();
        let segment = self.segment_at(changes.first()?.1 as u64)?;
        let start = (self.base + segment.p_vaddr) as usize / page_size() * page_size();
        let len = (self.base + segment.p_vaddr + segment.p_memsz) as usize - start;
        let mut access = MprotectFlags::READ;
        access.set(MprotectFlags::WRITE, segment.p_flags & libc::PF_W != 0);
        access.set(MprotectFlags::EXEC, segment.p_flags & libc::PF_X != 0);
        // SAFETY: the segment keeps all the access that it had. A look-up meanwhile finds one function or the other.
        unsafe {
            mm::mprotect(start as _, len, access | MprotectFlags::WRITE).ok()?;
            for &(_, symbol, address) in changes {
                AtomicU64::from_ptr(&raw mut (*symbol).st_value).store(address.wrapping_sub(self.base), Relaxed);
            }
            let _ = mm::mprotect(start as _, len, access);
        }
        Some(())
    }
}

/// Makes glibc's tables name this library's definitions of these functions, and gives those for which they now do.
///
/// A function that a later library defines too is left alone. That library may ask for libc's, and the two hooks would
/// then call each other for ever.
pub fn redirect(names: &BTreeSet<&CStr>) -> Vec<&'static CStr> {
    let _section = Section::enter();
    let mut parts = Vec::new();
    each_since(0, |object| parts.extend(object.is_libc().then_some(object)));
    let Some((ours, library)) = Object::at(redirect as _).and_then(|it| Some((it, Library::if_loaded(it.name)?)))
    else {
        return Vec::new();
    };
    let hook_for = |name: &CStr| {
        // SAFETY: the name ends in a NUL.
        let [hook, next] = [library.0, libc::RTLD_NEXT].map(|from| unsafe { libc::dlsym(from, name.as_ptr()) } as u64);
        let is_glibcs = next == 0 || parts.iter().any(|part| part.segment_at(next).is_some());
        (ours.segment_at(hook).is_some() && is_glibcs).then_some(hook)
    };
    let changes_to = |part: &Object| {
        let named = part.functions().into_iter().flatten().filter(|(name, _)| names.contains(name));
        named.filter_map(|(name, symbol)| Some((name, symbol, hook_for(name)?))).collect::<Vec<_>>()
    };
    // After the first change, a look-up could find the hook itself.
    let changes: Vec<_> = parts.iter().map(changes_to).collect();
    // SAFETY: dlerror has no arguments. A failed look-up has left a message, which the program must not find.
    unsafe { libc::dlerror() };
    let is_done = parts.iter().zip(&changes).all(|(part, changes)| changes.is_empty() || part.patch(changes).is_some());
    changes.iter().flatten().filter(|_| is_done).map(|change| change.0).collect()
}
