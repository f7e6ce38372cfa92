//! Which limit has last stood in the library's way. It gives the reason `no-resources` its detail.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};

#[derive(Clone, Copy)]
pub enum Shortage {
    Descriptors,
    Threads,
    Memory,
    FileSize,
    SharedMemory,
    LockedMemory,
}

// They guard no other memory.
static LAST: AtomicU8 = AtomicU8::new(u8::MAX);
static COUNT: AtomicU32 = AtomicU32::new(0);

impl Shortage {
    #[cold]
    pub fn note(self) {
        LAST.store(self as u8, Relaxed);
        COUNT.fetch_add(1, Relaxed);
    }

    /// It changes with each shortage.
    pub fn count() -> u32 {
        COUNT.load(Relaxed)
    }

    /// Notes the shortage if `is_short`, and gives that back.
    #[inline]
    pub fn note_if(self, is_short: bool) -> bool {
        is_short.then(|| self.note()).is_some()
    }

    pub fn last() -> Option<Self> {
        use Shortage::*;
        [Descriptors, Threads, Memory, FileSize, SharedMemory, LockedMemory]
            .get(usize::from(LAST.load(Relaxed)))
            .copied()
    }

    /// What is lacking, and what limits it.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Descriptors => "descriptors: ulimit -n",
            Self::Threads => "threads: ulimit -u, or the cgroup's pids.max",
            Self::Memory => "memory: ulimit -v or -d",
            Self::FileSize => "file size: ulimit -f",
            Self::SharedMemory => "the shared-memory setting",
            Self::LockedMemory => "locked memory: ulimit -l, or the locked-memory setting",
        }
    }
}
