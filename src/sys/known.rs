//! Which numbers are known to be the program's open descriptors.
//!
//! A call on any other could hit a descriptor that the library has just made, and so must
//! [take its turn](super::transient). Nothing is noted until turns are taken.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::extent::{self, FD_LIMIT};
use super::thread::Thread;
use super::transient::are_turns_taken;

/// One bit for each number. A bit guards no other memory.
static BITS: [AtomicU64; FD_LIMIT / 64] = [const { AtomicU64::new(0) }; FD_LIMIT / 64];

#[inline(always)]
fn word_and_bit(number: usize) -> Option<(&'static AtomicU64, u64)> {
    let word = BITS.get(number / 64)?;
    are_turns_taken().then_some((word, 1 << (number % 64)))
}

#[inline(always)]
pub fn is_doubtful(number: usize) -> bool {
    word_and_bit(number).is_some_and(|(word, bit)| word.load(Relaxed) & bit == 0)
}

/// The program has this descriptor. A child of vfork shares the bits and not the descriptors, so its calls are not
/// noted.
pub fn note(number: usize) {
    if let Some((word, bit)) = word_and_bit(number)
        && let thread = Thread::current()
        && !thread.is_inside()
        && thread.vfork_line.get().is_none()
    {
        extent::note(number);
        word.fetch_or(bit, Relaxed);
    }
}

/// This descriptor may be closed.
#[inline]
pub fn forget(number: usize) {
    if let Some((word, bit)) = word_and_bit(number).filter(|(word, bit)| word.load(Relaxed) & bit != 0) {
        word.fetch_and(!bit, Relaxed);
    }
}

pub fn forget_range(first: usize, last: usize) {
    (first..=last.min(extent::known() as usize)).for_each(forget);
}
