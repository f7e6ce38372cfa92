//! A memory file for unread bytes on their way between processes. All descendants inherit it.

#![allow(unsafe_code, reason = "the counter lies in shared memory")]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;

use crate::observe::report_file;
use crate::sys::fd::Fd;
use crate::sys::memory::Mapping;
use crate::sys::private::PrivateFd;
use crate::sys::thread::Section;
use crate::sys::{Result, allocator, memory_file, private};

struct SpillFile {
    file: PrivateFd,
    /// Holds the next free offset.
    counter: Mapping,
}

static SPILL_FILE: OnceBox<SpillFile> = OnceBox::new();

impl SpillFile {
    fn make() -> Result<Box<Self>> {
        Ok(Box::new(Self { file: memory_file::empty()?, counter: Mapping::inherited(size_of::<u64>())? }))
    }

    fn store(&self, bytes: &[u8]) -> Option<u64> {
        // SAFETY: the mapping is aligned, and is used for nothing else.
        let counter = unsafe { AtomicU64::from_ptr(self.counter.at(0).cast()) };
        let offset = counter.fetch_add(bytes.len().next_multiple_of(4096) as u64, Relaxed);
        let allowed = memory_file::may_grow_to(offset + bytes.len() as u64);
        (allowed && rustix::io::pwrite(self.file.get(), bytes, offset) == Ok(bytes.len())).then_some(offset)
    }

    fn fetch(&self, offset: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        allocator::make_room(&mut bytes, len).then(|| bytes.resize(len, 0))?;
        let read = rustix::io::pread(self.file.get(), &mut bytes[..], offset);
        memory_file::punch_hole(self.file.get(), offset, len.next_multiple_of(4096));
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

/// The descriptors that the process has in common with its relatives, and could not open again.
fn common_descriptors() -> [Fd; 2] {
    [SPILL_FILE.get().map(|spill| spill.file.get()), report_file::kept()].map(|fd| fd.unwrap_or(Fd::NONE))
}

/// Closes the private descriptors, but for the common ones.
pub fn close_private_descriptors() {
    let _section = Section::enter();
    private::OPEN.lock().close_all_but(&common_descriptors());
}

/// Whether [`close_private_descriptors`] would free a number that the program can use.
pub fn crowds_program() -> bool {
    private::count_below_limit() > common_descriptors().into_iter().filter(|&fd| private::is_below_limit(fd)).count()
}
