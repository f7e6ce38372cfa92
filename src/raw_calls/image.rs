//! Reads a program or a library by the virtual addresses in its ELF headers.
//!
//! It reads the file where it can, since code that is read through its mapping stays resident.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::{Elf64_Phdr, PF_X, PT_LOAD};
use rustix::fs::OFlags;
use zerocopy::{FromBytes, IntoBytes};

use crate::sys::fd::{self, Fd};
use crate::sys::files;
use crate::sys::loader::Object;
use crate::sys::maps::Area;

/// The kernel maps this much around any page that is touched. So smaller code is read from memory, and its file is not
/// opened.
const FAULT_AROUND: u64 = 64 << 10;
const PROGRAM: &str = "/proc/self/exe";

#[derive(Clone, Copy)]
enum Source {
    File(Fd),
    Memory(Object),
}

pub struct Image<'a> {
    segments: &'a [Elf64_Phdr],
    source: Source,
}

impl Image<'_> {
    pub fn segment(&self, kind: u32) -> Option<&Elf64_Phdr> {
        self.segments.iter().find(|segment| segment.p_type == kind)
    }

    pub fn code(&self) -> impl Iterator<Item = &Elf64_Phdr> {
        self.segments.iter().filter(|segment| segment.p_type == PT_LOAD && segment.p_flags & PF_X != 0)
    }

    pub fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        let end = address.checked_add(into.len() as u64)?;
        let holds = |it: &&Elf64_Phdr| it.p_type == PT_LOAD && address >= it.p_vaddr && end - it.p_vaddr <= it.p_filesz;
        let segment = self.segments.iter().find(holds)?;
        match self.source {
            Source::File(file) => read_exactly(file, segment.p_offset.checked_add(address - segment.p_vaddr)?, into),
            Source::Memory(object) => object.read(address, into),
        }
    }

    pub fn value<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes()).map(|()| value)
    }
}

fn read_exactly(file: Fd, offset: u64, into: &mut [u8]) -> Option<()> {
    (rustix::io::pread(file, &mut *into, offset) == Ok(into.len())).then_some(())
}

/// `None` unless the loader could take the file.
fn segments_of(file: Fd) -> Option<Vec<Elf64_Phdr>> {
    const MACHINE: u16 = if cfg!(target_arch = "x86_64") { libc::EM_X86_64 } else { libc::EM_AARCH64 };
    const MOST_SEGMENTS: usize = 1024;
    let mut header = [0u64; 8];
    read_exactly(file, 0, header.as_mut_bytes())?;
    let machine = (header[2] >> 16) as u16;
    let table = header[4];
    let count = usize::from(header[7] as u16);
    (header.as_bytes().starts_with(b"\x7fELF\x02\x01") && machine == MACHINE && count <= MOST_SEGMENTS).then_some(())?;
    let mut entries = vec![[0u64; 7]; count];
    read_exactly(file, table, entries.as_mut_bytes())?;
    let segment = |[kind, p_offset, p_vaddr, p_paddr, p_filesz, p_memsz, p_align]: [u64; 7]| {
        let p_type = kind as u32;
        let p_flags = (kind >> 32) as u32;
        Elf64_Phdr { p_type, p_flags, p_offset, p_vaddr, p_paddr, p_filesz, p_memsz, p_align }
    };
    Some(entries.into_iter().map(segment).collect())
}

/// `None` if it is no program or library.
pub fn of_file<T>(path: &Path, work: impl FnOnce(&Image) -> Option<T>) -> Option<T> {
    let with_image = |file| work(&Image { segments: &segments_of(file)?, source: Source::File(file) });
    files::with_file(path, OFlags::NONBLOCK | OFlags::NOCTTY, |file| Ok(with_image(file))).ok()?
}

fn path_of(object: Object) -> &'static Path {
    if object.name().is_empty() { Path::new(PROGRAM) } else { Path::new(OsStr::from_bytes(object.name().to_bytes())) }
}

/// Memory serves for an object whose file has been deleted or replaced, or is out of reach.
pub fn of_object<'a, T>(object: Object, areas: impl FnOnce() -> &'a Vec<Area>, mut work: impl FnMut(&Image) -> T) -> T {
    let mapped = Image { segments: object.segments(), source: Source::Memory(object) };
    let is_same = |image: &Image| {
        let Source::File(file) = image.source else { return None };
        let start = object.address_of(mapped.code().next()?.p_vaddr);
        let inode = areas().iter().find(|area| area.range.contains(&start))?.inode;
        let extent = |segment: &Elf64_Phdr| (segment.p_offset, segment.p_vaddr, segment.p_filesz);
        Some(fd::inode(file)? == inode && image.segments.iter().map(extent).eq(mapped.segments.iter().map(extent)))
    };
    let is_large = mapped.code().any(|segment| segment.p_filesz > FAULT_AROUND || segment.p_flags & libc::PF_R == 0);
    let from_file = || of_file(path_of(object), |image| is_same(image)?.then(|| work(image)));
    is_large.then(from_file).flatten().unwrap_or_else(|| work(&mapped))
}

/// The name by which a person knows it.
pub fn shown_path(object: Object) -> PathBuf {
    if object.name().is_empty() {
        return std::fs::read_link(PROGRAM).unwrap_or_else(|_| "the program itself".into());
    }
    path_of(object).into()
}
