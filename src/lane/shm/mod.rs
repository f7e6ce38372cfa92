//! A lane between two processes on one host: rings in a sealed memory file, and a unix socket for a bell.
//!
//! Sleeping is Dekker's protocol. One end stores an offset and then loads `waits`; the other stores `waits` and then
//! loads the offset. All four are `SeqCst`, so at least one end sees the other's store.

mod rendezvous;

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

pub use rendezvous::start;

use super::ring::Ring;
use super::{Interest, Kind, Lane, Traits};
use crate::sys::buffers::Buffers;
use crate::sys::memory::Mapping;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, net, task};
use crate::wire::shm::{HEADER_LEN, Header, Side, WAITS_FOR_DATA, WAITS_FOR_ROOM, WAITS_FOR_STATUS};
use crate::wire::{Flags, Reason, Status};

/// A long copy is shown to the peer in steps of this size, so that both ends copy at once.
const STEP: usize = 32 << 10;

struct Shm {
    ours: &'static Side,
    theirs: &'static Side,
    outgoing: Ring,
    incoming: Ring,
    // Our own offsets, which the peer cannot change, and the last checked values of its offsets.
    written: u64,
    consumed: u64,
    peer_written: u64,
    peer_consumed: u64,
    fault: Flags,
    traits: Traits,
    bell: PrivateFd,
    _mapping: Mapping,
}

impl Shm {
    /// `side` is 0 for the dialler and 1 for the listener.
    fn new(file: RawFd, ring_size: usize, side: usize, bell: PrivateFd) -> Result<Self, Errno> {
        let mapping = Mapping::of_file(file, HEADER_LEN + 2 * ring_size)?;
        let peer: libc::ucred = net::option(bell.get(), libc::SOL_SOCKET, libc::SO_PEERCRED)?;
        // SAFETY: the header is all atomics, and neither it nor the rings outlive the mapping beside them.
        let (header, outgoing, incoming) = unsafe {
            let ring = |side| Ring::new(&mapping, HEADER_LEN + side * ring_size, ring_size);
            (&*mapping.at(0).cast::<Header>(), ring(side), ring(1 - side))
        };
        let traits = Traits {
            kind: Kind::Shm,
            capacity: ring_size,
            identity: task::effective_uid().into(),
            peer_identity: peer.uid.into(),
        };
        Ok(Self {
            ours: &header[side],
            theirs: &header[1 - side],
            outgoing,
            incoming,
            written: 0,
            consumed: 0,
            peer_written: 0,
            peer_consumed: 0,
            fault: Flags::empty(),
            traits,
            bell,
            _mapping: mapping,
        })
    }

    #[inline]
    fn held(&self) -> usize {
        (self.written - self.peer_consumed) as usize
    }

    #[inline]
    fn room(&self) -> usize {
        self.outgoing.size() - self.held()
    }

    #[inline]
    fn available(&self) -> usize {
        (self.peer_written - self.consumed) as usize
    }

    #[inline]
    fn load_peer_consumed(&mut self) {
        match self.theirs.consumed.0.load(SeqCst) {
            offset if (self.peer_consumed..=self.written).contains(&offset) => self.peer_consumed = offset,
            _ => self.fault |= Flags::BROKEN,
        }
    }

    #[inline]
    fn load_peer_written(&mut self) {
        let most = self.consumed + self.incoming.size() as u64;
        match self.theirs.written.0.load(SeqCst) {
            offset if (self.peer_written..=most).contains(&offset) => self.peer_written = offset,
            _ => self.fault |= Flags::BROKEN,
        }
    }

    #[inline]
    fn peer_waits_for(&self, event: u32) -> bool {
        self.theirs.waits.0.load(SeqCst) & event != 0
    }

    #[cold]
    fn ring_bell(&self) {
        if self.theirs.waits.0.swap(0, SeqCst) != 0 {
            // A full socket is readable already, and a closed one shows in `hush`.
            let _ = net::send(self.bell.get(), &[0]);
        }
    }

    /// Wakes a blocked writer, once it would find the socket writable.
    #[cold]
    fn offer_room(&mut self) {
        self.load_peer_written();
        if self.incoming.size() - self.available() >= self.traits.low_water() {
            self.ring_bell();
        }
    }
}

impl Lane for Shm {
    fn traits(&self) -> Traits {
        self.traits
    }

