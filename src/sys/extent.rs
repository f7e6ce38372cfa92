//! How far the kernel's table of descriptors would reach if the library had none in it.
//!
//! select looks no further than that table, and programs lean on this: they pass a count beyond the end of their sets,
//! or leave bits set for numbers that they have never had. The library's own descriptors make the table far longer.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};

use super::thread;
use super::transient::TransientNumbers;

/// Descriptors from this number up are left to the kernel.
pub const FD_LIMIT: usize = 1 << 20;

const SMALLEST_TABLE: RawFd = 64;

// Neither guards other memory.
static EXTENT: AtomicI32 = AtomicI32::new(SMALLEST_TABLE);
static IS_STRETCHED: AtomicBool = AtomicBool::new(false);

/// A lower bound for the table's size, from the descriptors that have been seen so far. It never shrinks.
#[inline]
pub fn known() -> RawFd {
    EXTENT.load(Relaxed)
}

/// The program has, or has had, this descriptor.
#[inline]
pub fn note(fd: usize) {
    if fd >= known() as usize && fd < FD_LIMIT {
        EXTENT.fetch_max((fd + 1).next_power_of_two() as RawFd, Relaxed);
    }
}

/// Notes the table's real size, unless the library's descriptors have enlarged it. A very long one may be that of a
/// parent which had the library.
pub fn note_real_size() {
    if IS_STRETCHED.load(Relaxed) {
        return;
    }
    let _numbers = TransientNumbers::begin();
    let status = thread::without_cancellation(|| std::fs::read("/proc/self/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let size = status.lines().find_map(|line| line.strip_prefix("FDSize:")?.trim().parse::<usize>().ok());
    if let Some(size @ 1..=libc::FD_SETSIZE) = size {
        note(size - 1);
    }
}

/// The library is about to put a descriptor of its own in the table.
pub(super) fn prepare_stretch() {
    note_real_size();
    IS_STRETCHED.store(true, Relaxed);
}
