//! The moments in which the library holds numbers from the program's own range.
//!
//! The kernel gives each new descriptor the lowest free number, and only then can the library move it away. If that was
//! the last free number, a call of the program's fails with EMFILE meanwhile, and must be made again.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::clock::Instant;
use crate::sys::clock;

static BEGUN: AtomicU32 = AtomicU32::new(0);
static ENDED: AtomicU32 = AtomicU32::new(0);

/// While one exists, its thread may hold numbers that the program could have had.
pub struct TransientNumbers(());

impl TransientNumbers {
    pub fn begin() -> Self {
        BEGUN.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for TransientNumbers {
    fn drop(&mut self) {
        ENDED.fetch_add(1, SeqCst);
    }
}

/// A moment at which the library held no such number.
pub struct Lull(u32);

impl Lull {
    pub fn wait(until: Instant) -> Option<Self> {
        while Instant::now() < until {
            let ended = ENDED.load(SeqCst);
            if BEGUN.load(SeqCst) == ended {
                return Some(Self(ended));
            }
            clock::sleep(Duration::from_micros(20));
        }
        None
    }

    pub fn has_lasted(&self) -> bool {
        BEGUN.load(SeqCst) == self.0
    }
}

/// A forked child has none of the threads that held numbers.
pub fn forget_all() {
    ENDED.store(BEGUN.load(SeqCst), SeqCst);
}
