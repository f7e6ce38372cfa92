//! Two RC queue pairs and the network between them. A request touches memory only when it is carried out, as on a card.
//!
//! On iWARP a request completes when it leaves. It arrives later, even after a cut or after its sender has stopped, and
//! nothing times out.

#![allow(unsafe_code, reason = "reads and writes registered memory")]

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use super::cable::{Medium, Port, Signal, Wire};
use crate::device::{Access, BATCH, Completion, WorkRequest};
use crate::sys::clock::Instant;

const RETRY_LIMIT: Duration = Duration::from_millis(500);

pub enum Job {
    /// An inline request has its bytes already.
    Transfer {
        request: WorkRequest,
        inline: Option<Vec<u8>>,
    },
    Bind {
        key: u32,
        region: u32,
        range: Range<usize>,
    },
    Invalidate {
        key: u32,
    },
}

#[derive(Default)]
pub struct QueuePair {
    /// Regions and bound windows.
    pub keys: BTreeMap<u32, (Range<usize>, Access)>,
    /// Each with its key.
    pub receives: VecDeque<(Range<usize>, u32)>,
    pub is_armed: bool,
    /// How many of its requests only asked for a completion.
    pub empty_requests: u32,
    last_key: u32,
    /// Jobs that are not carried out yet, each with its id if it is signalled.
    jobs: VecDeque<(Job, Option<u64>)>,
    /// Signalled jobs whose acknowledgement is on its way.
    unacknowledged: VecDeque<u64>,
    /// On iWARP, the requests that have left, each with its bytes.
    in_flight: VecDeque<(WorkRequest, Vec<u8>)>,
    /// On iWARP, the reads that have left and have no answer, each followed by the signalled jobs that complete behind it.
    unanswered: VecDeque<(u64, Vec<u64>)>,
    /// For each place in the send queue, whether its request is signalled. A completion that is polled frees them.
    occupants: VecDeque<bool>,
    completions: VecDeque<Completion>,
    /// The last request with immediate data, and its bytes.
    latest: Option<(WorkRequest, Vec<u8>)>,
    /// Whether a repeat has taken a receive, so that an honest request may have to wait for one.
    has_had_repeat: bool,
    fails_at: Option<Instant>,
    has_failed: bool,
}

impl QueuePair {
    pub fn new_key(&mut self) -> u32 {
        self.last_key += 1;
        self.last_key
    }

    pub fn allows(&self, key: u32, range: &Range<usize>, needed: Access) -> bool {
        self.keys.get(&key).is_some_and(|(whole, access)| {
            whole.start <= range.start
                && range.end <= whole.end
                && (needed == Access::Read
                    || needed == *access
                    || (needed, *access) == (Access::RemoteWrite, Access::Remote))
        })
    }

    /// # Safety
    /// The request's memory is readable.
    pub unsafe fn read(request: &WorkRequest) -> Vec<u8> {
        // SAFETY: the request's memory is readable for its whole length.
        unsafe { std::slice::from_raw_parts(request.start as *const u8, request.len as usize) }.to_vec()
    }

    fn bytes_of(&self, request: &WorkRequest, inline: Option<Vec<u8>>) -> Vec<u8> {
        let range = request.start..request.start + request.len as usize;
        assert!(
            inline.is_some() || self.allows(request.local_key, &range, Access::Read),
            "a read of unregistered memory"
        );
        // SAFETY: the lane has registered the memory, and so promised that it is readable.
        inline.unwrap_or_else(|| unsafe { Self::read(request) })
    }

    pub fn take_completions(&mut self) -> Vec<Completion> {
        let batch: Vec<_> = self.completions.drain(..self.completions.len().min(BATCH)).collect();
        for completion in &batch {
            while matches!(completion, Completion::Sent { .. }) && self.occupants.pop_front() == Some(false) {}
        }
        batch
    }
}

impl Port {
    pub fn post(&mut self, id: u64, is_signalled: bool, job: Job, depth: u32) {
        if let Job::Transfer { request: WorkRequest { len, remote: Some(_), immediate, is_read: false, .. }, .. } = job
        {
            self.has_sent_payload |= len != 0;
            self.pair.empty_requests += u32::from(len == 0 && immediate.is_none());
        }
        assert!(self.pair.occupants.len() < depth as usize, "the send queue overflows");
        self.pair.occupants.push_back(is_signalled);
        self.pair.jobs.push_back((job, is_signalled.then_some(id)));
    }

