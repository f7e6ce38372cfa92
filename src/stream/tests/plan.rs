//! What happens in one run: the settings, the programs and the faults.

use std::time::Duration;

use libc::{SHUT_RD, SHUT_RDWR, SHUT_WR};

use super::cable::Medium;
use super::device::Card;
use super::host::Heir;
use super::program::{Op, RECEIVE_ALL};
use super::random::Random;
use crate::durations::Timeouts;
use crate::stream::{Policy, Start};
use crate::wire::Reason;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The lane's network carries nothing for a while, and no rendezvous succeeds. TCP goes on.
    Cut(Duration),
    Unplug,
    /// The device carries the last request out twice.
    Repeat,
    /// The peer seems to have written nonsense on the lane.
    Corrupt,
    /// The next rendezvous leads through someone in between.
    Relay,
    /// The program's next send on plain TCP passes the hooks unseen.
    Bypass,
    FailSearch(Reason),
    DelayTcp(Duration),
    DelayLane(Duration),
    HandBack(Reason),
    Drain,
    Resume,
    Release(Heir, Reason),
    Stop(Duration),
    Kill,
    /// The process is killed, and another holder of its socket goes on with the program.
    KillOwner,
}

/// When a fault strikes, once the one before it has.
#[derive(Clone, Copy, Debug)]
pub enum Cue {
    Steps(usize),
    /// This long after the start of the run.
    At(Duration),
    /// The fault's side has an offer open.
    Offer,
    /// The fault's side has a lane, proven or not.
    Lane,
    /// Both sides are on the lane.
    Live,
    /// The fault's side has given notice, and has yet to write its marker.
    Notice,
}

#[derive(Clone, Debug)]
pub struct End {
    pub policy: Policy,
    pub is_plain: bool,
    pub has_other_holders: bool,
    pub reluctance: u32,
    pub send_buffer: usize,
    pub receive_buffer: usize,
    /// One script for each thread. The socket is closed when all are done.
    pub threads: Vec<Vec<Op>>,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub kind: Medium,
    pub cards: [Card; 2],
    pub client_seals_second: bool,
    /// The client, then the server.
    pub ends: [End; 2],
    /// Each with its side.
    pub faults: Vec<(Cue, usize, Fault)>,
}

impl Plan {
    /// Eager ends with random sizes, and with no programs and no faults.
    pub fn blank(random: &mut Random, kind: Medium) -> Self {
        let timeouts = Timeouts {
            switch: Duration::from_millis(25),
            stall: Duration::from_secs(1),
            end: Duration::from_millis(10),
        };
        let ends = [(); 2].map(|()| End {
            policy: Policy {
                start: Start::Eager,
                first_wait: Duration::from_millis(50),
                timeouts,
                timeouts_on_host: timeouts,
                handshake_timeout: Duration::from_secs(5),
                ring_size: random.pick(&[64, 128, 512]),
                switch_bytes: random.pick(&[1, 100, 500]),
                switch_calls: random.pick(&[1, 2, 6]),
                switch_age: Duration::from_millis(random.pick(&[0, 1, 100])),
            },
            has_other_holders: false,
            is_plain: false,
            reluctance: 1,
            send_buffer: random.pick(&[32, 100, 2000]),
            receive_buffer: random.pick(&[32, 100, 2000]),
            threads: vec![Vec::new()],
        });
        let cards = Card::random_pair(random);
        let client_seals_second = random.one_in(3);
        Self { kind, cards, client_seals_second, ends, faults: Vec::new() }
    }

    pub fn random(random: &mut Random) -> Self {
        let kind = random.pick(&[Medium::Shm, Medium::Rdma]);
        let starts = [(); 2].map(|()| {
            random.pick(&[Start::Lazy, Start::Lazy, Start::Alert, Start::Eager, Start::Eager, Start::Required])
        });
        let mut plan = Self::blank(random, kind);
        plan.set_starts(starts);
        plan.ends[random.below(2)].is_plain = random.one_in(30);
        for End { policy, has_other_holders, reluctance, .. } in
            plan.ends.iter_mut().filter(|end| end.policy.start != Start::Required)
        {
            policy.first_wait = Duration::from_millis(random.pick(&[1, 50, 50, 50_000]));
            policy.timeouts.stall = Duration::from_millis(random.pick(&[20, 1000]));
            policy.timeouts.end = Duration::from_micros(random.pick(&[0, 100, 10_000]));
            policy.timeouts_on_host = policy.timeouts;
            *reluctance = random.pick(&[1, 1, 1, 3]);
            *has_other_holders = random.one_in(2);
            policy.handshake_timeout = Duration::from_millis(random.pick(&[20, 5000, 5000]));
        }
        plan.add_conversation(random);
        let quitter = random.below(6);
        if let Some(end) = plan.ends.get_mut(quitter) {
            let kept = random.below(end.threads[0].len() + 1);
            end.threads[0].truncate(kept);
        }
        if random.one_in(3) {
            plan.split_threads();
        }
        for (side, end) in plan.ends.iter_mut().enumerate() {
            end.add_ending(random, side == quitter);
        }
        plan.avoid_mutual_wait();
        for _ in 0..random.below(10) {
            let cue = match random.below(8) {
                0 | 1 => Cue::Lane,
                2 if kind == Medium::Rdma && random.one_in(2) => Cue::Offer,
                2 if kind == Medium::Rdma && random.one_in(4) => Cue::Notice,
                2 => Cue::Live,
                3..=5 => Cue::Steps(random.below(8)),
                _ => Cue::Steps(random.size(100)),
            };
            plan.faults.push((cue, random.below(2), Fault::random(random)));
        }
        plan
    }

