//! Which limit has last stood in the library's way. It gives the reason `no-resources` its detail.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy)]
pub enum Shortage {
    Descriptors,
    Threads,
    Memory,
    FileSize,
    SharedMemory,
    LockedMemory,
}

/// It guards no other memory.
static LAST: AtomicU8 = AtomicU8::new(u8::MAX);

impl Shortage {
    #[cold]
    pub fn note(self) {
        LAST.store(self as u8, Relaxed);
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
