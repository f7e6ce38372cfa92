//! Mappings and memory files.

use std::os::fd::RawFd;
use std::ptr::NonNull;

use super::private::PrivateFd;
use super::{Errno, Result, fd, process, syscall};

/// An owned, readable and writable mapping, zeroed at first.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(len: usize, flags: i32, file: RawFd) -> Result<Self> {
        // SAFETY: the kernel picks a free address.
        let start = unsafe { syscall!(SYS_mmap, 0, len, libc::PROT_READ | libc::PROT_WRITE, flags, file, 0) }?;
        Ok(Self { start: NonNull::new(start as *mut u8).ok_or(Errno::NOMEM)?, len })
    }

    /// Memory that forked children share.
    pub fn inherited(len: usize) -> Result<Self> {
        Self::new(len, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1)
    }

    /// Memory that forked children do not get.
    pub fn anonymous(len: usize) -> Result<Self> {
        Self::new(len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)?.withheld_from_children()
    }

    /// A view of a file that forked children do not get.
    pub fn of_file(file: RawFd, len: usize) -> Result<Self> {
        Self::new(len, libc::MAP_SHARED, file)?.withheld_from_children()
    }

    fn withheld_from_children(self) -> Result<Self> {
        // SAFETY: the range is this mapping.
        unsafe { syscall!(SYS_madvise, self.start.as_ptr(), self.len, libc::MADV_DONTFORK) }.map(|_| self)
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
        let _ = unsafe { syscall!(SYS_munmap, self.start.as_ptr(), self.len) };
    }
}

/// An empty file in memory, with no name in any folder.
pub fn file() -> Result<PrivateFd> {
    // SAFETY: the name ends in a NUL.
    let file =
        unsafe { syscall!(SYS_memfd_create, c"sidelane".as_ptr(), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING) }?;
    PrivateFd::adopt(file as RawFd)
}

/// A memory file whose size can never change, so that no holder can make another's access fault.
pub fn sealed_file(len: usize) -> Result<PrivateFd> {
    // Growing a file past the limit would raise SIGXFSZ.
    if process::limit(rustix::process::Resource::Fsize) < len as u64 {
        return Err(Errno(libc::EFBIG));
    }
    let file = file()?;
    // SAFETY: no pointers.
    unsafe { syscall!(SYS_ftruncate, file.get(), len) }?;
    fd::control(file.get(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL)?;
    Ok(file)
}

/// The size of a file of ordinary memory that cannot shrink, or `None` for any other descriptor.
pub fn sealed_size(file: RawFd) -> Option<usize> {
    let sealed = fd::control(file, libc::F_GET_SEALS, 0).ok()? & libc::F_SEAL_SHRINK != 0;
    // SAFETY: all zeroes is a valid `statfs`.
    let mut system: libc::statfs = unsafe { std::mem::zeroed() };
    // SAFETY: `system` is writable.
    unsafe { syscall!(SYS_fstatfs, file, &raw mut system) }.ok()?;
    // A hole punched in a file of huge pages can fault on the next access.
    (sealed && system.f_type == libc::TMPFS_MAGIC).then_some(fd::status(file).ok()?.st_size as usize)
}

/// Frees the memory behind part of a memory file.
pub fn punch_hole(file: RawFd, offset: u64, len: usize) {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: no pointers.
    let _ = unsafe { syscall!(SYS_fallocate, file, mode, offset, len) };
}

pub fn page_size() -> usize {
    // SAFETY: getauxval only reads.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// Whether all of the range is mapped.
pub fn is_mapped(range: std::ops::Range<usize>) -> bool {
    let start = range.start - range.start % page_size();
    // SAFETY: MS_ASYNC does nothing but look the range up.
    let synced = unsafe { rustix::mm::msync(start as _, range.end - start, rustix::mm::MsyncFlags::ASYNC) };
    synced != Err(rustix::io::Errno::NOMEM)
}

/// Whether the word that holds `address` can be written. The kernel tries, by adding zero to it atomically.
pub fn is_writable(address: *mut u8) -> bool {
    let word = address as usize & !3;
    let operation = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
    // SAFETY: the word keeps its value, and a futex's waiters must bear with needless wake-ups.
    (unsafe { syscall!(SYS_futex, word, operation, 0, 0, word, add_zero) }) != Err(Errno::FAULT)
}

/// Whether [`stream`] differs from an ordinary copy on this processor.
pub const CAN_STREAM: bool = cfg!(target_arch = "x86_64");

/// Copies by stores that pass the caches by. Any later store is ordered after them.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    const LINE: usize = 64;
    let head = to.align_offset(LINE).min(len);
    let tail = if CAN_STREAM { len - (len - head) % LINE } else { head };
    // SAFETY: the caller's promise. The streaming stores are aligned, and fenced before anything else touches them.
    unsafe {
        std::ptr::copy_nonoverlapping(from, to, head);
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
            for line in (head..tail).step_by(LINE) {
                for at in [line, line + 16, line + 32, line + 48] {
                    _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
                }
            }
            _mm_sfence();
        }
        std::ptr::copy_nonoverlapping(from.add(tail), to.add(tail), len - tail);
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
