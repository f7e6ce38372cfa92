//! Keeps an answer that is too expensive to find at each call, for up to a second. It takes no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::clock::Instant;
use super::shortage::Shortage;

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
        let shortages = Shortage::count();
        let answer = find();
        // A file that could not be opened looks like one that is not there.
        if Shortage::count() == shortages {
            self.0.store(question << 1 | u64::from(answer), Relaxed);
        }
        answer
    }
}

impl Default for Memo {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_that_was_found_during_a_shortage_is_not_kept() {
        let memo = Memo::new();
        assert!(!memo.get(0, || !Shortage::Descriptors.note_if(true)));
        assert!(memo.get(0, || true));
    }
}
