//! Whether lanes have paid on a port, and so whether its next connection should seek one.
//!
//! All is counted in *calls*: a send or a receive on TCP takes about as long as one, and so do 16 KiB. Each port has a
//! debt. A lane adds its cost, and takes off the work that it has carried. While the debt is high, a connection seeks a
//! lane only once that would be a small part of its cost. A rare one is a *trial*, which seeks as usual. The client's port
//! number picks it, since each end has a history of its own and both must try at once. A port that has spent nothing on
//! lanes for a while starts afresh.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::durations;
use crate::stream::Accounts;
use crate::sys::clock::Instant;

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
/// Trials cost at most one part in so many of the work on TCP.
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

    fn is_bad(self) -> bool {
        matches!(self, Self::Doubtful | Self::Poor)
    }

    /// How many times the usual traffic a connection must have before it seeks a lane.
    pub fn reluctance(self, is_on_host: bool) -> u32 {
        if self.is_bad() { new_lane(is_on_host) as u32 } else { 1 }
    }
}

fn new_lane(is_on_host: bool) -> u64 {
    if is_on_host { NEW_LANE } else { NEW_LANE_ON_NETWORK }
}

/// Whether a connection is past the end of most short ones.
pub fn has_lasted(accounts: &Accounts) -> bool {
    total_work(accounts) >= LASTING
}

fn total_work(accounts: &Accounts) -> u64 {
    work(accounts.calls_on_tcp + accounts.calls_on_lanes, accounts.traffic())
}

fn work(calls: u64, bytes: u64) -> u64 {
    calls + bytes / BYTES_IN_A_CALL
}

/// What a connection has spent on lanes, and what it has moved.
pub struct Outcome {
    pub is_on_host: bool,
    pub new_lanes: u32,
    pub has_used_spare: bool,
    /// Whether it has sought a lane, and nothing at this end has been in the way.
    pub has_searched: bool,
    pub is_trial: bool,
    pub accounts: Accounts,
}

impl Outcome {
    fn is_unanswered(&self) -> bool {
        self.has_searched && self.new_lanes == 0 && !self.has_used_spare
    }

    /// What it adds to the debt, and what it takes off.
    fn cost_and_gain(&self) -> (u64, u64) {
        let Self { accounts, .. } = self;
        let lane = new_lane(self.is_on_host);
        let cost = match self.is_unanswered() {
            true => self.cost_of_try(true),
            false => u64::from(self.new_lanes) * lane + u64::from(self.has_used_spare) * SPARE_LANE,
        };
        let on_lanes = work(accounts.calls_on_lanes, accounts.traffic_on_lanes());
        // A long connection that has not tried shows that a lane would have paid.
        let missed = if cost == 0 { total_work(accounts).saturating_sub(8 * lane) } else { 0 };
        let parts = |calls: u64| calls.saturating_mul(PARTS) / lane;
        (parts(cost), parts(on_lanes + missed))
    }

    fn cost_of_try(&self, is_unanswered: bool) -> u64 {
        new_lane(self.is_on_host) * if is_unanswered { SEARCH } else { NEW_LANE } / NEW_LANE
    }

    /// One in so many connections like this one may be a trial. It is a power of two, so where the two ends differ,
    /// the rarer trials are among the others.
    fn trial_interval(&self, is_unanswered: bool) -> u64 {
        (RARITY * self.cost_of_try(is_unanswered) / total_work(&self.accounts).max(LASTING)).next_power_of_two()
    }
}

/// Zeroed memory is a port of which nothing is known. It guards no other memory, and a race only loses one outcome.
#[derive(Default)]
#[repr(C)]
pub struct History {
    key: AtomicU64,
    debt: AtomicU64,
    trial_interval: AtomicU64,
    /// When a connection last spent anything on a lane.
    charged_at: AtomicU64,
    is_unanswered: AtomicBool,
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

    /// Whether the connection from `client_port` seeks a lane in spite of the debt.
    pub fn is_trial(&self, key: u64, client_port: u16) -> bool {
        // Linux gives clients even ports, in small steps.
        let lot = || BuildHasherDefault::<DefaultHasher>::new().hash_one(client_port);
        self.outlook(key).is_bad() && lot().is_multiple_of(self.trial_interval.load(Relaxed))
    }

    /// Whether the next connection should get its lane before it has shown that it lasts.
    pub fn expects_lasting(&self) -> bool {
        self.has_latest_lasted.load(Relaxed)
    }

