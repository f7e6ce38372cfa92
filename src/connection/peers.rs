//! The peers for which first bytes are not worth holding under --eager. Connections to them start on TCP.
//!
//! Forked relatives share the table, since a server's child may live for only one connection.

#![allow(unsafe_code, reason = "the table lies in shared memory")]

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use once_cell::race::OnceBox;

use crate::rules::Role;
use crate::sys::clock::Instant;
use crate::sys::memory::Mapping;
use crate::transport::Endpoints;

const SLOTS: usize = 256;
/// A lane costs several times what a small connection does. They may come this often for good,
const SMALL_INTERVAL: Duration = Duration::from_millis(50);
/// and this many more at once.
const SMALL_BURST: u32 = 32;
/// A program that closes without reading an answer does not keep its peer's pace. While the peer makes lanes for it, it
/// overflows the accept queue. So such a connection counts as this many.
const UNANSWERED_WEIGHT: u32 = 8;
/// How long a rush outlasts its last connection. An unanswered one must outlast the second that an overflow costs.
const AFTERMATH: Duration = Duration::from_millis(800);
const UNANSWERED_AFTERMATH: Duration = Duration::from_millis(2500);

/// It guards no other memory. A peer that loses its slot, or a race for it, is waited for once more.
#[repr(C)]
struct Slot {
    /// Zero, or the key of a peer that has let a connection wait in vain, and has had no lane since.
    silent: AtomicU64,
    /// Until when the small connections so far would have lasted, one `SMALL_INTERVAL` after another.
    paid_until: AtomicU64,
}

static TABLE: OnceBox<Mapping> = OnceBox::new();

/// An address and a service, since a client's port is new each time.
pub(super) struct Peer {
    slot: &'static Slot,
    key: u64,
}

impl Peer {
    /// The first call makes the table.
    pub fn of(endpoints: &Endpoints) -> Option<Self> {
        let table = TABLE.get_or_try_init(|| Mapping::inherited(SLOTS * size_of::<Slot>()).map(Box::new)).ok()?;
        let peer = (endpoints.role == Role::Client, endpoints.peer.ip(), endpoints.in_order().1.port());
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(peer);
        // SAFETY: the slot is all atomics, aligned, and inside the table, which is used for nothing else.
        let slot = unsafe { &*table.at(hash as usize % SLOTS * size_of::<Slot>()).cast() };
        Some(Self { slot, key: hash | 1 })
    }

    pub fn is_silent(&self) -> bool {
        self.slot.silent.load(Relaxed) == self.key
    }

    pub fn note_silence(self) {
        self.slot.silent.store(self.key, Relaxed);
    }

    pub fn note_answer(self) {
        let _ = self.slot.silent.compare_exchange(self.key, 0, Relaxed, Relaxed);
    }

    /// Whether small connections follow each other so fast that their lanes would be most of the work.
    pub fn is_rushing(&self, now: Instant) -> bool {
        Instant(self.slot.paid_until.load(Relaxed)) > now + SMALL_INTERVAL * SMALL_BURST
    }

    pub fn note_small_connection(self, is_unanswered: bool) {
        let (weight, aftermath) =
            if is_unanswered { (UNANSWERED_WEIGHT, UNANSWERED_AFTERMATH) } else { (1, AFTERMATH) };
        let now = Instant::now();
        let until = Instant(self.slot.paid_until.load(Relaxed)).max(now) + SMALL_INTERVAL * weight;
        self.slot.paid_until.fetch_max(until.min(now + SMALL_INTERVAL * SMALL_BURST + aftermath).0, Relaxed);
    }
}
