//! A memory file for unread bytes on their way between processes. All descendants inherit it.

#![allow(unsafe_code, reason = "the counter lies in shared memory")]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;

use crate::sys::memory::Mapping;
use crate::sys::private::LooseFd;
use crate::sys::{Result, allocator, memory_file};

struct SpillFile {
    file: LooseFd,
    /// Holds the next free offset.
    counter: Mapping,
}

static SPILL_FILE: OnceBox<SpillFile> = OnceBox::new();

impl SpillFile {
    fn make() -> Result<Box<Self>> {
        let file = LooseFd::heirloom(memory_file::empty()?.get())?;
        Ok(Box::new(Self { file, counter: Mapping::inherited(size_of::<u64>())? }))
    }

    fn store(&self, bytes: &[u8]) -> Option<u64> {
        // SAFETY: the mapping is aligned, and is used for nothing else.
        let counter = unsafe { AtomicU64::from_ptr(self.counter.at(0).cast()) };
        let offset = counter.fetch_add(bytes.len().next_multiple_of(4096) as u64, Relaxed);
        let allowed = memory_file::may_grow_to(offset + bytes.len() as u64);
        (allowed && self.file.with(|file| rustix::io::pwrite(file, bytes, offset)) == Ok(bytes.len())).then_some(offset)
    }

    fn fetch(&self, offset: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        allocator::make_room(&mut bytes, len).then(|| bytes.resize(len, 0))?;
        let read = self.file.with(|file| rustix::io::pread(file, &mut bytes[..], offset));
        self.file.with(|file| memory_file::punch_hole(file, offset, len.next_multiple_of(4096)));
        (read == Ok(len)).then_some(bytes)
    }
}

pub(super) fn prepare() {
    let _ = SPILL_FILE.get_or_try_init(SpillFile::make);
}

/// Gives the offset at which the bytes are kept.
pub(super) fn store(bytes: &[u8]) -> Option<u64> {
    SPILL_FILE.get()?.store(bytes)
}

/// Takes the bytes out of the file.
pub(super) fn fetch(offset: u64, len: usize) -> Option<Vec<u8>> {
    SPILL_FILE.get()?.fetch(offset, len)
}
