//! What all of the process's connections have done, the closed ones included. No total ever falls.

use std::fmt::{self, Display};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Counts;
use super::text::Json;
use crate::wire::Reason;

const LANES: [&str; 3] = ["rdma", "shm", "tcp"];
/// A place for each reason's code, and the first for none.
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

    /// This is what the totals have of a connection. Adds to both whatever `now` has beyond it.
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

/// A forked child starts from nothing. Pages that hold only zeroes stay shared with its parent.
pub fn reset_in_child() {
    SUMS.iter().chain(&CLOSED).filter(|total| total.load(Relaxed) != 0).for_each(|total| total.store(0, Relaxed));
}

/// The connections that are open now. It displays as members of a JSON object, with all the totals.
pub struct Census([u64; GROUPS]);

impl Default for Census {
    fn default() -> Self {
        Self([0; GROUPS])
    }
}

impl Census {
    pub fn count_open(&mut self, lane: &str, reason: Option<Reason>) {
        self.0[group(lane, reason)] += 1;
    }
}

impl Display for Census {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut all = Tally::default();
        all.figures().into_iter().zip(&SUMS).for_each(|(figure, sum)| *figure = sum.load(Relaxed));
        let Tally { sent, received, switches, hand_backs } = all;
        write!(out, r#""sent":{sent},"received":{received},"switches":{switches},"hand_backs":{hand_backs}"#)?;
        out.write_str(r#","connections":["#)?;
        let counts = self.0.into_iter().zip(CLOSED.iter().map(|closed| closed.load(Relaxed)));
        for (index, (group, (open, closed))) in counts.enumerate().filter(|(_, counts)| *counts != (0, 0)).enumerate() {
            let (lane, reason) =
                (LANES[group / REASONS], Json(Reason::from_code((group % REASONS) as u8).map(Reason::name)));
            let comma = if index == 0 { "" } else { "," };
            write!(out, r#"{comma}{{"lane":"{lane}","reason":{reason},"open":{open},"closed":{closed}}}"#)?;
        }
        out.write_str("]")
    }
}
