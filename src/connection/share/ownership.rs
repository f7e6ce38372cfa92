//! What the holders of one socket agree on, in memory that they all share.

#![allow(unsafe_code, reason = "the record lies in shared memory")]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use super::spill;
use crate::setup;
use crate::stream::{Debts, Handover, TcpOffsets};
use crate::sys::memory::Mapping;
use crate::sys::{Errno, lock, process};
use crate::wire::Reason;

const BUSY: u32 = 1;
const MANY: u32 = u32::MAX;

/// `owner` is `SeqCst`, and orders all the other fields.
#[repr(C)]
pub(super) struct SharedOwnership {
    /// The last owner's pid, shifted left, with `BUSY`.
    owner: AtomicU32,
    wanted: AtomicU32,
    /// The processes that may hold the socket. One that is killed is never taken off.
    holders: AtomicU32,
    turns: AtomicU32,
    /// Whether the owner knows something that the kernel socket does not.
    engaged: AtomicU32,
    /// The pid of a process that may be asleep on the kernel socket, or `MANY`. It would not hear of a lane.
    awaited: AtomicU32,
    /// A bit for each direction whose time-out is negative. Any holder may change it.
    pub negative_timeouts: AtomicU32,
    /// Zero, or the way by which one of the holders has given the socket to another program.
    pub moved_by: AtomicU32,
    // The handover.
    pinned: AtomicU32,
    ended: AtomicU32,
    error: AtomicU32,
    debts: AtomicU32,
    consumed: AtomicU64,
    tcp_written: AtomicU64,
    tcp_read: AtomicU64,
    leftover_at: AtomicU64,
    leftover_len: AtomicU64,
}

/// The last owner, as one load has found it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Mark(u32);

impl Mark {
    /// This process, when it is not using the stream.
    pub fn own() -> Self {
        Self((setup::pid() as u32) << 1)
    }

    pub fn process(self) -> i32 {
        (self.0 >> 1) as i32
    }

    pub fn is_busy(self) -> bool {
        self.0 & BUSY != 0
    }
}

/// One connection's place in a mapping that a fork has shared.
#[derive(Clone)]
pub(super) struct Place {
    pub mapping: Arc<Mapping>,
    pub index: usize,
}

impl std::ops::Deref for Place {
    type Target = SharedOwnership;

    fn deref(&self) -> &SharedOwnership {
        let end = self.mapping.at((self.index + 1) * size_of::<SharedOwnership>());
        // SAFETY: the mapping holds these records, which are all atomics, and `at` checks the end.
        unsafe { &*end.cast::<SharedOwnership>().sub(1) }
    }
}

impl SharedOwnership {
    /// Makes this process the only holder, and the owner.
    pub fn begin(&self) {
        self.holders.store(1, Relaxed);
        self.owner.store(Mark::own().0 | BUSY, SeqCst);
    }

    pub fn add_holder(&self) {
        self.holders.fetch_add(1, SeqCst);
    }

    /// Returns whether any other is left.
    pub fn drop_holder(&self, is_counted: bool) -> bool {
        let _ = self.awaited.compare_exchange(setup::pid() as u32, 0, SeqCst, SeqCst);
        self.holders.fetch_sub(is_counted.into(), SeqCst) != u32::from(is_counted)
    }

    pub fn has_holders(&self) -> bool {
        self.holders.load(SeqCst) != 0
    }

    pub fn is_awaited_elsewhere(&self) -> bool {
        match self.awaited.load(SeqCst) {
            0 => false,
            MANY => true,
            process => process as i32 != setup::pid() && !process::has_ended(process as i32),
        }
    }

    pub fn note_awaited_here(&self) {
        self.awaited.store(if self.is_awaited_elsewhere() { MANY } else { setup::pid() as u32 }, SeqCst);
    }

    pub fn is_engaged(&self) -> bool {
        self.engaged.load(Relaxed) != 0
    }

    pub fn set_engaged(&self, is_engaged: bool) {
        self.engaged.store(is_engaged.into(), Relaxed);
    }

    pub fn owner(&self) -> Mark {
        Mark(self.owner.load(SeqCst))
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted.load(SeqCst) != 0
    }

    pub fn want(&self) {
        self.wanted.store(1, SeqCst);
    }

    pub fn wait_for_change(&self, owner: Mark, limit: Duration) {
        lock::wait(&self.owner, owner.0, Some(limit));
    }

    /// Becomes the owner in place of `owner`, and gives the number of the turn.
    pub fn take_from(&self, owner: Mark) -> Option<u32> {
        self.owner.compare_exchange(owner.0, Mark::own().0 | BUSY, SeqCst, SeqCst).ok()?;
        let step = u32::from(owner != Mark::own());
        Some(self.turns.fetch_add(step, Relaxed) + step)
    }

    /// Leaves the stream to whoever comes next.
    pub fn leave(&self, mut handover: Handover) {
        if !handover.leftover.is_empty() {
            match spill::store(&handover.leftover) {
                Some(offset) => {
                    self.leftover_at.store(offset, Relaxed);
                    self.leftover_len.store(handover.leftover.len() as u64, Relaxed);
                }
                None => handover.note_loss(),
            }
        }
        self.tcp_written.store(handover.tcp.written, Relaxed);
        self.tcp_read.store(handover.tcp.read, Relaxed);
        self.pinned.store(handover.pinned.map_or(0, |reason| reason as u32), Relaxed);
        self.ended.store(handover.ended.into(), Relaxed);
        self.error.store(handover.error.map_or(0, |error| error.0 as u32), Relaxed);
        self.debts.store(handover.debts.bits(), Relaxed);
        self.consumed.store(handover.consumed, Relaxed);
        self.set_engaged(false);
        self.owner.store(Mark::own().0, SeqCst);
        if self.wanted.swap(0, SeqCst) != 0 {
            lock::wake(&self.owner, i32::MAX);
        }
    }

    pub fn take_handover(&self) -> Handover {
        let mut handover = Handover {
            tcp: TcpOffsets { written: self.tcp_written.load(Relaxed), read: self.tcp_read.load(Relaxed) },
            pinned: Reason::from_code(self.pinned.load(Relaxed) as u8),
            ended: self.ended.load(Relaxed) != 0,
            error: Some(Errno(self.error.load(Relaxed) as i32)).filter(|error| error.0 != 0),
            consumed: self.consumed.load(Relaxed),
            debts: Debts::from_bits_truncate(self.debts.load(Relaxed)),
            leftover: Vec::new(),
        };
        if let len @ 1.. = self.leftover_len.swap(0, Relaxed) {
            match spill::fetch(self.leftover_at.load(Relaxed), len as usize) {
                Some(leftover) => handover.leftover = leftover,
                None => handover.note_loss(),
            }
        }
        handover
    }
}
