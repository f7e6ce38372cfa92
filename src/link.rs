//! What is known of the path to one peer. All lanes to that peer share it, so a new one need not measure it again.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

const UNKNOWN: u64 = u64::MAX;

/// Each figure is the least seen, since a greater one only says that a program was busy. None guards other memory.
pub struct Link {
    round_trip_nanoseconds: AtomicU64,
    nanoseconds_per_kib: AtomicU64,
}

impl Default for Link {
    fn default() -> Self {
        Self { round_trip_nanoseconds: UNKNOWN.into(), nanoseconds_per_kib: UNKNOWN.into() }
    }
}

/// The load keeps lanes on different cores from fighting over the cache line.
fn lower(figure: &AtomicU64, sample: u64) {
    if sample < figure.load(Relaxed) {
        figure.fetch_min(sample, Relaxed);
    }
}

impl Link {
    pub fn round_trip(&self) -> Duration {
        Duration::from_nanos(self.round_trip_nanoseconds.load(Relaxed))
    }

    pub fn note_round_trip(&self, time: Duration) {
        lower(&self.round_trip_nanoseconds, time.as_nanos() as u64);
    }

    /// The nanoseconds that a KiB takes on the wire.
    pub fn rate(&self) -> Option<u64> {
        Some(self.nanoseconds_per_kib.load(Relaxed)).filter(|&rate| rate != UNKNOWN)
    }

    pub fn note_rate(&self, nanoseconds_per_kib: u64) {
        lower(&self.nanoseconds_per_kib, nanoseconds_per_kib);
    }
}

/// The links of one process. Each lasts as long as a search or a lane uses it.
#[derive(Default)]
pub struct Links {
    /// By the local address and the peer's, since each local address can be on another device.
    known: BTreeMap<(IpAddr, IpAddr), Weak<Link>>,
    /// The size at which unused entries are next cleared out.
    clear_at: usize,
}

impl Links {
    pub fn between(&mut self, local: IpAddr, peer: IpAddr) -> Arc<Link> {
        if self.known.len() >= self.clear_at {
            self.known.retain(|_, link| link.strong_count() != 0);
            self.clear_at = 2 * self.known.len() + 16;
        }
        let known = self.known.entry((local, peer)).or_default();
        known.upgrade().unwrap_or_else(|| {
            let link = Arc::default();
            *known = Arc::downgrade(&link);
            link
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(number: u32) -> IpAddr {
        std::net::Ipv4Addr::from_bits(number).into()
    }

    #[test]
    fn lanes_to_one_peer_share_what_they_measure_and_no_other_peer_gets_it() {
        let mut links = Links::default();
        let first = links.between(address(0), address(1));
        first.note_rate(80);
        first.note_rate(900);
        assert_eq!(links.between(address(0), address(1)).rate(), Some(80));
        assert_eq!(links.between(address(0), address(2)).rate(), None);
        drop(first);
        assert_eq!(links.between(address(0), address(1)).rate(), None);
    }

    #[test]
    fn peers_that_are_gone_take_no_room() {
        let mut links = Links::default();
        (0..10_000).for_each(|peer| drop(links.between(address(0), address(peer))));
        assert!(links.known.len() <= 16);
    }
}
