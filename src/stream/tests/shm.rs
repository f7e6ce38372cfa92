//! A lane that behaves as shm does: the peer sees every store at once, and the rings outlive their writer.

use super::cable::{Cable, Hardware, Port, Signal};
use crate::lane::{Lane, Traits, WakeFor};
use crate::sys::buffers::{Sink, Source};
use crate::sys::fd::Fd;
use crate::wire::shm::{WAITS_FOR_DATA, WAITS_FOR_ROOM, WAITS_FOR_STATUS};
use crate::wire::{Flags, Status};

#[derive(Default)]
pub struct ShmPort {
    pub fault: Flags,
    /// Every byte that the end has put in its ring.
    written: Vec<u8>,
    consumed: usize,
    status: Status,
    /// What it wants its bell rung for.
    waits: u32,
    bell_has_bytes: bool,
    resends_from: Option<usize>,
}

struct Model {
    cable: Cable,
    side: usize,
    traits: Traits,
}

pub fn end(cable: Cable, side: usize, peer: usize, hardware: Hardware) -> Box<dyn Lane> {
    // The dialler picks the size.
    let capacity = hardware.ring_sizes[1];
    let seals_second = hardware.client_seals_second && side == 0;
    let [identity, peer_identity] = [side as u64, peer as u64];
    let traits =
        Traits { kind: &crate::lane::shm::KIND, capacity, identity, peer_identity, seals_second, peer_process: None };
    Box::new(Model { cable, side, traits })
}

impl Model {
    /// Runs `action` on this end's port and the peer's.
    fn with<T>(&self, action: impl FnOnce(&mut Port, &mut Port) -> T) -> T {
        let [first, second] = &mut self.cable.wire().ports;
        if self.side == 0 { action(first, second) } else { action(second, first) }
    }
}

fn ring_for(port: &mut Port, event: u32) {
    if port.shm.waits & event != 0 {
        port.shm.waits = 0;
        port.bell = Signal::RAISED;
    }
}

fn hang_up(port: &mut Port) {
    if !port.hang_up.level {
        port.shm.bell_has_bytes = port.bell.level;
        port.bell = Signal::RAISED;
        port.hang_up = Signal::RAISED;
    }
}

fn held<'a>(writer: &'a Port, reader: &Port) -> &'a [u8] {
    &writer.shm.written[reader.shm.consumed..]
}

impl Lane for Model {
    fn traits(&self) -> Traits {
        self.traits
    }

    fn refresh(&mut self) -> Flags {
        self.with(|ours, theirs| theirs.shm.status.flags | ours.shm.fault)
    }

    fn peer_status(&self) -> Status {
        self.with(|_, theirs| theirs.shm.status)
    }

    fn publish(&mut self, status: Status) {
        self.with(|ours, theirs| {
            ours.shm.status = status;
            if !status.flags.contains(Flags::LEFT) {
                ring_for(theirs, WAITS_FOR_STATUS);
            }
        });
    }

    fn write(&mut self, from: &mut Source) -> usize {
        self.with(|ours, theirs| {
            let room = self.traits.capacity - held(ours, theirs).len();
            let count = from.append_to(&mut ours.shm.written, room);
            if count != 0 {
                ours.has_sent_payload = true;
                ring_for(theirs, WAITS_FOR_DATA);
            }
            count
        })
    }

    fn is_writable(&mut self) -> bool {
        self.traits.capacity - self.unconsumed().1 >= self.traits.low_water()
    }

    fn unconsumed(&mut self) -> (u64, usize) {
        self.with(|ours, theirs| (theirs.shm.consumed as u64, held(ours, theirs).len()))
    }

    fn recall(&mut self, to: &mut Vec<u8>) -> u64 {
        self.with(|ours, theirs| {
            let offset = *ours.shm.resends_from.get_or_insert(theirs.shm.consumed);
            to.extend_from_slice(&ours.shm.written[offset..]);
            offset as u64
        })
    }

    fn peer_resends_from(&mut self) -> u64 {
        self.with(|ours, theirs| *theirs.shm.resends_from.get_or_insert(ours.shm.consumed) as u64)
    }

    fn hang_up(&mut self) {
        self.with(|_, theirs| hang_up(theirs));
    }

    fn has_failed(&mut self) -> bool {
        self.with(|ours, _| {
            ours.shm.fault.set(Flags::DOWN, ours.hang_up.level);
            ours.hang_up.level
        })
    }

    fn read(&mut self, into: &mut Sink, peek: bool) -> usize {
        self.with(|ours, theirs| {
            let count = into.fill(held(theirs, ours));
            if !peek && count != 0 {
                ours.shm.consumed += count;
                if self.traits.capacity - held(theirs, ours).len() >= self.traits.low_water() {
                    ring_for(theirs, WAITS_FOR_ROOM);
                }
            }
            count
        })
    }

    fn unread(&mut self) -> (u64, usize) {
        self.with(|ours, theirs| (ours.shm.consumed as u64, held(theirs, ours).len()))
    }

    fn bell(&self) -> Fd {
        Fd::NONE
    }

    fn arm(&mut self, interest: WakeFor) {
        let data = if interest.data { WAITS_FOR_DATA } else { 0 };
        let room = if interest.room { WAITS_FOR_ROOM } else { 0 };
        self.with(|ours, _| ours.shm.waits |= WAITS_FOR_STATUS | data | room);
    }

    fn clear_bell(&mut self) {
        // The bell is a stream socket, so its end shows only once the bytes before it have been read.
        self.with(|ours, _| match ours.hang_up.level {
            true if std::mem::take(&mut ours.shm.bell_has_bytes) => {}
            true => ours.shm.fault |= Flags::DOWN,
            false => ours.bell = Signal::default(),
        });
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.with(|ours, theirs| {
            ours.is_dropped = true;
            hang_up(theirs);
        });
    }
}