    fn refresh(&mut self) -> Flags {
        Flags::from_peer(self.theirs.status.0.flags.load(SeqCst)) | self.fault
    }

    fn peer_status(&self) -> Status {
        let shared = &self.theirs.status.0;
        // Pairs with the store of the flags in `publish`, which makes the other fields visible.
        let flags = Flags::from_peer(shared.flags.load(SeqCst));
        let nonce = u128::from(shared.nonce[0].load(Relaxed)) | u128::from(shared.nonce[1].load(Relaxed)) << 64;
        Status {
            flags,
            nonce: nonce.to_le_bytes(),
            tcp_written: shared.tcp_written.load(Relaxed),
            reason: Reason::from_code(shared.reason.load(Relaxed) as u8),
        }
    }

    fn publish(&mut self, status: Status) {
        let shared = &self.ours.status.0;
        let nonce = u128::from_le_bytes(status.nonce);
        shared.nonce[0].store(nonce as u64, Relaxed);
        shared.nonce[1].store((nonce >> 64) as u64, Relaxed);
        shared.tcp_written.store(status.tcp_written, Relaxed);
        shared.reason.store(status.reason.map_or(0, |reason| reason as u32), Relaxed);
        shared.flags.store(status.flags.bits(), SeqCst);
        self.ring_bell();
    }

    fn write(&mut self, from: &mut Buffers) -> usize {
        let start = self.written;
        loop {
            let wanted = from.remaining().min(STEP);
            if self.room() < wanted {
                self.load_peer_consumed();
            }
            let step = wanted.min(self.room());
            self.outgoing.put(self.written, from, step);
            self.written += step as u64;
            if step < STEP || from.remaining() == 0 {
                break;
            }
            // Pairs with `load_peer_written`. The last step's store settles the race with a sleeper.
            self.ours.written.0.store(self.written, Release);
            if self.peer_waits_for(WAITS_FOR_DATA) {
                self.ring_bell();
            }
        }
        if self.written != start {
            self.ours.written.0.store(self.written, SeqCst);
            if self.peer_waits_for(WAITS_FOR_DATA) {
                self.ring_bell();
            }
        }
        (self.written - start) as usize
    }

    fn is_writable(&mut self) -> bool {
        if self.room() < self.traits.low_water() {
            self.load_peer_consumed();
        }
        self.room() >= self.traits.low_water()
    }

    fn unconsumed(&mut self) -> (u64, usize) {
        self.load_peer_consumed();
        (self.peer_consumed, self.held())
    }

    fn recall(&mut self, to: &mut Vec<u8>) -> u64 {
        let (offset, held) = self.unconsumed();
        self.outgoing.append_to(offset, to, held);
        offset
    }

    fn read(&mut self, into: &mut Buffers, peek: bool) -> usize {
        if self.available() < into.remaining() {
            self.load_peer_written();
        }
        let count = self.available().min(into.remaining());
        if peek || count == 0 {
            self.incoming.get(self.consumed, into, count);
            return count;
        }
        let mut left = count;
        while left > 0 {
            let step = left.min(STEP);
            self.incoming.get(self.consumed, into, step);
            self.consumed += step as u64;
            left -= step;
            self.ours.consumed.0.store(self.consumed, SeqCst);
            if self.peer_waits_for(WAITS_FOR_ROOM) {
                self.offer_room();
            }
        }
        count
    }

    fn unread(&mut self) -> (u64, usize) {
        self.load_peer_written();
        (self.consumed, self.available())
    }

    fn arrivals(&mut self) -> u64 {
        self.load_peer_written();
        self.peer_written
    }

    fn bell(&self) -> RawFd {
        self.bell.get()
    }

    fn arm(&mut self, interest: Interest) {
        let data = if interest.data { WAITS_FOR_DATA } else { 0 };
        let room = if interest.room { WAITS_FOR_ROOM } else { 0 };
        self.ours.waits.0.fetch_or(WAITS_FOR_STATUS | data | room, SeqCst);
    }

    fn hush(&mut self) {
        match net::receive(self.bell.get(), &mut [0; 256]) {
            Ok(1..) | Err(Errno::AGAIN) => {}
            Ok(0) | Err(_) => self.fault |= Flags::DOWN,
        }
    }
}
