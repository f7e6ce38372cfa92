//! Keeps an answer that is too expensive to find at each call, for up to a second. It takes no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::clock::Instant;

/// The question's key, then the second in which it was asked, then the answer. It guards no other memory.
pub struct Memo(AtomicU64);

impl Memo {
    pub const fn new() -> Self {
        Self(AtomicU64::new(u64::MAX))
    }

    pub fn get(&self, key: u32, find: impl FnOnce() -> bool) -> bool {
        let question = u64::from(key) << 31 | (Instant::now().0 / 1_000_000_000) & 0x7fff_ffff;
        let known = self.0.load(Relaxed);
        if known >> 1 == question {
            return known & 1 != 0;
        }
        let answer = find();
        self.0.store(question << 1 | u64::from(answer), Relaxed);
        answer
    }
}

impl Default for Memo {
    fn default() -> Self {
        Self::new()
    }
}
