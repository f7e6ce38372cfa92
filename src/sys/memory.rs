//! Mappings, and hints about memory.

#![allow(unsafe_code, reason = "maps memory")]

use std::ptr::{NonNull, null_mut};

use rustix::mm::{self, MapFlags, ProtFlags};

pub use super::allocator::page_size;
use super::shortage::Shortage;
use super::{Errno, Result, allocator};
use crate::sys::fd::Fd;

/// An owned, readable and writable mapping, zeroed at first.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference gives only raw pointers, and the fields never change.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Without a file the memory is anonymous.
    fn new(len: usize, flags: MapFlags, file: Option<Fd>) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free address.
        let start = unsafe {
            match file {
                Some(file) => mm::mmap(null_mut(), len, access, flags, file, 0),
                None => mm::mmap_anonymous(null_mut(), len, access, flags),
            }
        }
        .inspect_err(|_| Shortage::Memory.note())?;
        allocator::note_mapping(len);
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len })
    }

    /// Memory that forked children share.
    pub fn inherited(len: usize) -> Result<Self> {
        Self::new(len, MapFlags::SHARED, None)
    }

    /// Memory that forked children do not get.
    pub fn anonymous(len: usize) -> Result<Self> {
        Self::new(len, MapFlags::PRIVATE, None)?.withheld_from_children()
    }

    /// A view of a file that forked children do not get.
    pub fn of_file(file: Fd, len: usize) -> Result<Self> {
        Self::new(len, MapFlags::SHARED, Some(file))?.withheld_from_children()
    }

    /// A view of an empty file, which must never be touched.
    pub fn inaccessible(file: Fd) -> Result<Self> {
        let mapping = Self::new(1, MapFlags::PRIVATE, Some(file))?;
        // SAFETY: the range is this mapping.
        unsafe { mm::mprotect(mapping.start.as_ptr().cast(), 1, mm::MprotectFlags::empty()) }?;
        Ok(mapping)
    }

    fn withheld_from_children(self) -> Result<Self> {
        // SAFETY: the range is this mapping.
        unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, mm::Advice::LinuxDontFork) }?;
        Ok(self)
    }

    /// The address `offset` bytes in.
    #[inline]
    pub fn at(&self, offset: usize) -> *mut u8 {
        assert!(offset <= self.len);
        self.start.as_ptr().wrapping_add(offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and nothing borrows it any more.
        unsafe { allocator::unmap(self.start.as_ptr(), self.len) };
    }
}

/// The bytes in the pages that `range` touches.
pub fn whole_pages(range: &std::ops::Range<usize>) -> usize {
    (range.start % page_size() + range.len()).next_multiple_of(page_size())
}

/// For memory that is mostly untouched. With transparent huge pages, one touched byte could otherwise cost 2 MiB.
pub fn keep_pages_small(range: std::ops::Range<usize>) {
    let start = range.start - range.start % page_size();
    // SAFETY: the advice changes no contents. A kernel without huge pages refuses it.
    let _ = unsafe { mm::madvise(start as _, range.end - start, mm::Advice::LinuxNoHugepage) };
}

/// Hints that this core is about to read the cache line at `address`.
#[inline]
pub fn prepare_read(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes no memory.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Hints that this core is about to write to the cache line at `address`.
#[inline]
pub fn prepare_write(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes no memory.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
