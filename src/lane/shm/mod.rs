//! A lane between two processes on one host: rings in a sealed memory file, and a unix socket for a bell.
//!
//! An empty ring starts again at its beginning, so small messages touch only 4 KiB of it. A long write goes in steps,
//! so that both ends copy at once.

mod footprint;
mod memory;
mod pace;
mod protocol;
pub mod spare;
mod stores;

use footprint::Direction;
pub use footprint::has_room_for_lane;
pub use memory::{Ends, Memory};
use protocol::{Bell, Protocol};
use spare::Channel;

use super::ring::Ring;
use super::{Kind, Lane, Leftover, Traits, WakeFor};
use crate::lane::{ShortRead, ShortWrite};
use crate::sys::buffers::{Piece, Readable, Sink, Source, Writable};
use crate::sys::fd::Fd;
use crate::sys::poll::{self, Events};
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, net};
use crate::wire::shm::{WAITS_FOR_DATA, WAITS_FOR_ROOM};
use crate::wire::{Flags, Status};

pub static KIND: Kind =
    Kind { name: "shm", fabric: None, fails_silently: false, is_immediate: true, has_zcopy: false, pins_memory: false };

const STEP: usize = 32 << 10;
const FRONT: usize = 4 << 10;
/// A short write prefetches the cache line this far ahead. Otherwise a later write would wait to take that line back
/// from the reader. With a distance of 1 KiB, sends between distant cores are a third as fast.
const WRITE_AHEAD: u64 = 256;

pub struct Shm {
    protocol: Protocol<'static, PrivateFd, STEP, FRONT>,
    outgoing: Ring,
    incoming: Ring,
    pace: pace::Pace,
    traits: Traits,
    has_hung_up: bool,
    memory: Memory,
    channel: Option<Channel>,
}

impl Bell for PrivateFd {
    fn ring(&self) {
        // A full socket is readable already, and a closed one shows in `clear_bell`.
        let _ = net::send(self.get(), &[0]);
    }
}

impl Shm {
    /// The sides of the header. The server dials, and the client listens.
    pub const SERVER: usize = 0;
    pub const CLIENT: usize = 1;

    /// With a `channel`, the memory is kept for another connection afterwards.
    #[allow(unsafe_code, reason = "the header and the rings lie in shared memory")]
    pub fn on(memory: Memory, bell: PrivateFd, channel: Option<Channel>) -> Self {
        let Ends { side, identity, seals_second, peer, .. } = memory.ends;
        // SAFETY: neither the header nor the rings outlive the memory beside them.
        let (header, outgoing, incoming) =
            unsafe { (&*std::ptr::from_ref(memory.header()), memory.ring(side), memory.ring(1 - side)) };
        let traits = Traits {
            kind: &KIND,
            capacity: outgoing.size(),
            identity,
            peer_identity: identity,
            seals_second,
            peer_process: Some(peer),
        };
        Self {
            protocol: Protocol::new(header, side, outgoing.size(), traits.low_water(), bell),
            outgoing,
            incoming,
            pace: Default::default(),
            traits,
            has_hung_up: false,
            memory,
            channel,
        }
    }
}

impl Lane for Shm {
    fn traits(&self) -> Traits {
        self.traits
    }

    fn refresh(&mut self) -> Flags {
        self.protocol.peer_flags() | self.protocol.fault
    }

    fn peer_status(&self) -> Status {
        self.protocol.peer_status()
    }

    fn publish(&mut self, status: Status) {
        self.protocol.publish(status);
        // A hang-up follows this.
        if !status.flags.contains(Flags::LEFT) {
            self.protocol.ring_bell();
        }
    }

    fn has_both_ends(&self) -> bool {
        self.memory.ends.are_in_one_process
    }

    fn retire(self: Box<Self>) {
        let Self { protocol, memory, channel, .. } = *self;
        let is_sound = !protocol.fault.contains(Flags::BROKEN) && !memory.footprint.is_over();
        drop(protocol);
        if let Some(channel) = channel.filter(|_| is_sound) {
            spare::keep(memory, channel);
        }
    }

    fn hang_up(&mut self) {
        if !std::mem::replace(&mut self.has_hung_up, true) {
            let _ = net::shutdown(self.bell(), libc::SHUT_WR);
        }
    }

    fn write(&mut self, from: &mut Source) -> usize {
        self.protocol.write(from.remaining(), |position, count| {
            self.memory.footprint.extend(Direction::Out, position + count as u64);
            self.memory.stores.put(&self.outgoing, position, from, count)
        })
    }

