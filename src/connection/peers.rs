//! What is remembered of each peer and port: whether lanes have paid, and whether first bytes are worth holding.
//!
//! Forked relatives share the table, since a server's child may live for only one connection.
//!
//! Under --eager, connections to a peer start on TCP if that has let a connection wait in vain, or gets a *rush*: small
//! connections that follow each other so fast that their lanes would be most of the work. When clients that read no
//! answer start a rush, those that still wait go by TCP at once.

#![allow(unsafe_code, reason = "the table lies in shared memory")]

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;

use super::history::{History, Outcome, Outlook};
use crate::rules::Role;
use crate::sys::clock::Instant;
use crate::sys::memory::Mapping;
use crate::sys::rate::Bucket;
use crate::transport::{self, Endpoints};
use crate::{durations, setup};

const SLOTS: usize = 256;
/// How many small connections may come at once.
const SMALL_BURST: u32 = 32;
/// A client that closes without reading an answer can outrun its server, and overflow the accept queue while the server
/// makes lanes for it. So such a connection counts as this many.
const UNANSWERED_WEIGHT: u32 = 8;

/// It guards no other memory. A peer that loses its slot, or a race for it, is waited for once more.
#[repr(C)]
struct Slot {
    /// Zero, or the key of a peer that has let a connection wait in vain, and has had no lane since.
    silent: AtomicU64,
    /// A lane costs several times what a small connection does.
    small_connections: Bucket,
    history: History,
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
    pub fn is_rushing(&self) -> bool {
        self.slot.small_connections.is_empty(durations::SMALL_CONNECTION_INTERVAL * SMALL_BURST, Instant::now())
    }

    pub fn note_small_connection(self, is_unanswered: bool) {
        let (weight, aftermath) = if is_unanswered {
            (UNANSWERED_WEIGHT, durations::UNANSWERED_RUSH_AFTERMATH)
        } else {
            (1, durations::RUSH_AFTERMATH)
        };
        let most = durations::SMALL_CONNECTION_INTERVAL * SMALL_BURST + aftermath;
        self.slot.small_connections.take(durations::SMALL_CONNECTION_INTERVAL * weight, most, Instant::now());
    }
}

/// A connection's way to the history of its port.
pub struct Port {
    peer: Peer,
    /// Whether the addresses alone show that the peer is on this host.
    pub is_on_host: bool,
    /// See [`History::is_trial`].
    pub is_trial: bool,
}

impl Port {
    pub fn of(endpoints: &Endpoints, now: Instant) -> Option<Self> {
        let peer = Peer::of(endpoints)?;
        peer.slot.history.forget_if_old(now);
        Some(Self {
            is_on_host: transport::is_quick(setup::get().settings.lane, endpoints),
            is_trial: peer.slot.history.is_trial(peer.key, endpoints.in_order().0.port()),
            peer,
        })
    }

    pub fn outlook(&self) -> Outlook {
        if self.is_trial { Outlook::Good } else { self.peer.slot.history.outlook(self.peer.key) }
    }

    /// See [`History::expects_lasting`].
    pub fn expects_lasting(&self) -> bool {
        self.peer.slot.history.expects_lasting()
    }

    /// See [`History::is_unanswered`].
    pub fn is_unanswered(&self) -> bool {
        self.peer.slot.history.is_unanswered()
    }

    pub fn note(&self, outcome: &Outcome) {
        self.peer.slot.history.note(self.peer.key, outcome, Instant::now());
    }
}