    /// Whether the latest search has found nobody.
    pub fn is_unanswered(&self) -> bool {
        self.is_unanswered.load(Relaxed)
    }

    pub fn forget_if_old(&self, now: Instant) {
        if self.key.load(Relaxed) != 0 && now >= Instant(self.charged_at.load(Relaxed)) + durations::HISTORY_LIFE {
            self.key.store(0, Relaxed);
        }
    }

    pub fn note(&self, key: u64, outcome: &Outcome, now: Instant) {
        let (cost, gain) = outcome.cost_and_gain();
        let is_known = self.key.load(Relaxed) == key;
        if cost != 0 {
            self.charged_at.store(now.0, Relaxed);
            self.is_unanswered.store(outcome.is_unanswered(), Relaxed);
        } else if !is_known || total_work(&outcome.accounts) == 0 {
            // A process that has only held the socket knows nothing of how it went.
            return;
        }
        let debt = if is_known { self.debt.load(Relaxed) } else { 0 };
        // One trial that pays is enough.
        let debt = if outcome.is_trial && cost != 0 { debt.min(ALLOWANCE * PARTS) } else { debt };
        self.debt.store((debt + cost).saturating_sub(gain).min((ALLOWANCE + 3) * PARTS), Relaxed);
        self.trial_interval.store(outcome.trial_interval(self.is_unanswered()), Relaxed);
        self.has_latest_lasted.store(has_lasted(&outcome.accounts), Relaxed);
        self.key.store(key, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: u64 = 7;
    const START: Instant = Instant(1);

    /// Runs connections of so many calls between ends with these histories. A lane needs all of them to seek, and
    /// carries all calls after the 16th. Gives how many have made one.
    fn lanes_between(ends: &[&History], connections: u32, calls: u64) -> u32 {
        let connect = |number: &u32| {
            let port = 32768 + (number * 2 % 28232) as u16;
            let is_trial = |end: &History| end.is_trial(KEY, port);
            let reluctance = |end: &History| if is_trial(end) { 1 } else { end.outlook(KEY).reluctance(true) };
            let seeks = |end: &History| calls > 16 * u64::from(reluctance(end));
            let has_lane = ends.iter().all(|end| seeks(end));
            let mut accounts = Accounts::default();
            accounts.calls_on_tcp = if has_lane { 16 } else { calls };
            accounts.calls_on_lanes = calls - accounts.calls_on_tcp;
            for end in ends {
                let (new_lanes, has_searched, is_trial) = (has_lane.into(), seeks(end), is_trial(end));
                let has_used_spare = false;
                end.note(
                    KEY,
                    &Outcome { is_on_host: true, new_lanes, has_used_spare, has_searched, is_trial, accounts },
                    START,
                );
            }
            has_lane
        };
        (0..connections).filter(connect).count() as u32
    }

    fn lanes_among(history: &History, connections: u32, calls: u64) -> u32 {
        lanes_between(&[history], connections, calls)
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
    fn two_ends_with_different_pasts_get_their_lanes_back_together() {
        for (connections, calls) in [(100, 17), (777, 40), (5000, 100)] {
            let (client, server) = (History::default(), History::default());
            lanes_among(&client, 1000, 20);
            lanes_among(&server, connections, calls);
            assert!(lanes_between(&[&client, &server], 2000, 300) > 1500, "after {connections} of {calls} calls");
        }
    }

    #[test]
    fn a_debt_lapses() {
        let history = History::default();
        lanes_among(&history, 100, 20);
        history.forget_if_old(START + durations::HISTORY_LIFE / 2);
        assert!(history.outlook(KEY).is_bad());
        history.forget_if_old(START + durations::HISTORY_LIFE);
        assert!(history.outlook(KEY) == Outlook::Unknown);
    }

    #[test]
    fn a_socket_that_was_only_held_changes_nothing() {
        let history = History::default();
        lanes_among(&history, 100, 20);
        let trials = || (0..=u16::MAX).filter(|&port| history.is_trial(KEY, port)).count();
        let before = trials();
        lanes_among(&history, 1, 0);
        assert!(history.expects_lasting() && trials() == before);
    }

    #[test]
    fn another_port_in_the_same_slot_inherits_no_debt() {
        let history = History::default();
        lanes_among(&history, 100, 20);
        assert!(history.outlook(KEY) != Outlook::Good && history.outlook(KEY + 2) == Outlook::Unknown);
    }
}
