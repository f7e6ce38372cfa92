//! No new way to wait: a close or a release waits for a stopped peer only in the cases that docs/guarantees.md names.

use std::time::Duration;

use super::cable::Medium;
use super::host::{Heir, Host, Stage};
use super::plan::{Cue, Fault, Plan};
use super::program::{Op, RECEIVE_ALL};
use super::schedules::for_each_seed;
use super::world::World;
use crate::stream::Receiving;
use crate::wire::{Flags, Reason};

const MINUTE: Duration = Duration::from_secs(60);

/// Call this when time is about to pass, with the peer stopped and the network sound.
pub fn check_independence(host: &Host) {
    let stream = &host.stream;
    let is_remote = stream.session.needs_markers();
    let are_both_live = (stream.session.theirs.flags & stream.session.ours.flags).contains(Flags::LIVE);
    let excuses = [
        // The kernel's buffers are full, so on TCP the send would have waited.
        !stream.output.spool.is_empty() && stream.output.parting().is_none(),
        // Bytes are unread, and must come again by TCP. Only a program that is about to read them unseen waits for that.
        host.stage != Stage::Closing && stream.is_clear(),
        matches!(stream.input.path, Receiving::Skipping(1..)),
        // The last bytes wait a moment for their reader.
        stream.is_live() && stream.stall.reader.is_some(),
        // Across a network, the peer was stopped within a round trip of writing a record.
        is_remote && stream.session.theirs.flags.contains(Flags::SEALING) && !are_both_live,
        is_remote && stream.session.theirs.flags.intersects(Flags::PARTING | Flags::LEFT),
        // The peer's disconnection has overtaken its device's last acknowledgement.
        stream.accounts.reason() == Some(Reason::LinkDown),
        // This end has been stopped too, and may have missed the time in which its notice counts.
        stream.session.ours.flags.contains(Flags::PARTING) && host.stopped_until != Default::default(),
        // First bytes wait for a lane, as the user has asked.
        stream.search.start.holds_first_bytes() && stream.accounts.best_lane().is_none(),
    ];
    let is_waiting = matches!(host.stage, Stage::Releasing(_) | Stage::Closing);
    assert!(!is_waiting || excuses.contains(&true), "a wait for a stopped peer: {host}");
}

#[test]
fn a_peer_that_stops_at_any_step_holds_up_no_release_and_misses_no_byte() {
    const STEPS: u64 = 150;
    for_each_seed(STEPS * 16, |mut random| {
        let step = (random.0 % STEPS) as usize;
        let kind = random.pick(&[Medium::Shm, Medium::Rdma]);
        let side = random.below(2);
        let release = Fault::Release(random.pick(&[Heir::Stranger, Heir::Holder, Heir::Nobody]), Reason::Exec);
        let mut plan = Plan::blank(&mut random, kind);
        plan.faults.extend([(Cue::Steps(step), 1 - side, Fault::Stop(MINUTE)), (Cue::Steps(4), side, release)]);
        for size in [10, 200, 1] {
            plan.say(0, size);
            plan.say(1, size);
        }
        plan.push(0, Op::Shutdown(libc::SHUT_WR));
        plan.push(1, RECEIVE_ALL);
        let world = World::run(&plan, random);
        assert!(world.ledger.accounts.iter().all(|account| account.received == 211 && !account.saw_reset));
    });
}
