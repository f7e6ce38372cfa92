//! Tests the program's memory before the library uses it in place: lists of buffers, headers, addresses and values.
//!
//! Once the handler is armed, a test touches one byte in each page. Until then it asks the kernel, once for each page.

#![allow(unsafe_code, reason = "touches the program's memory")]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::catcher::{self, ARMED, RETIRED};
use super::routine::copy;
use crate::sys::memory::page_size;
use crate::sys::{Errno, Result, syscall};

/// No page is smaller.
const PAGE: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Read,
    Write,
}

/// Whether the kernel can reach the byte. The latest good pages are remembered, so that a busy caller makes no call.
#[inline(never)]
fn is_reachable_for_kernel(byte: usize, access: Access) -> bool {
    /// Each holds a page's last address, less one if it is not known to be writable. They guard no other memory.
    /// Their number is prime, since the stacks of threads lie at even distances.
    static GOOD: [AtomicUsize; 251] = [const { AtomicUsize::new(0) }; 251];
    let cell = &GOOD[byte / PAGE % GOOD.len()];
    let writable = byte | (PAGE - 1);
    let wanted = writable - usize::from(access == Access::Read);
    if [writable, wanted].contains(&cell.load(Relaxed)) || catcher::state() == RETIRED {
        return true;
    }
    let (advice, operation) = match access {
        Access::Read => (libc::MADV_POPULATE_READ, libc::FUTEX_CMP_REQUEUE),
        Access::Write => (libc::MADV_POPULATE_WRITE, libc::FUTEX_WAKE_OP),
    };
    let word = byte & !3;
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
    // The first call fails before Linux 5.14. The second reads the word or adds zero to it, which memcheck may mind.
    // SAFETY: the memory keeps its contents, and a futex's waiters must tolerate spurious wake-ups.
    let is_good = unsafe {
        syscall!(SYS_madvise, byte - byte % page_size(), 1, advice).is_ok()
            || !matches!(
                syscall!(SYS_futex, word, operation | libc::FUTEX_PRIVATE_FLAG, 0, 0, word, add_zero),
                Err(Errno::FAULT)
            )
    };
    if is_good {
        cell.store(wanted, Relaxed);
    }
    is_good
}

/// It touches the range's last byte in each page, which in a structure is seldom one that another thread changes.
///
/// # Safety
/// For [`Access::Write`], nothing else writes to the range meanwhile.
#[inline]
unsafe fn check(start: *const u8, len: usize, access: Access) -> Result<()> {
    let Some(last) = len.checked_sub(1) else { return Ok(()) };
    let last = start.addr().checked_add(last).filter(|_| !start.is_null()).ok_or(Errno::FAULT)?;
    let mut next = start.addr();
    let mut scratch = 0;
    loop {
        let byte = start.with_addr(last.min(next | (PAGE - 1))).cast_mut();
        let is_good = match catcher::state() {
            // SAFETY: a byte that is written gets its own value.
            ARMED => unsafe { copy(byte, if access == Access::Write { byte } else { &raw mut scratch }, 1) },
            _ => is_reachable_for_kernel(byte.addr(), access),
        };
        if !is_good || byte.addr() == last {
            return is_good.then_some(()).ok_or(Errno::FAULT);
        }
        next = byte.addr() + 1;
    }
}

/// Gives EFAULT unless `count` values can be read from `start` on.
#[inline]
pub fn check_readable<T>(start: *const T, count: usize) -> Result<()> {
    // SAFETY: nothing is written, and what is read is thrown away.
    unsafe { check(start.cast(), count.saturating_mul(size_of::<T>()), Access::Read) }
}

/// Gives EFAULT unless `count` values can be read and written from `start` on.
///
/// # Safety
/// The program has given that memory for a call to write to.
#[inline]
pub unsafe fn check_writable<T>(start: *mut T, count: usize) -> Result<()> {
    // SAFETY: nobody else writes to what the program has given.
    unsafe { check(start.cast_const().cast(), count.saturating_mul(size_of::<T>()), Access::Write) }
}

/// # Safety
/// Any bytes make a `T`.
#[inline]
pub unsafe fn read<T>(from: *const T) -> Result<T> {
    // SAFETY: the memory has just been found readable.
    check_readable(from, 1).map(|()| unsafe { from.read_unaligned() })
}

/// # Safety
/// As for [`check_writable`].
#[inline]
pub unsafe fn write<T>(to: *mut T, value: T) -> Result<()> {
    // SAFETY: the program has given the memory, and it is written only once it has been found writable.
    unsafe { check_writable(to, 1).map(|()| to.write_unaligned(value)) }
}