    fn write_short(&mut self, message: Piece<Readable>, unwelcome: Flags) -> ShortWrite {
        let is_easy =
            message.size() < STEP && !self.refresh().intersects(unwelcome) && self.protocol.has_room(message.size());
        let put = |position: u64, _| {
            let is_put = self.outgoing.put_piece(position, message);
            self.outgoing.prepare_write(position.wrapping_add(WRITE_AHEAD));
            is_put
        };
        if !is_easy || self.protocol.write(message.size(), put) == 0 {
            ShortWrite::NotTried
        } else if !self.memory.footprint.extend(Direction::Out, self.protocol.position(self.protocol.offsets().0))
            || self.protocol.peer_flags().contains(Flags::LEFT)
        {
            ShortWrite::Last
        } else {
            ShortWrite::Done
        }
    }

    fn read_short(&mut self, into: Piece<Writable>, unwelcome: Flags) -> ShortRead {
        let count = if self.refresh().intersects(unwelcome) { 0 } else { self.protocol.readable(into.size()) };
        let position = self.protocol.unread_position();
        if !(1..STEP).contains(&count)
            || !self.memory.footprint.covers(Direction::In, position.wrapping_add(count as u64))
            || !self.incoming.get_piece(position, into, count)
        {
            return ShortRead::default();
        }
        self.protocol.consume(count);
        if self.protocol.peer_flags().intersects(unwelcome) {
            return ShortRead { count, is_last: true, ..ShortRead::default() };
        } else if count == self.pace.found {
            return ShortRead { count, ..ShortRead::default() };
        }
        ShortRead {
            count,
            pause_until: self.pace.note(count, self.protocol.offsets().0, self.protocol.available() == 0),
            is_last: false,
        }
    }

    fn write_from_pipe(&mut self, pipe: Fd, len: usize) -> usize {
        if !self.protocol.has_room(len) {
            return 0;
        }
        // The first step puts them all.
        let mut is_put = false;
        self.protocol.write(len, |position, _| {
            self.memory.footprint.extend(Direction::Out, position + if is_put { 0 } else { len as u64 });
            is_put = is_put || self.outgoing.put_from_pipe(position, pipe, len);
            is_put
        })
    }

    fn peek_into_pipe(&mut self, pipe: Fd, len: usize) -> usize {
        let count = self.protocol.readable(len);
        if count == 0 { 0 } else { self.incoming.get_into_pipe(self.protocol.unread_position(), pipe, count) }
    }

    fn is_silent(&mut self, unwelcome: Flags) -> bool {
        // The message's first line then travels together with its offset, and not after it.
        self.incoming.prepare_read(self.protocol.unread_position());
        self.protocol.readable(1) == 0 && !self.refresh().intersects(unwelcome)
    }

    fn limit(&mut self, limit: usize) {
        self.protocol.window = limit.min(self.outgoing.size());
    }

    fn is_writable(&mut self) -> bool {
        self.protocol.is_writable()
    }

    fn unconsumed(&mut self) -> (u64, usize) {
        self.protocol.unconsumed()
    }

    fn recall(&mut self, to: &mut Vec<u8>) -> u64 {
        let (offset, held) = self.protocol.resendable();
        self.outgoing.append_to(self.protocol.position(offset), to, held);
        offset
    }

    fn peer_resends_from(&mut self) -> u64 {
        self.protocol.peer_resends_from()
    }

    #[allow(unsafe_code, reason = "the leftover stays in the ring")]
    fn take_unread(&mut self) -> Option<Leftover> {
        let (_, count) = self.protocol.unread();
        // SAFETY: the ring lies in that mapping.
        Some(unsafe { Leftover::in_ring(&self.incoming, &self.memory.mapping, self.protocol.unread_position(), count) })
    }

    fn has_failed(&mut self) -> bool {
        if !poll::now(self.bell(), Events::RDHUP).is_empty() {
            self.protocol.fault |= Flags::DOWN;
        }
        self.protocol.fault.contains(Flags::DOWN)
    }

    fn read(&mut self, into: &mut Sink, peek: bool) -> usize {
        self.protocol.read(into.remaining(), peek, |position, count| {
            self.memory.footprint.extend(Direction::In, position.saturating_add(count as u64));
            self.incoming.get(position, into, count)
        })
    }

    fn unread(&mut self) -> (u64, usize) {
        self.protocol.unread()
    }

    fn is_over_budget(&self) -> bool {
        self.memory.footprint.is_over()
    }

    fn bell(&self) -> Fd {
        self.protocol.bell.get()
    }

    fn arm(&mut self, interest: WakeFor) {
        let data = if interest.data { WAITS_FOR_DATA } else { 0 };
        let room = if interest.room { WAITS_FOR_ROOM } else { 0 };
        self.protocol.arm(data | room);
    }

    fn clear_bell(&mut self) {
        match net::receive(self.bell(), &mut [0; 256]) {
            Ok(1..) | Err(Errno::AGAIN) => {}
            Ok(0) | Err(_) => self.protocol.fault |= Flags::DOWN,
        }
    }
}
