//! What all of the process's connections have done, the closed ones included. No total ever falls.
//!
//! A connection's counts are added when it closes, and whenever `stat` asks. So the data path touches no shared
//! counter.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::Counts;
use crate::wire::Reason;

const LANES: [&str; 3] = ["rdma", "shm", "tcp"];
/// One index for each reason's code, and index 0 for no reason.
const REASONS: usize = Reason::ALL.len() + 1;
const GROUPS: usize = LANES.len() * REASONS;

// None of these guards other memory.
static SUMS: [AtomicU64; Tally::LEN] = [const { AtomicU64::new(0) }; Tally::LEN];
static CLOSED: [AtomicU64; GROUPS] = [const { AtomicU64::new(0) }; GROUPS];

/// What one connection has done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub sent: Counts,
    pub received: Counts,
    pub switches: u64,
    pub hand_backs: u64,
}

impl Tally {
    const LEN: usize = 8;

    fn figures(&mut self) -> [&mut u64; Self::LEN] {
        let Self { sent, received, switches, hand_backs } = self;
        let [Counts { tcp: a, bcopy: b, zcopy: c }, Counts { tcp: d, bcopy: e, zcopy: f }] = [sent, received];
        [a, b, c, d, e, f, switches, hand_backs]
    }

    /// `self` is the part of a connection's tally that the totals already include. Adds the rest of `now` to both.
    pub fn raise_to(&mut self, mut now: Self) {
        for ((counted, now), sum) in self.figures().into_iter().zip(now.figures()).zip(&SUMS) {
            if now > counted {
                sum.fetch_add(*now - *counted, Relaxed);
                *counted = *now;
            }
        }
    }
}

fn group(lane: &str, reason: Option<Reason>) -> usize {
    LANES.iter().take_while(|&&name| name != lane).count() * REASONS + reason.map_or(0, |reason| reason as usize)
}

pub fn count_closed(lane: &str, reason: Option<Reason>) {
    CLOSED[group(lane, reason)].fetch_add(1, Relaxed);
}

/// A forked child counts from zero. Counters that are zero already are not written, so their pages are not copied.
pub fn reset_in_child() {
    SUMS.iter().chain(&CLOSED).filter(|total| total.load(Relaxed) != 0).for_each(|total| total.store(0, Relaxed));
}

/// How many connections are open now, for each lane and reason.
pub struct OpenCounts([u64; GROUPS]);

impl Default for OpenCounts {
    fn default() -> Self {
        Self([0; GROUPS])
    }
}

impl OpenCounts {
    pub fn count_open(&mut self, lane: &str, reason: Option<Reason>) {
        self.0[group(lane, reason)] += 1;
    }

    /// `None` for a group that has never had a connection.
    fn connections(&self, group: usize) -> Option<Connections> {
        let open = self.0[group];
        let closed = CLOSED[group].load(Relaxed);
        (open != 0 || closed != 0).then(|| Connections {
            lane: LANES[group / REASONS].to_owned(),
            reason: Reason::from_code((group % REASONS) as u8).map(|reason| reason.name().to_owned()),
            open,
            closed,
        })
    }
}

/// A process's answer to `sidelane stat --totals`.
#[derive(Deserialize, Serialize)]
pub struct Totals {
    pub program: String,
    pub drained: bool,
    pub sent: Counts,
    pub received: Counts,
    pub switches: u64,
    pub hand_backs: u64,
    pub connections: Vec<Connections>,
    pub memory: Memory,
}

/// How many connections have one lane and one reason.
#[derive(Deserialize, Serialize)]
pub struct Connections {
    pub lane: String,
    pub reason: Option<String>,
    pub open: u64,
    pub closed: u64,
}

/// The bytes that the process's lanes hold now.
#[derive(Deserialize, Serialize)]
pub struct Memory {
    pub shared: u64,
    pub locked: u64,
}

impl Totals {
    pub fn now(program: String, drained: bool, open: &OpenCounts, memory: Memory) -> Self {
        let mut all = Tally::default();
        all.figures().into_iter().zip(&SUMS).for_each(|(figure, sum)| *figure = sum.load(Relaxed));
        let Tally { sent, received, switches, hand_backs } = all;
        let connections = (0..GROUPS).filter_map(|group| open.connections(group)).collect();
        Self { program, drained, sent, received, switches, hand_backs, connections, memory }
    }
}
