//! Runs a plan: picks one of the things that can happen next, until nothing can.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use super::cable::{Cable, Hardware, Medium};
use super::fabric::Move;
use super::host::{Event, Host, Stage};
use super::ledger::Ledger;
use super::plan::{Cue, Fault, Plan};
use super::program::Thread;
use super::random::Random;
use super::relay::Relay;
use super::tcp::{Network, Socket};
use super::waits::check_independence;
use crate::stream::loans::Offer;
use crate::stream::parting::Parting;
use crate::stream::{Receiving, Start};
use crate::sys::clock::Instant;
use crate::wire::Flags;

const MOST_STEPS: usize = 50_000;
const STEP: Duration = Duration::from_micros(10);

#[derive(Clone, Copy, Debug)]
enum Action {
    Connect,
    Segment(usize),
    Packet(usize, Move),
    Meet,
    Serve(usize, Event),
    Run(usize, usize),
    Close(usize),
}

impl Action {
    /// Who does it. Each actor has its own speed in a run, so that some lag far behind.
    fn actor(self) -> usize {
        match self {
            Self::Connect | Self::Meet => 0,
            Self::Packet(_, Move::Deliver(side)) => 1 + side,
            Self::Packet(..) => 3,
            Self::Segment(side) => 4 + side,
            Self::Serve(side, _) => 6 + side,
            Self::Close(side) => 8 + side,
            Self::Run(side, thread) => 8 + side + 2 * thread,
        }
    }
}

pub struct World {
    pub hosts: [Host; 2],
    pub ledger: Ledger,
    /// The most requests that one end of a lane has posted only to ask for a completion.
    pub empty_requests: u32,
    /// The longest that a switch has held accepted bytes back.
    pub longest_hold: Duration,
    held_since: [Option<Instant>; 2],
    network: Rc<RefCell<Network>>,
    threads: [Vec<Thread>; 2],
    hardware: Hardware,
    cables: Vec<Cable>,
    relays: Vec<Relay>,
    relays_next: bool,
    /// Whether the latest lane leads through one.
    is_relayed: bool,
    has_lane_failed: bool,
    has_survivor: [bool; 2],
    cut_until: Instant,
    lane_delayed_until: Instant,
    faults: VecDeque<(Cue, usize, Fault)>,
    speeds: [usize; 12],
    /// Whether sleepers are checked whenever all is quiet. The check is a call itself, so most runs go without.
    probes: bool,
    random: Random,
}

impl World {
    /// Runs until both sockets are closed, and panics if an invariant breaks on the way.
    pub fn run(plan: &Plan, mut random: Random) -> Self {
        trace!("{plan:?}");
        let mut network = Network::new(random.fork());
        network.racy = random.one_in(2);
        network.connected = !random.one_in(8);
        for (socket, end) in network.ends.iter_mut().zip(&plan.ends) {
            socket.reluctance = end.reluctance;
            socket.send_buffer = end.send_buffer;
            socket.receive_buffer = end.receive_buffer;
        }
        let network = Rc::new(RefCell::new(network));
        let host = |side: usize| Host::new(Socket { network: network.clone(), side }, &plan.ends[side]);
        let mut world = Self {
            hosts: [0, 1].map(host),
            ledger: Ledger::default(),
            network,
            threads: plan.ends.each_ref().map(|end| end.threads.iter().map(|script| Thread::new(script)).collect()),
            hardware: Hardware {
                medium: plan.kind,
                cards: plan.cards,
                client_seals_second: plan.client_seals_second,
                ring_sizes: plan.ends.each_ref().map(|end| end.policy.ring_size),
            },
            cables: Vec::new(),
            empty_requests: 0,
            longest_hold: Duration::ZERO,
            held_since: [None; 2],
            relays: Vec::new(),
            relays_next: false,
            is_relayed: false,
            has_lane_failed: false,
            has_survivor: [false; 2],
            cut_until: Instant::default(),
            lane_delayed_until: Instant::default(),
            faults: plan.faults.iter().copied().collect(),
            speeds: std::array::from_fn(|_| random.pick(&[1, 8, 8, 40])),
            probes: random.one_in(3),
            random,
        };
        for (account, end) in world.ledger.accounts.iter_mut().zip(&plan.ends) {
            account.lacks_lane = end.policy.start == Start::Required && !end.is_plain;
        }
        let mut actions = Vec::new();
        assert!((0..MOST_STEPS).any(|_| !world.step(&mut actions)), "the run never comes to rest");
        assert!(world.hosts.iter().all(|host| host.stage == Stage::Gone) || world.is_broken_by_relay(), "deadlock");
        world
    }

