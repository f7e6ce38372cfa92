//! A page-aligned buffer whose pages can be replaced with new ones.

use std::io;

use anyhow::{Context, Result};

use super::pattern::Pattern;

pub struct Buffer {
    start: *mut u8,
    length: usize,
    is_fresh: bool,
}

/// Maps real pages, at `address` unless that is null.
fn map(address: *mut u8, length: usize) -> Result<*mut u8> {
    let place = if address.is_null() { 0 } else { libc::MAP_FIXED };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE | place;
    // SAFETY: `address` is null, or the start of a `Buffer` of this length whose bytes are not borrowed.
    match unsafe { libc::mmap(address.cast(), length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()).context("cannot allocate a buffer"),
        start => Ok(start.cast()),
    }
}

impl Buffer {
    /// A fresh buffer gets new pages for each use, so that no registration of it can be kept.
    pub fn new(length: usize, is_fresh: bool) -> Result<Self> {
        let mut buffer = Self { start: map(std::ptr::null_mut(), length)?, length, is_fresh };
        Pattern::new().fill(buffer.bytes(), false);
        Ok(buffer)
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: `self` owns `length` mapped bytes at `start`, and the slice borrows `self`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }

    /// Call this between two uses.
    pub fn renew(&mut self) -> Result<()> {
        if self.is_fresh {
            map(self.start, self.length)?;
        }
        Ok(())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping, and no borrow of it is left.
        unsafe { libc::munmap(self.start.cast(), self.length) };
    }
}
