//! Whether lanes have paid on a port, and so whether its next connection should seek one.
//!
//! All is counted in *calls*: a send or a receive on TCP takes about as long as one, and so do 16 KiB. Each port has a
//! debt. A lane adds its cost, and takes off the work that it has carried. While the debt is high, a connection seeks a
//! lane only once that would be a small part of its cost. Such connections pay the debt off slowly, which brings a rare
//! new try.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::stream::Accounts;

const BYTES_IN_A_CALL: u64 = 16 << 10;

/// What one end spends on a new lane on this host, and on one across a network.
const NEW_LANE: u64 = 150;
const NEW_LANE_ON_NETWORK: u64 = 1500;
/// On the memory of an earlier lane.
const SPARE_LANE: u64 = 12;
/// On a search that finds nobody.
const SEARCH: u64 = 20;

/// A connection that has come so far is taken to last. The usual search begins at twice this.
const LASTING: u64 = 8;

/// A port may owe this many new lanes.
const ALLOWANCE: u64 = 4;
/// Tries cost at most one part in so many of the work on TCP.
const RARITY: u64 = 128;
/// The debt is counted in these parts of a new lane.
const PARTS: u64 = 1 << 20;

/// What a port's earlier connections say of the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outlook {
    Unknown,
    /// Others have sought lanes lately, so the next lane's memory is worth keeping.
    Good,
    /// New lanes have not paid, and a spare one may.
    Doubtful,
    Poor,
}

impl Outlook {
    pub fn tries_spares(self) -> bool {
        matches!(self, Self::Good | Self::Doubtful)
    }

    /// How many times the usual traffic a connection must have before it seeks a lane.
    pub fn reluctance(self, is_on_host: bool) -> u32 {
        if matches!(self, Self::Doubtful | Self::Poor) { new_lane(is_on_host) as u32 } else { 1 }
    }
}

fn new_lane(is_on_host: bool) -> u64 {
    if is_on_host { NEW_LANE } else { NEW_LANE_ON_NETWORK }
}

/// Whether a connection is past the end of most short ones.
pub fn has_lasted(accounts: &Accounts) -> bool {
    work(accounts.calls_on_tcp + accounts.calls_on_lanes, accounts.traffic()) >= LASTING
}

fn work(calls: u64, bytes: u64) -> u64 {
    calls + bytes / BYTES_IN_A_CALL
}

/// What a connection has spent on lanes, and what it has moved.
pub struct Outcome {
    pub is_on_host: bool,
    pub new_lanes: u32,
    pub has_used_spare: bool,
    pub has_searched: bool,
    pub accounts: Accounts,
}

impl Outcome {
    /// What it adds to the debt, and what it takes off.
    fn cost_and_gain(&self) -> (u64, u64) {
        let Self { accounts, .. } = self;
        let lane = new_lane(self.is_on_host);
        let cost = match (u64::from(self.new_lanes), self.has_used_spare) {
            (0, false) if self.has_searched => SEARCH * lane / NEW_LANE,
            (new_lanes, has_used_spare) => new_lanes * lane + u64::from(has_used_spare) * SPARE_LANE,
        };
        let on_lanes = work(accounts.calls_on_lanes, accounts.traffic_on_lanes());
        let on_tcp = work(accounts.calls_on_tcp, accounts.traffic_on_tcp());
        // A long connection that has not tried shows that a lane would have paid.
        let missed = if cost == 0 { on_tcp.saturating_sub(8 * lane) } else { 0 };
        let parts = |calls: u64| calls.saturating_mul(PARTS) / lane;
        (parts(cost), parts(on_lanes + missed).saturating_add(parts(on_tcp) / RARITY))
    }
}

/// Zeroed memory is a port of which nothing is known. It guards no other memory, and a race only loses one outcome.
#[derive(Default)]
#[repr(C)]
pub struct History {
    key: AtomicU64,
    debt: AtomicU64,
    has_latest_lasted: AtomicBool,
}

impl History {
    pub fn outlook(&self, key: u64) -> Outlook {
        match self.debt.load(Relaxed).div_ceil(PARTS) {
            _ if self.key.load(Relaxed) != key => Outlook::Unknown,
            ..=ALLOWANCE => Outlook::Good,
            lanes if lanes <= ALLOWANCE + 2 => Outlook::Doubtful,
            _ => Outlook::Poor,
        }
    }

    /// Whether the next connection should get its lane before it has shown that it lasts.
    pub fn expects_lasting(&self) -> bool {
        self.has_latest_lasted.load(Relaxed)
    }

    pub fn note(&self, key: u64, outcome: &Outcome) {
        let (cost, gain) = outcome.cost_and_gain();
        let is_known = self.key.load(Relaxed) == key;
        if is_known || cost != 0 {
            let debt = if is_known { self.debt.load(Relaxed) } else { 0 };
            self.debt.store((debt + cost).saturating_sub(gain).min((ALLOWANCE + 3) * PARTS), Relaxed);
            self.has_latest_lasted.store(has_lasted(&outcome.accounts), Relaxed);
            self.key.store(key, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: u64 = 7;

    /// Runs connections of so many calls, of which a lane carries all after the 16th. Gives how many have made one.
    fn lanes_among(history: &History, connections: u32, calls: u64) -> u32 {
        let connect = |_: &u32| {
            let has_lane = calls > 16 * u64::from(history.outlook(KEY).reluctance(true));
            let mut accounts = Accounts::default();
            accounts.calls_on_tcp = if has_lane { 16 } else { calls };
            accounts.calls_on_lanes = calls - accounts.calls_on_tcp;
            let new_lanes = has_lane.into();
            history.note(
                KEY,
                &Outcome { is_on_host: true, new_lanes, has_used_spare: false, has_searched: has_lane, accounts },
            );
            has_lane
        };
        (0..connections).filter(connect).count() as u32
    }

    #[test]
    fn lanes_that_do_not_pay_soon_cost_a_hundredth_of_the_work_and_are_still_tried() {
        for calls in [17, 40, 100] {
            let history = History::default();
            lanes_among(&history, 100, calls);
            let lanes = u64::from(lanes_among(&history, 100_000, calls));
            let loss = lanes * (NEW_LANE + 16 - calls);
            assert!(lanes > 0 && loss * 100 < 100_000 * calls, "{lanes} lanes at {calls} calls");
        }
    }

    #[test]
    fn every_connection_gets_a_lane_where_they_pay() {
        assert_eq!(lanes_among(&History::default(), 1000, 200), 1000);
    }

    #[test]
    fn a_port_whose_connections_grow_gets_its_lanes_back() {
        for calls in [300, 2000, 100_000] {
            let history = History::default();
            lanes_among(&history, 1000, 20);
            assert!(lanes_among(&history, 1000, calls) > 900, "{calls} calls");
        }
    }

    #[test]
    fn another_port_in_the_same_slot_inherits_no_debt() {
        let history = History::default();
        lanes_among(&history, 100, 20);
        assert!(history.outlook(KEY) != Outlook::Good && history.outlook(KEY + 2) == Outlook::Unknown);
    }
}