    /// An impostor's device acknowledges an end's news in the peer's place. So that end can stop expecting a seal which
    /// the peer still writes. This breaks the connection, which an impostor is allowed to do.
    fn is_broken_by_relay(&self) -> bool {
        let is_unawares = |side: usize| {
            let ours = &self.hosts[side].stream;
            let theirs = &self.hosts[1 - side].stream;
            let has_stopped_expecting =
                ours.session.ours.flags.contains(Flags::LEFT) && ours.input.path == Receiving::Tcp;
            let has_missed_seal =
                theirs.session.ours.flags.contains(Flags::SEALED) && !theirs.session.ours.flags.contains(Flags::LIVE);
            has_stopped_expecting && !ours.session.theirs.flags.is_empty() && has_missed_seal
        };
        self.hardware.medium == Medium::Rdma && self.is_relayed && (0..2).any(is_unawares)
    }

    fn now(&self) -> Instant {
        self.network.borrow().now
    }

    /// Returns false once nothing can happen any more.
    fn step(&mut self, actions: &mut Vec<Action>) -> bool {
        if self.is_broken_by_relay() {
            return false;
        }
        self.network.borrow_mut().calls = 0;
        self.strike_due_faults();
        self.relays.retain_mut(Relay::pass_on);
        actions.clear();
        self.list_actions(actions);
        let now = if actions.is_empty() {
            self.probe_sleepers();
            match self.list_actions(actions) {
                _ if !actions.is_empty() => self.now(),
                Some(next) => {
                    self.check_waits();
                    next
                }
                None => return false,
            }
        } else {
            let mut ticket = self.random.below(actions.iter().map(|action| self.speeds[action.actor()]).sum());
            let chosen = actions
                .iter()
                .find(|action| ticket.checked_sub(self.speeds[action.actor()]).map(|rest| ticket = rest).is_none());
            self.perform(*chosen.expect("the ticket is one of theirs"));
            self.now() + STEP
        };
        self.network.borrow_mut().now = now;
        self.cables.iter().for_each(|cable| cable.wire().now = now);
        true
    }

    /// Lists what can happen now, and returns when something else can.
    fn list_actions(&mut self, actions: &mut Vec<Action>) -> Option<Instant> {
        let now = self.now();
        let network = self.network.borrow();
        let mut next = None;
        let mut is_due = |time: Instant| {
            next = Instant::earliest([next, Some(time).filter(|&time| time > now)]);
            time <= now
        };
        if let Some(&(Cue::At(time), ..)) = self.faults.front() {
            is_due(Instant::default() + time);
        }
        let connected = network.connected;
        actions.extend((!connected).then_some(Action::Connect));
        let has_segment = |&side: &usize| network.has_segment(side) && is_due(network.ends[side].delayed_until);
        actions.extend((0..2).filter(has_segment).map(Action::Segment));
        drop(network);
        let is_whole = is_due(self.cut_until);
        let is_prompt = is_due(self.lane_delayed_until);
        let counts =
            self.cables.iter().flat_map(|cable| cable.wire().ports.each_ref().map(|port| port.pair.empty_requests));
        self.empty_requests = counts.fold(self.empty_requests, u32::max);
        self.cables.retain(|cable| !cable.wire().is_abandoned());
        for (index, cable) in self.cables.iter().enumerate() {
            let mut wire = cable.wire();
            wire.is_cut = !is_whole;
            let time_out = wire.moves(|next| actions.extend(is_prompt.then_some(Action::Packet(index, next))));
            time_out.map(&mut is_due);
        }
        let mut seekers = 0;
        for (side, host) in self.hosts.iter().enumerate() {
            // The server has no socket until the handshake is over.
            let is_running = host.stage != Stage::Gone && is_due(host.stopped_until) && (connected || side == 0);
            if !is_running {
                continue;
            }
            seekers += usize::from(host.needs.seeking && host.found.is_none());
            host.timer.map(&mut is_due);
            actions.extend(host.events(now).map(|event| Action::Serve(side, event)));
            for (index, thread) in self.threads[side].iter().enumerate() {
                thread.until.map(&mut is_due);
                actions.extend(thread.can_run(host, now).then_some(Action::Run(side, index)));
            }
            let can_close = connected && host.stage != Stage::Closing;
            actions
                .extend((can_close && self.threads[side].iter().all(Thread::is_done)).then_some(Action::Close(side)));
        }
        actions.extend((seekers == 2 && is_whole && is_prompt).then_some(Action::Meet));
        next
    }

