//! What all of this process's lanes hold of a scarce kind of memory.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A count of bytes. It guards no memory.
pub(super) struct Budget(AtomicUsize);

/// Registered with RDMA devices.
pub(super) static PINNED: Budget = Budget(AtomicUsize::new(0));
/// Touched in the files of shm lanes.
pub(super) static SHARED: Budget = Budget(AtomicUsize::new(0));

/// A forked child has none of its parent's lanes.
pub(crate) fn reset_in_child() {
    PINNED.0.store(0, Relaxed);
    SHARED.0.store(0, Relaxed);
}

impl Budget {
    pub fn left(&self, limit: usize) -> usize {
        limit.saturating_sub(self.0.load(Relaxed))
    }

    /// `None` if the process would then hold more than `limit`.
    pub fn charge(&'static self, len: usize, limit: usize) -> Option<Charge> {
        let add = |held: usize| held.checked_add(len).filter(|&sum| sum <= limit);
        self.0.fetch_update(Relaxed, Relaxed, add).ok().map(|_| Charge { budget: self, len })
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
        self.budget.0.fetch_add(len, Relaxed) + len <= limit
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.len, Relaxed);
    }
}