    pub fn set_starts(&mut self, starts: [Start; 2]) {
        for (End { policy, .. }, start) in self.ends.iter_mut().zip(starts) {
            policy.start = start;
            if start == Start::Required {
                policy.first_wait = policy.handshake_timeout;
            }
        }
    }

    pub fn push(&mut self, side: usize, op: Op) {
        self.ends[side].threads[0].push(op);
    }

    pub fn say(&mut self, side: usize, count: usize) {
        self.push(side, Op::Send(count));
        self.push(1 - side, Op::Receive(count));
    }

    /// The most that `side` can send over plain TCP without blocking, while its peer reads nothing.
    pub fn slack(&self, side: usize) -> usize {
        self.ends[side].send_buffer / 2 + self.ends[1 - side].receive_buffer - 32
    }

    /// Programs that cannot deadlock on plain TCP.
    fn add_conversation(&mut self, random: &mut Random) {
        for _ in 0..random.size(16) {
            let side = random.below(2);
            match random.below(8) {
                0 | 1 => self.push(side, Op::Sleep(random.milliseconds(8000))),
                2 => {
                    let counts = [0, 1].map(|side| random.size(self.slack(side)));
                    for side in 0..2 {
                        self.push(side, Op::Send(counts[side]));
                        self.push(side, Op::Receive(counts[1 - side]));
                    }
                    // Each buffer is known to be empty again before anyone leans on it.
                    self.say(side, 1);
                    self.say(1 - side, 1);
                }
                3 => (0..random.size(12)).for_each(|_| self.say(side, 1)),
                4 => {
                    self.ends[1 - side].threads[0].extend([Op::AwaitBytes].repeat(random.size(12)));
                    self.say(side, random.size(1200));
                }
                _ => self.say(side, random.size(1200)),
            }
        }
    }

    /// Gives each program a writing thread and a reading one.
    fn split_threads(&mut self) {
        for end in &mut self.ends {
            let without = |skip: fn(&Op) -> bool| end.threads[0].iter().copied().filter(|op| !skip(op)).collect();
            let writer = without(|op| matches!(op, Op::Receive(_) | Op::AwaitBytes));
            end.threads = vec![writer, without(|op| matches!(op, Op::Send(_)))];
        }
    }

    /// Someone has to end first.
    fn avoid_mutual_wait(&mut self) {
        let waits = |end: &End| {
            let ops = || end.threads.iter().flatten();
            ops().any(|&op| op == RECEIVE_ALL || op == Op::AwaitHangUp) && !ops().any(|&op| op == Op::Shutdown(SHUT_WR))
        };
        if self.ends.iter().all(waits) {
            self.ends[0].threads[0].retain(|&op| op != RECEIVE_ALL && op != Op::AwaitHangUp);
            self.ends[0].threads[0].push(Op::Shutdown(SHUT_WR));
        }
    }
}

impl End {
    fn add_ending(&mut self, random: &mut Random, quits_early: bool) {
        let reader = self.threads.len() - 1;
        let pause = Op::Sleep(random.milliseconds(8000));
        match random.below(if quits_early { 3 } else { 12 }) {
            0 => self.threads[0].push(random.pick(&[Op::Abort, Op::Shutdown(SHUT_RDWR), Op::Shutdown(SHUT_RD)])),
            1 | 3..=6 => {
                self.threads[0].push(Op::Shutdown(SHUT_WR));
                self.threads[reader].push(RECEIVE_ALL);
            }
            7 | 8 => self.threads[reader].push(RECEIVE_ALL),
            9 => self.threads[reader].extend([Op::AwaitHangUp, RECEIVE_ALL]),
            _ => {}
        }
        if random.one_in(4) {
            self.threads[0].push(pause);
        }
    }
}

impl Fault {
    fn random(random: &mut Random) -> Self {
        match random.below(28) {
            26 | 27 => Self::KillOwner,
            24 | 25 => Self::Repeat,
            0..=2 => Self::Cut(random.milliseconds(20_000)),
            3 => Self::Unplug,
            4 if random.one_in(3) => Self::Corrupt,
            4 => Self::Relay,
            5 if random.one_in(2) => Self::Bypass,
            5 => Self::FailSearch(random.pick(&[Reason::NoResources, Reason::NoRdmaDevice])),
            6..=7 => Self::DelayTcp(random.milliseconds(600)),
            8..=9 => Self::DelayLane(random.milliseconds(400)),
            10..=12 => Self::HandBack(random.pick(&[Reason::Quiesced, Reason::Idle, Reason::Stalled])),
            13 if random.one_in(2) => random.pick(&[Self::Drain, Self::Drain, Self::Resume]),
            13 => Self::HandBack(random.pick(Reason::ALL)),
            14..=15 => Self::Release(Heir::Stranger, Reason::Exec),
            16..=17 => Self::Release(Heir::Holder, Reason::Forked),
            18 if random.one_in(2) => Self::Release(Heir::Pinned, Reason::SocketOption),
            18 => Self::Release(Heir::Nobody, random.pick(&[Reason::Forked, Reason::Quiesced])),
            19..=21 => Self::Stop(random.milliseconds(20_000)),
            _ => Self::Kill,
        }
    }
}
