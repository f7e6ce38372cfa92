//! Calls on descriptors of any kind.

#![allow(unsafe_code, reason = "closes raw descriptors")]

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{IntoRawFd, OwnedFd};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::{self, FdFlags};

pub use super::number::Fd;
use super::shortage::Shortage;
use super::transient::TransientNumbers;
use super::{Result, known, syscall};

/// A descriptor that the library owns for a moment, under a number from the program's range. The program's calls that
/// could meet it wait meanwhile.
///
/// `OwnedFd` would close it through libc, and so through the hooks and a cancellation point.
pub struct TransientFd {
    fd: Fd,
    _numbers: TransientNumbers,
}

impl TransientFd {
    pub fn open(open: impl FnOnce() -> io::Result<OwnedFd>) -> Result<Self> {
        let numbers = TransientNumbers::begin();
        let fd = open().inspect_err(|&error| _ = Shortage::Descriptors.note_if(error == io::Errno::MFILE))?;
        Ok(Self::new(fd, numbers))
    }

    /// `numbers` began before `fd` was opened.
    pub fn new(fd: OwnedFd, numbers: TransientNumbers) -> Self {
        let fd = Fd(fd.into_raw_fd());
        // The program may have closed this number past the hooks.
        known::forget(fd.index());
        Self { fd, _numbers: numbers }
    }

    pub fn get(&self) -> Fd {
        self.fd
    }
}

impl Drop for TransientFd {
    fn drop(&mut self) {
        let _ = close(self.fd);
    }
}

// rustix's close and dup3 need an owner, and hide close's error. These act on the program's behalf.

pub fn close(fd: Fd) -> Result<usize> {
    known::forget(fd.index());
    // SAFETY: close takes no pointer, and an `Fd` does not assume that its number stays open.
    unsafe { syscall!(SYS_close, fd.0) }
}

pub fn close_range(first: u32, last: u32, flags: u32) -> Result<usize> {
    // SAFETY: close_range takes no pointer, and an `Fd` does not assume that its number stays open.
    unsafe { syscall!(SYS_close_range, first, last, flags) }
}

pub fn dup3(source: Fd, target: Fd, flags: i32) -> Result<usize> {
    // SAFETY: dup3 takes no pointer, and an `Fd` does not assume that its number keeps its file.
    unsafe { syscall!(SYS_dup3, source.0, target.0, flags) }
}

/// Makes `target` refer to what `source` does, and keeps its close-on-exec flag.
pub fn replace(source: Fd, target: Fd) -> Result<()> {
    dup3(source, target, if survives_exec(target) { 0 } else { libc::O_CLOEXEC }).map(drop)
}

pub fn is_open(fd: Fd) -> bool {
    io::fcntl_getfd(fd).is_ok()
}

pub fn inode(fd: Fd) -> Option<u64> {
    Some(fs::fstat(fd).ok()?.st_ino)
}

pub fn survives_exec(fd: Fd) -> bool {
    io::fcntl_getfd(fd).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
}

pub fn is_nonblocking(fd: Fd) -> bool {
    fs::fcntl_getfl(fd).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK))
}

/// Whether it has O_ASYNC.
pub fn is_signalling(fd: Fd) -> bool {
    fs::fcntl_getfl(fd).is_ok_and(|flags| flags.contains(OFlags::ASYNC))
}

/// Sets this flag as given, and clears the other status flags.
pub fn set_nonblocking(fd: Fd, is_nonblocking: bool) -> Result<()> {
    Ok(fs::fcntl_setfl(fd, if is_nonblocking { OFlags::NONBLOCK } else { OFlags::empty() })?)
}

pub fn read(fd: Fd, into: &mut [u8]) -> Result<usize> {
    Ok(io::read(fd, into)?)
}

pub fn write(fd: Fd, from: &[u8]) -> Result<usize> {
    Ok(io::write(fd, from)?)
}

/// Writes memory that others may change meanwhile.
///
/// # Safety
/// `from` is readable for `len` bytes.
pub unsafe fn write_raw(fd: Fd, from: *const u8, len: usize) -> Result<usize> {
    // SAFETY: the kernel only reads those bytes.
    unsafe { super::syscall!(SYS_write, fd.0, from, len) }
}

/// Fills such memory from a pipe that holds enough. A read ends with each packet.
///
/// # Safety
/// `into` is writable for `len` bytes.
pub unsafe fn read_raw(pipe: Fd, into: *mut u8, len: usize) -> Result<usize> {
    let mut filled = 0;
    while filled < len
        // SAFETY: the kernel writes only to the rest of those bytes.
        && let count @ 1.. = unsafe { super::syscall!(SYS_read, pipe.0, into.add(filled), len - filled) }?
    {
        filled += count;
    }
    Ok(filled)
}

/// As [`read_raw`], for memory that need not be initialised.
pub fn fill_fresh(pipe: Fd, into: &mut [MaybeUninit<u8>]) -> Result<&[u8]> {
    let start = into.as_mut_ptr().cast();
    // SAFETY: the slice is writable, and the reads have written as much as they count.
    unsafe { Ok(std::slice::from_raw_parts(start, read_raw(pipe, start, into.len())?)) }
}

/// Reads into memory that need not be initialised, and gives the part that is.
pub fn read_fresh_at(fd: Fd, into: &mut [MaybeUninit<u8>], offset: u64) -> Result<&[u8]> {
    Ok(io::pread(fd, into, offset)?.0)
}

/// Opens or makes a file. Each write goes to its end whole, so lines from several processes do not mix.
pub fn open_to_append(path: &CStr) -> Result<TransientFd> {
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK;
    TransientFd::open(|| fs::openat(fs::CWD, path, flags, Mode::from_raw_mode(0o666)))
}
