//! A lane that behaves as shm does: the peer sees every store at once, and the rings outlive their writer.

use std::os::fd::RawFd;

use super::{Cable, Port, Signal};
use crate::lane::{Lane, Traits, WakeFor};
use crate::sys::buffers::{Sink, Source};
use crate::wire::shm::{WAITS_FOR_DATA, WAITS_FOR_ROOM, WAITS_FOR_STATUS};
use crate::wire::{Flags, Status};

pub(super) struct Immediate {
    pub cable: Cable,
    pub side: usize,
    pub traits: Traits,
}

impl Immediate {
    /// Runs `action` on this end's port and the peer's.
    fn with<T>(&self, action: impl FnOnce(&mut Port, &mut Port) -> T) -> T {
        let [first, second] = &mut self.cable.wire().ports;
        if self.side == 0 { action(first, second) } else { action(second, first) }
    }
}

fn ring_for(port: &mut Port, event: u32) {
    if port.waits & event != 0 {
        (port.waits, port.bell) = (0, Signal::RAISED);
    }
}

fn held<'a>(writer: &'a Port, reader: &Port) -> &'a [u8] {
    &writer.written[reader.consumed..]
}

impl Lane for Immediate {
    fn traits(&self) -> Traits {
        self.traits
    }

    fn refresh(&mut self) -> Flags {
        self.with(|ours, theirs| theirs.status.flags | ours.fault)
    }

    fn peer_status(&self) -> Status {
        self.with(|_, theirs| theirs.status)
    }

    fn publish(&mut self, status: Status) {
        self.with(|ours, theirs| {
            ours.status = status;
            ring_for(theirs, WAITS_FOR_STATUS);
        });
    }

    fn write(&mut self, from: &mut Source) -> usize {
        self.with(|ours, theirs| {
            let room = self.traits.capacity - held(ours, theirs).len();
            let count = from.append_to(&mut ours.written, room);
            if count != 0 {
                ring_for(theirs, WAITS_FOR_DATA);
            }
            count
        })
    }

    fn is_writable(&mut self) -> bool {
        self.traits.capacity - self.unconsumed().1 >= self.traits.low_water()
    }

    fn unconsumed(&mut self) -> (u64, usize) {
        self.with(|ours, theirs| (theirs.consumed as u64, held(ours, theirs).len()))
    }

    fn recall(&mut self, to: &mut Vec<u8>) -> u64 {
        self.with(|ours, theirs| to.extend_from_slice(held(ours, theirs)));
        self.unconsumed().0
    }

    fn read(&mut self, into: &mut Sink, peek: bool) -> usize {
        self.with(|ours, theirs| {
            let count = into.fill(held(theirs, ours));
            if !peek && count != 0 {
                ours.consumed += count;
                if self.traits.capacity - held(theirs, ours).len() >= self.traits.low_water() {
                    ring_for(theirs, WAITS_FOR_ROOM);
                }
            }
            count
        })
    }

    fn unread(&mut self) -> (u64, usize) {
        self.with(|ours, theirs| (ours.consumed as u64, held(theirs, ours).len()))
    }

    fn bell(&self) -> RawFd {
        -1
    }

    fn arm(&mut self, interest: WakeFor) {
        let data = if interest.data { WAITS_FOR_DATA } else { 0 };
        let room = if interest.room { WAITS_FOR_ROOM } else { 0 };
        self.with(|ours, _| ours.waits |= WAITS_FOR_STATUS | data | room);
    }

    fn drain_bell(&mut self) {
        // The bell is a stream socket, so its end shows only once the bytes before it have been read.
        self.with(|ours, theirs| match theirs.dropped {
            true if std::mem::take(&mut ours.bell_has_bytes) => {}
            true => ours.fault |= Flags::DOWN,
            false => ours.bell = Signal::default(),
        });
    }
}

impl Drop for Immediate {
    fn drop(&mut self) {
        self.with(|ours, theirs| {
            ours.dropped = true;
            theirs.bell_has_bytes = theirs.bell.level;
            theirs.bell = Signal::RAISED;
        });
    }
}