    pub fn complete(&mut self, completion: Completion) {
        self.pair.completions.push_back(completion);
        if std::mem::take(&mut self.pair.is_armed) {
            self.bell = Signal::RAISED;
        }
    }

    /// The receives that are flushed ring the bell.
    pub fn fail(&mut self) {
        self.pair.has_failed = true;
        self.complete(Completion::Failed);
    }

    /// Takes a request from the peer.
    fn accept(&mut self, request: &WorkRequest, bytes: &[u8]) {
        let takes_receive = request.immediate.is_some() || request.remote.is_none();
        let receive = takes_receive.then(|| self.pair.receives.pop_front().expect("a request without credit"));
        let is_writable = |(range, key): &(Range<usize>, u32)| {
            [Access::LocalWrite, Access::Windows].into_iter().any(|access| self.pair.allows(*key, range, access))
        };
        assert!(receive.as_ref().is_none_or(is_writable), "a receive outside its region");
        let (start, len) = match (request.remote, receive.map(|receive| receive.0)) {
            (Some((address, key)), _) => {
                let range = address as usize..address as usize + bytes.len();
                assert!(
                    range.is_empty() || self.pair.allows(key, &range, Access::RemoteWrite),
                    "a write without access"
                );
                (range.start, request.len)
            }
            (None, receive) => {
                (receive.filter(|slot| slot.len() >= bytes.len()).expect("a send has a slot").start, request.len)
            }
        };
        // SAFETY: the lane has registered the memory, and so promised that it is writable.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), start as *mut u8, bytes.len()) };
        if takes_receive {
            self.complete(Completion::Arrived { len, immediate: request.immediate });
        }
    }
}

/// Something that the network can do next, for one side.
#[derive(Clone, Copy, Debug)]
pub enum Move {
    /// Only on iWARP, where a request leaves before it is delivered.
    Transmit(usize),
    Deliver(usize),
    Acknowledge(usize),
    Disconnect(usize),
    TimeOut(usize),
}

impl Wire {
    /// Lists what can happen now, and returns when that may change by itself.
    pub fn moves(&mut self, mut list: impl FnMut(Move)) -> Option<Instant> {
        if self.medium == Medium::Rdma && self.is_iwarp {
            (0..2).flat_map(|side| self.plain_moves(side)).for_each(list);
            return None;
        }
        for side in (0..2).filter(|_| self.medium == Medium::Rdma) {
            let peer_has_failed = self.ports[1 - side].pair.has_failed;
            let peer_is_dropped = self.ports[1 - side].is_dropped;
            let peer = &self.ports[1 - side].pair;
            let is_peer_ready = !(peer_has_failed || (peer.has_had_repeat && peer.receives.is_empty()));
            let Port { pair, alarm, is_dropped, .. } = &mut self.ports[side];
            let has_job = !pair.jobs.is_empty();
            let awaits_answer = !pair.unacknowledged.is_empty();
            let is_connected = !self.is_cut && !pair.has_failed;
            let can_deliver = has_job && is_connected && is_peer_ready;
            let can_acknowledge = awaits_answer && is_connected;
            let is_stuck = (has_job || awaits_answer) && !pair.has_failed && !can_deliver && !can_acknowledge;
            pair.fails_at = is_stuck.then(|| pair.fails_at.unwrap_or(self.now + RETRY_LIMIT));
            let moves = [
                (can_deliver, Move::Deliver(side)),
                (can_acknowledge, Move::Acknowledge(side)),
                (peer_is_dropped && !*is_dropped && !alarm.level && !self.is_cut, Move::Disconnect(side)),
                (pair.fails_at.is_some_and(|time| time <= self.now), Move::TimeOut(side)),
            ];
            moves.into_iter().filter(|possible| possible.0).for_each(|possible| list(possible.1));
        }
        Instant::earliest([self.ports[0].pair.fails_at, self.ports[1].pair.fails_at])
    }

