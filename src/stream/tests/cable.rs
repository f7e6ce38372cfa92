//! What lies between the two ends of a lane. Nothing moves, and nothing fails, until whoever holds the [`Cable`] says so.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::device::Card;
use super::fabric::QueuePair;
use super::shm::{self, ShmPort};
use crate::device::Completion;
use crate::lane::Lane;
use crate::lane::rdma::Introduction;
use crate::sys::clock::Instant;
use crate::wire::Flags;

/// Who an impostor is, as a lane sees it. The two ends are 0 and 1.
const RELAY: usize = 2;
const SETUP_TIME: Duration = Duration::from_micros(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    Shm,
    Rdma,
}

/// What a bell's or an alarm's descriptor shows to a level-triggered waiter, and to an edge-triggered one.
#[derive(Clone, Copy, Default)]
pub struct Signal {
    pub level: bool,
    pub edge: bool,
}

impl Signal {
    pub const RAISED: Self = Self { level: true, edge: true };
}

/// One end's part of a lane.
#[derive(Default)]
pub struct Port {
    pub bell: Signal,
    pub alarm: Signal,
    /// The bell's hang-up, on a lane that has no alarm.
    pub hang_up: Signal,
    pub is_dropped: bool,
    pub has_sent_payload: bool,
    pub shm: ShmPort,
    pub pair: QueuePair,
}

pub struct Wire {
    pub ports: [Port; 2],
    pub now: Instant,
    /// While set, an rdma lane carries nothing.
    pub is_cut: bool,
    pub medium: Medium,
    pub is_iwarp: bool,
}

impl Wire {
    /// Whether both ends have let go.
    pub fn is_abandoned(&self) -> bool {
        self.ports.iter().all(|port| port.is_dropped)
    }

    /// The device goes away under one end.
    pub fn unplug(&mut self, side: usize) {
        if self.medium == Medium::Rdma {
            self.ports[side].alarm = Signal::RAISED;
        }
    }

    /// The peer seems to have broken the protocol.
    pub fn corrupt(&mut self, side: usize) {
        match self.medium {
            Medium::Shm => self.ports[side].shm.fault |= Flags::BROKEN,
            Medium::Rdma => {
                self.ports[side].complete(Completion::Arrived { len: 0, immediate: self.is_iwarp.then_some(0) })
            }
        }
    }
}

/// What the lanes of one run are made of.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    pub medium: Medium,
    pub cards: [Card; 2],
    pub ring_sizes: [usize; 2],
    /// Whether the ends meet as through the shared folder, or by `rdma-networks`.
    pub client_seals_second: bool,
}

/// One end of a lane, with its cable.
pub type Plug = (Cable, Box<dyn Lane>);

/// The simulator's handle on a lane.
#[derive(Clone)]
pub struct Cable(Arc<Mutex<Wire>>);

impl Cable {
    /// Makes a lane, and its two ends. If it `is_relayed`, each end really talks to someone in between.
    pub fn connect(hardware: Hardware, now: Instant, is_relayed: bool) -> (Self, [Box<dyn Lane>; 2]) {
        let Hardware { medium, cards, ring_sizes, .. } = hardware;
        let is_iwarp = cards[0].fabric().is_iwarp();
        let cable =
            Self(Arc::new(Mutex::new(Wire { ports: Default::default(), now, is_cut: false, medium, is_iwarp })));
        let peer_of = |side: usize| if is_relayed { RELAY } else { 1 - side };
        if medium == Medium::Shm {
            let ends = [0, 1].map(|side| shm::end(cable.clone(), side, peer_of(side), hardware));
            return (cable, ends);
        }
        let ends = [0, 1].map(|side| {
            (side, cards[side].end(cable.clone(), side, ring_sizes[side], hardware.client_seals_second && side == 0))
        });
        let introductions = ends.each_ref().map(|(_, end)| end.introduction());
        let ends = ends.map(|(side, end)| {
            let peer = Introduction { number: peer_of(side) as u32, ..introductions[1 - side] };
            end.connect(peer, Arc::default(), SETUP_TIME)
        });
        (cable, ends)
    }

    pub fn wire(&self) -> MutexGuard<'_, Wire> {
        // The ends still drop while a failed check unwinds.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
