//! The peers that have let an eager connection wait in vain. Later connections to them start on TCP, until one gets a lane.
//!
//! Forked relatives share the table, since a server's child may live for only one connection.

#![allow(unsafe_code, reason = "the table lies in shared memory")]

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;

use crate::rules::Role;
use crate::sys::memory::Mapping;
use crate::transport::Endpoints;

const SLOTS: usize = 512;

/// Each slot holds zero or a peer's key, and guards no other memory. A peer that loses its slot is waited for once more.
static TABLE: OnceBox<Mapping> = OnceBox::new();

/// The slot and the key of a peer. That is an address and a service, since a client's port is new each time.
fn place<'a>(table: &'a Mapping, endpoints: &Endpoints) -> (&'a AtomicU64, u64) {
    let peer = (endpoints.role == Role::Client, endpoints.peer.ip(), endpoints.in_order().1.port());
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(peer);
    // SAFETY: the slot is aligned and inside the table, which is used for nothing else.
    let slot = unsafe { AtomicU64::from_ptr(table.at(hash as usize % SLOTS * size_of::<u64>()).cast()) };
    (slot, hash | 1)
}

/// Ask this before an eager connection starts. The first call makes the table.
pub(super) fn contains(endpoints: &Endpoints) -> bool {
    TABLE.get_or_try_init(|| Mapping::inherited(SLOTS * size_of::<u64>()).map(Box::new)).is_ok_and(|table| {
        let (slot, key) = place(table, endpoints);
        slot.load(Relaxed) == key
    })
}

pub(super) fn insert(endpoints: &Endpoints) {
    if let Some((slot, key)) = TABLE.get().map(|table| place(table, endpoints)) {
        slot.store(key, Relaxed);
    }
}

pub(super) fn remove(endpoints: &Endpoints) {
    if let Some((slot, key)) = TABLE.get().map(|table| place(table, endpoints)) {
        let _ = slot.compare_exchange(key, 0, Relaxed, Relaxed);
    }
}
