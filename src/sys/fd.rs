//! Calls on descriptors of any kind.

use std::os::fd::RawFd;

use super::loan::Loan;
use super::{Result, syscall};

pub fn close(fd: RawFd) {
    // SAFETY: no pointers.
    let _ = unsafe { syscall!(SYS_close, fd) };
}

/// `fcntl` with an integer argument.
pub fn control(fd: RawFd, command: i32, argument: i32) -> Result<i32> {
    // SAFETY: the library passes only commands that take an integer.
    unsafe { syscall!(SYS_fcntl, fd, command, argument) }.map(|value| value as i32)
}

/// `ioctl` with a request that stores an integer.
pub fn query(fd: RawFd, request: libc::c_ulong) -> Result<i32> {
    let mut value = 0i32;
    // SAFETY: the library passes only requests that store an int.
    unsafe { syscall!(SYS_ioctl, fd, request, &raw mut value) }.map(|_| value)
}

pub fn is_nonblocking(fd: RawFd) -> bool {
    control(fd, libc::F_GETFL, 0).is_ok_and(|flags| flags & libc::O_NONBLOCK != 0)
}

pub fn survives_exec(fd: RawFd) -> bool {
    control(fd, libc::F_GETFD, 0).is_ok_and(|flags| flags & libc::FD_CLOEXEC == 0)
}

/// Makes `target` refer to what `source` does, and keeps its close-on-exec flag.
pub fn replace(source: RawFd, target: RawFd) -> Result<()> {
    let flags = if survives_exec(target) { 0 } else { libc::O_CLOEXEC };
    // SAFETY: no pointers.
    unsafe { syscall!(SYS_dup3, source, target, flags) }.map(drop)
}

pub fn read(fd: RawFd, into: &mut [u8]) -> Result<usize> {
    // SAFETY: the slice is writable.
    unsafe { syscall!(SYS_read, fd, into.as_mut_ptr(), into.len()) }
}

pub fn write(fd: RawFd, from: &[u8]) -> Result<usize> {
    // SAFETY: the slice is readable.
    unsafe { syscall!(SYS_write, fd, from.as_ptr(), from.len()) }
}

pub fn read_at(fd: RawFd, into: &mut [u8], offset: u64) -> Result<usize> {
    // SAFETY: the slice is writable.
    unsafe { syscall!(SYS_pread64, fd, into.as_mut_ptr(), into.len(), offset) }
}

/// As [`read_at`], into memory that need not be initialised. Gives the part that is.
pub fn read_fresh_at(fd: RawFd, into: &mut [std::mem::MaybeUninit<u8>], offset: u64) -> Result<&[u8]> {
    // SAFETY: the slice is writable, and the kernel has written `count` bytes of it.
    unsafe {
        let count = syscall!(SYS_pread64, fd, into.as_mut_ptr(), into.len(), offset)?;
        Ok(std::slice::from_raw_parts(into.as_ptr().cast(), count))
    }
}

pub fn write_at(fd: RawFd, from: &[u8], offset: u64) -> Result<usize> {
    // SAFETY: the slice is readable.
    unsafe { syscall!(SYS_pwrite64, fd, from.as_ptr(), from.len(), offset) }
}

pub fn seek(fd: RawFd, offset: i64, whence: i32) -> Result<u64> {
    // SAFETY: no pointers.
    unsafe { syscall!(SYS_lseek, fd, offset, whence) }.map(|position| position as u64)
}

pub fn status(fd: RawFd) -> Result<libc::stat> {
    // SAFETY: all zeroes is a valid `stat`.
    let mut status: libc::stat = unsafe { std::mem::zeroed() };
    // SAFETY: `status` is writable.
    unsafe { syscall!(SYS_fstat, fd, &raw mut status) }.map(|_| status)
}

/// Appends `text` to a file in one write, so that lines from several processes do not mix.
pub fn append(path: &std::ffi::CStr, text: &[u8]) -> Result<()> {
    let flags = libc::O_WRONLY | libc::O_APPEND | libc::O_CREAT | libc::O_CLOEXEC | libc::O_NOCTTY | libc::O_NONBLOCK;
    let _loan = Loan::begin();
    // SAFETY: the path ends in a NUL.
    let file = unsafe { syscall!(SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags, 0o666) }? as RawFd;
    let written = write(file, text);
    close(file);
    written.map(drop)
}