    fn perform(&mut self, action: Action) {
        trace!("{:?} {action:?}", self.now().since(Instant::default()));
        match action {
            Action::Connect => self.network.borrow_mut().connected = true,
            Action::Segment(side) => self.network.borrow_mut().deliver(side),
            Action::Packet(index, chosen) => self.cables[index].wire().make(chosen),
            Action::Meet => self.meet(),
            Action::Serve(side, event) => self.hosts[side].handle(event),
            Action::Run(side, _)
                if !self.network.borrow().connected && self.threads[side].iter().any(Thread::shuts) =>
            {
                self.network.borrow_mut().connected = true;
            }
            Action::Run(side, index) => {
                self.threads[side][index].step(&mut self.hosts[side], &mut self.ledger, &mut self.random);
            }
            Action::Close(side) => {
                self.note_exit(side);
                self.hosts[side].close();
            }
        }
        if let Action::Serve(side, _) | Action::Run(side, _) | Action::Close(side) = action {
            self.audit(side);
        }
    }

    fn audit(&mut self, side: usize) {
        let host = &self.hosts[side];
        trace!("        [{side}] {host}");
        host.check_counts(&self.ledger);
        let since = self.held_since[side].unwrap_or(self.now());
        self.longest_hold = self.longest_hold.max(self.now().since(since));
        self.held_since[side] =
            (host.stream.output.is_holding() && !host.stream.output.spool.is_empty()).then_some(since);
        self.ledger.may_hang_up |= host.shows_stray_reset || host.socket.end().is_refilled;
        // Nothing can put a dead peer's bytes in front of those of its survivor, for another holder.
        self.ledger.may_reset |= host.socket.end().is_refilled && self.has_survivor[1 - side];
        self.ledger.accounts[side].lacks_lane &= !host.stream.is_live();
    }

    fn note_exit(&mut self, side: usize) {
        let account = &mut self.ledger.accounts[side];
        account.ended = true;
        account.deaf = true;
    }

    fn meet(&mut self) {
        self.is_relayed = std::mem::take(&mut self.relays_next);
        let found = if self.is_relayed {
            let (relay, found) = Relay::new(self.hardware, self.now());
            self.relays.push(relay);
            self.cables.extend(found.iter().map(|found| found.0.clone()));
            found
        } else {
            let (cable, lanes) = Cable::connect(self.hardware, self.now(), false);
            self.cables.push(cable.clone());
            lanes.map(|lane| (cable.clone(), lane))
        };
        for (host, found) in self.hosts.iter_mut().zip(found) {
            host.found = Some(found);
        }
    }

    /// All is quiet, so no thread, the background one included, may be asleep on something that has come about.
    fn probe_sleepers(&mut self) {
        let now = self.now();
        for (host, threads) in self.hosts.iter_mut().zip(&self.threads) {
            if self.probes && host.stage != Stage::Gone && host.stopped_until <= now {
                host.check_idle();
                for wanted in threads.iter().filter_map(Thread::awaited) {
                    assert!(!host.poll(&mut self.ledger, wanted).intersects(wanted), "a lost wake-up");
                }
            }
        }
    }

    /// With a failed lane, leaving needs the peer's marker.
    fn check_waits(&self) {
        let now = self.now();
        let network = self.network.borrow();
        let is_prompt = network.ends.iter().all(|end| end.delayed_until <= now) && self.lane_delayed_until <= now;
        for side in (0..2).filter(|_| is_prompt && !self.has_lane_failed) {
            if self.hosts[side].stopped_until <= now && self.hosts[1 - side].stopped_until > now {
                check_independence(&self.hosts[side]);
            }
        }
    }

    fn strike_due_faults(&mut self) {
        let now = self.now();
        while let Some((cue, side, fault)) = self.faults.front_mut() {
            let is_due = match cue {
                Cue::At(time) => now >= Instant::default() + *time,
                _ if !self.network.borrow().connected => false,
                Cue::Steps(steps) => steps.checked_sub(1).map(|rest| *steps = rest).is_none(),
                Cue::Offer => self.hosts[*side].stream.loans.offer == Offer::Open,
                Cue::Notice => self.hosts[*side].stream.output.parting().and_then(Parting::deadline).is_some(),
                Cue::Lane => self.hosts[*side].cable.is_some(),
                Cue::Live => self.hosts.iter().all(|host| host.stream.is_live()),
            };
            let side = *side;
            let fault = *fault;
            if !is_due {
                return;
            }
            self.faults.pop_front();
            trace!("{:?} {fault:?} at {side}", self.now().since(Instant::default()));
            self.relays.retain_mut(Relay::pass_on);
            self.strike(side, fault);
            self.audit(side);
        }
    }