    fn plain_moves(&self, side: usize) -> impl Iterator<Item = Move> {
        let Port { pair, alarm, is_dropped, .. } = &self.ports[side];
        let peer = &self.ports[1 - side].pair;
        let has_answer = !pair.unacknowledged.is_empty();
        // A stopped queue pair ends its connection, behind all that has left. It may not have answered a read.
        let has_ended = peer.has_failed && peer.in_flight.is_empty() && !self.is_cut;
        let moves = [
            (!pair.jobs.is_empty() && !pair.has_failed, Move::Transmit(side)),
            (!pair.in_flight.is_empty() && !self.is_cut, Move::Deliver(side)),
            (has_answer && !self.is_cut, Move::Acknowledge(side)),
            (has_ended && !pair.has_failed, Move::TimeOut(side)),
            (has_ended && !is_dropped && !alarm.level, Move::Disconnect(side)),
        ];
        moves.into_iter().filter(|possible| possible.0).map(|possible| possible.1)
    }

    fn make_on_iwarp(&mut self, chosen: Move, side: usize) {
        let [own, peer] = self.ports.get_disjoint_mut([side, 1 - side]).expect("the sides differ");
        match chosen {
            Move::Transmit(_) => {
                let Some((Job::Transfer { request, inline }, signalled)) = own.pair.jobs.pop_front() else {
                    panic!("iWARP has no windows")
                };
                let bytes = own.pair.bytes_of(&request, inline);
                own.pair.in_flight.push_back((request, bytes));
                match (signalled, own.pair.unanswered.back_mut()) {
                    (Some(id), _) if request.is_read => own.pair.unanswered.push_back((id, Vec::new())),
                    (Some(id), Some((_, behind))) => behind.push(id),
                    (Some(id), None) => own.complete(Completion::Sent { id }),
                    (None, _) => {}
                }
            }
            Move::Deliver(_) => match own.pair.in_flight.pop_front().expect("a request has left") {
                _ if peer.pair.has_failed => {}
                (WorkRequest { id, is_read: true, remote: Some((address, key)), .. }, _) => {
                    let byte = address as usize..address as usize + 1;
                    assert!(peer.pair.allows(key, &byte, Access::Remote), "a read without access");
                    own.pair.unacknowledged.push_back(id);
                }
                (request, bytes) => peer.accept(&request, &bytes),
            },
            _ => {
                own.pair.unacknowledged.pop_front();
                let (id, behind) = own.pair.unanswered.pop_front().expect("a read has left");
                if !own.pair.has_failed {
                    [id].into_iter().chain(behind).for_each(|id| own.complete(Completion::Sent { id }));
                }
            }
        }
    }

    pub fn make(&mut self, chosen: Move) {
        match chosen {
            Move::Transmit(side) => self.make_on_iwarp(chosen, side),
            Move::Deliver(side) | Move::Acknowledge(side) if self.is_iwarp => self.make_on_iwarp(chosen, side),
            Move::Deliver(side) => self.carry_out(side),
            Move::Acknowledge(side) => {
                let id = self.ports[side].pair.unacknowledged.pop_front().expect("an answer is on its way");
                self.ports[side].complete(Completion::Sent { id });
            }
            Move::Disconnect(side) => self.ports[side].alarm = Signal::RAISED,
            Move::TimeOut(side) => self.ports[side].fail(),
        }
    }

    /// Carries out `side`'s last request a second time, as Soft-RoCE can.
    pub fn repeat(&mut self, side: usize) {
        let [Port { pair, .. }, peer] = self.ports.get_disjoint_mut([side, 1 - side]).expect("the sides differ");
        let has_receive = !peer.pair.receives.is_empty() && !peer.pair.has_failed;
        if let Some((request, bytes)) = pair.latest.take().filter(|_| has_receive) {
            peer.accept(&request, &bytes);
            peer.pair.has_had_repeat = true;
        }
    }

    fn carry_out(&mut self, side: usize) {
        let [Port { pair, .. }, peer] = self.ports.get_disjoint_mut([side, 1 - side]).expect("the sides differ");
        let (job, signalled) = pair.jobs.pop_front().expect("a job is waiting");
        pair.unacknowledged.extend(signalled);
        match job {
            Job::Transfer { request, inline } => {
                let bytes = pair.bytes_of(&request, inline);
                peer.accept(&request, &bytes);
                pair.latest = request.immediate.map(|_| (request, bytes));
            }
            Job::Bind { key, region, range } => {
                assert!(pair.allows(region, &range, Access::Windows), "a window outside its region");
                pair.keys.insert(key, (range, Access::RemoteWrite));
            }
            Job::Invalidate { key } => assert!(pair.keys.remove(&key).is_some(), "an invalidation of no window"),
        }
    }
}
