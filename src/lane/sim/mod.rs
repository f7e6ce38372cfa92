//! Lanes for the simulator. Nothing moves, and nothing fails, until whoever holds the [`Cable`] says so.

mod delayed;
mod immediate;
mod zcopy;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use delayed::Move;

use super::{Lane, Traits, rdma, shm};
use crate::sys::clock::Instant;
use crate::wire::{Flags, Status};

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
    const RAISED: Self = Self { level: true, edge: true };
}

/// One end's part of a lane.
#[derive(Default)]
pub struct Port {
    pub bell: Signal,
    pub alarm: Signal,
    pub fault: Flags,
    /// Every byte that the end has put in its ring.
    pub written: Vec<u8>,
    /// Whether the end's process is stopped, and so cannot help a transfer along.
    pub frozen: bool,
    pub dropped: bool,
    /// How many of its requests only asked for a completion.
    pub empty_requests: u32,
    consumed: usize,
    /// Immediate lanes only: the end's status, and what it wants its bell rung for.
    status: Status,
    waits: u32,
    bell_has_bytes: bool,
    /// Delayed lanes only.
    queues: delayed::Queues,
    transfers: zcopy::Transfers,
}

pub struct Wire {
    pub ports: [Port; 2],
    pub now: Instant,
    /// While set, a delayed lane carries nothing.
    pub cut: bool,
    kind: Medium,
    capacity: usize,
}

impl Wire {
    /// Whether both ends have let go.
    pub fn is_abandoned(&self) -> bool {
        self.ports.iter().all(|port| port.dropped)
    }

    /// The device goes away under one end.
    pub fn unplug(&mut self, side: usize) {
        if self.kind == Medium::Rdma {
            self.ports[side].alarm = Signal::RAISED;
        }
    }
}

/// One end of a lane, with its cable.
pub type Plug = (Cable, Box<dyn Lane>);

/// The simulator's handle on a lane.
#[derive(Clone)]
pub struct Cable(Arc<Mutex<Wire>>);

impl Cable {
    /// Makes a lane, and its two ends. If it is `relayed`, each end really talks to someone in between.
    pub fn connect(kind: Medium, capacity: usize, relayed: bool) -> (Self, [Box<dyn Lane>; 2]) {
        const RELAY: u64 = 2;
        let wire = Wire { ports: Default::default(), now: Instant::default(), cut: false, kind, capacity };
        let cable = Self(Arc::new(Mutex::new(wire)));
        let ends = [0, 1].map(|side| -> Box<dyn Lane> {
            let peer_identity = if relayed { RELAY } else { 1 - side as u64 };
            let (cable, traits) = (
                cable.clone(),
                Traits {
                    kind: if kind == Medium::Shm { &shm::KIND } else { &rdma::KIND },
                    capacity,
                    identity: side as u64,
                    peer_identity,
                },
            );
            match kind {
                Medium::Shm => Box::new(immediate::Immediate { cable, side, traits }),
                Medium::Rdma => Box::new(delayed::Delayed { cable, side, traits }),
            }
        });
        (cable, ends)
    }

    pub fn wire(&self) -> MutexGuard<'_, Wire> {
        // The ends still drop while a failed check unwinds.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