    fn strike(&mut self, side: usize, fault: Fault) {
        let now = self.now();
        if matches!(fault, Fault::Kill | Fault::KillOwner) && self.is_last_with_lane(side, fault) {
            return;
        }
        let host = &mut self.hosts[side];
        let can_act = host.is_driven() && host.stopped_until <= now;
        self.has_lane_failed |= matches!(
            fault,
            Fault::Cut(_) | Fault::Unplug | Fault::Corrupt | Fault::Relay | Fault::Kill | Fault::KillOwner
        );
        match fault {
            Fault::Cut(span) => self.cut_until = now + span,
            Fault::Unplug => host.cable.iter().for_each(|cable| cable.wire().unplug(side)),
            Fault::Repeat if self.hardware.cards[1 - side].is_soft_roce() => {
                host.cable.iter().for_each(|cable| cable.wire().repeat(side))
            }
            Fault::Repeat => {}
            Fault::Corrupt if can_act => {
                self.ledger.may_reset |= host.cable.as_ref().map(|cable| cable.wire().corrupt(side)).is_some();
                host.answer_bell();
            }
            Fault::Bypass => host.bypasses = true,
            Fault::Relay => self.relays_next = true,
            Fault::FailSearch(reason) if can_act => {
                host.call(|stream, kernel| stream.handle_search_result(kernel, Err(reason)))
            }
            Fault::DelayTcp(span) => host.socket.end().delayed_until = now + span,
            Fault::DelayLane(span) => self.lane_delayed_until = now + span,
            Fault::HandBack(reason) if can_act => host.call(|stream, kernel| stream.hand_back(kernel, reason)),
            Fault::Drain if can_act => host.call(|stream, kernel| stream.drain(kernel)),
            Fault::Resume if can_act => host.call(|stream, _| stream.search.resume()),
            Fault::Release(heir, reason) if can_act => host.release(heir, reason),
            Fault::Stop(span) => host.stopped_until = now + span,
            Fault::Kill if host.stage != Stage::Gone => {
                self.ledger.may_reset |= self.kill_may_reset(side);
                // A seal that it has not read draws a reset.
                self.ledger.may_hang_up |= self.hosts[side].stream.input.path == Receiving::Expecting;
                self.note_exit(side);
                self.hosts[side].kill();
            }
            Fault::KillOwner
                if can_act
                    && host.stage == Stage::Driven
                    && host.has_other_holders
                    && !host.stream.loans.are_open() =>
            {
                self.has_survivor[side] = true;
                self.ledger.may_reset |= host.pass_to_survivor();
            }
            _ => {}
        }
    }

    /// Whether the owner at the other end has died, and only this one is left with bytes that a survivor needs. Its
    /// death too would take the lane's memory with it, and leave no sign of that.
    fn is_last_with_lane(&self, side: usize, fault: Fault) -> bool {
        let has_reader = self.has_survivor[1 - side] || matches!(fault, Fault::KillOwner);
        let is_alone = self.hosts[side].cable.as_ref().is_some_and(|cable| cable.wire().ports[1 - side].is_dropped);
        self.hardware.medium == Medium::Shm && has_reader && is_alone
    }

    /// On shm that takes bytes which neither the kernel nor the ring had room for, or first bytes that wait for a lane.
    /// On rdma it takes bytes that are not known to have arrived, or a record that is unread or crosses the death.
    fn kill_may_reset(&self, side: usize) -> bool {
        let victim = &self.hosts[side].stream;
        let peer = &self.hosts[1 - side].stream;
        let has_record = match self.hardware.medium {
            Medium::Shm => {
                (victim.input.path == Receiving::Expecting
                    && (self.hosts[side].has_other_holders
                        || !victim.switch.is_under_way()
                        || (!peer.switch.is_under_way() && peer.tcp.unread_seal.is_none())
                        || self.network.borrow().ends[side].has_unsent()))
                    || matches!(victim.input.path, Receiving::Skipping(1..))
            }
            Medium::Rdma => victim.input.path != Receiving::Tcp || !peer.is_off_lane(),
        };
        self.hosts[side].socket.end().abortive || has_record
    }
}
