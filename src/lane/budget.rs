//! Accounts for the pinned and the shared memory that this process's lanes hold.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;

use crate::sys::memory_limit::usable_memory;
use crate::sys::shortage::Shortage;

/// The bytes in use, and the shortage to report at the limit. The count guards no other memory.
pub struct Budget(AtomicUsize, Shortage);

/// Registered with RDMA devices.
pub static PINNED: Budget = Budget(AtomicUsize::new(0), Shortage::LockedMemory);
/// Touched in the files of shm lanes.
pub static SHARED: Budget = Budget(AtomicUsize::new(0), Shortage::SharedMemory);

/// How much of [`SHARED`] the process may hold, with this setting.
pub fn shared_limit(setting: Option<usize>) -> usize {
    /// By default it is this part of the memory that the process may use, or of 1 GiB if that is unknown.
    const PART: u64 = 16;
    static DEFAULT: OnceBox<usize> = OnceBox::new();
    setting.unwrap_or_else(|| *DEFAULT.get_or_init(|| Box::new((usable_memory().unwrap_or(1 << 30) / PART) as usize)))
}

/// A forked child has none of its parent's lanes.
pub(crate) fn reset_in_child() {
    PINNED.0.store(0, Relaxed);
    SHARED.0.store(0, Relaxed);
}

impl Budget {
    pub fn held(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub(super) fn left(&self, limit: usize) -> usize {
        limit.saturating_sub(self.held())
    }

    /// `None` if the process would then hold more than `limit`.
    pub(super) fn charge(&'static self, len: usize, limit: usize) -> Option<Charge> {
        let add = |held: usize| held.checked_add(len).filter(|&sum| sum <= limit);
        self.0
            .fetch_update(Relaxed, Relaxed, add)
            .inspect_err(|_| self.1.note())
            .ok()
            .map(|_| Charge { budget: self, len })
    }
}

/// A share of a budget.
pub(super) struct Charge {
    budget: &'static Budget,
    len: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// Adds memory that is in use already. Returns whether the process is still within `limit`.
    pub fn grow(&mut self, len: usize, limit: usize) -> bool {
        self.len += len;
        !self.budget.1.note_if(self.budget.0.fetch_add(len, Relaxed) + len > limit)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.len, Relaxed);
    }
}
