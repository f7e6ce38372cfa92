//! The ring through which `sidelane tap` gets a copy of the payload. What does not fit is dropped and counted.

#![allow(unsafe_code, reason = "the ring is shared memory")]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::buffers::{Sink, Source};
use crate::sys::fd::Fd;
use crate::sys::lock::{Lock, Rank};
use crate::sys::memory::Mapping;
use crate::sys::memory_file;
use crate::wire::inspect::{Packet, TAP_HEADER_LEN, TapHeader};

/// Taken only under a connection's lock or the agenda's. A fork holds all of those, and so finds this one free.
pub(crate) static RING: Lock<Option<Ring>> = Lock::new(Rank::Tap, None);
/// Whether there is a ring. It guards no other memory.
static IS_ON: AtomicBool = AtomicBool::new(false);

/// One side's view of the ring. It trusts nothing that the other side writes.
pub struct Ring {
    memory: Mapping,
    size: usize,
    /// The bytes that this side has written, or read.
    position: u64,
}

impl Ring {
    pub fn map(file: Fd) -> Option<Self> {
        let len = memory_file::sealed_size(file)?;
        let size = len.checked_sub(TAP_HEADER_LEN).filter(|size| size.is_power_of_two())?;
        Some(Self { memory: Mapping::of_file(file, len).ok()?, size, position: 0 })
    }

    fn header(&self) -> &TapHeader {
        // SAFETY: the mapping is aligned and longer than the header, for which any bytes are valid.
        unsafe { &*self.memory.at(0).cast() }
    }

    /// Advances by `len` bytes, at most the ring's size. Returns them as two pieces, since they may wrap.
    fn take(&mut self, len: usize) -> [(*mut u8, usize); 2] {
        let start = self.position as usize & (self.size - 1);
        let first = len.min(self.size - start);
        self.position += len as u64;
        [(self.memory.at(TAP_HEADER_LEN + start), first), (self.memory.at(TAP_HEADER_LEN), len - first)]
    }

    fn push(&mut self, packet: &Packet, payload: &mut Source) {
        let header = self.header();
        let len = usize::from(packet.len);
        let room = (self.size as u64).saturating_sub(self.position.wrapping_sub(header.consumed.load(Acquire)));
        let start = self.position;
        // A receive with MSG_TRUNC leaves no bytes to copy.
        if room < (Packet::LEN + len) as u64 || payload.piece().is_empty() {
            payload.advance(len);
        } else {
            self.write(&mut Source::new(&packet.encode()), Packet::LEN);
            self.write(payload, len);
            // The program may have unmapped its buffer since the transfer.
            if !payload.has_faulted() {
                return self.header().written.store(self.position, Release);
            }
        }
        self.position = start;
        self.header().dropped_packets.fetch_add(1, Relaxed);
        self.header().dropped_bytes.fetch_add(len as u64, Relaxed);
    }

    fn write(&mut self, from: &mut Source, len: usize) {
        for (piece, len) in self.take(len) {
            // SAFETY: `take` gives pieces within the mapping, which is writable.
            unsafe { from.drain_to(piece, len) };
        }
    }

    /// Takes the next packet, and puts its bytes in `payload`.
    pub fn pop(&mut self, payload: &mut Vec<u8>) -> Option<Packet> {
        let unread = self.header().written.load(Acquire).wrapping_sub(self.position);
        if !(Packet::LEN as u64..=self.size as u64).contains(&unread) {
            return None;
        }
        let mut head = [0; Packet::LEN];
        self.read(&mut head);
        let packet = Packet::decode(&head);
        payload.resize(usize::from(packet.len).min(unread as usize - Packet::LEN).min(Packet::MOST_PAYLOAD), 0);
        self.read(payload);
        self.header().consumed.store(self.position, Release);
        Some(packet)
    }

    fn read(&mut self, into: &mut [u8]) {
        let pieces = self.take(into.len());
        let mut into = Sink::new(into);
        for (piece, len) in pieces {
            // SAFETY: `take` gives pieces within the mapping, and any bytes there are valid to read.
            unsafe { into.fill_from(piece, len) };
        }
    }

    /// The packets and the bytes that found no room.
    pub fn dropped(&self) -> (u64, u64) {
        (self.header().dropped_packets.load(Relaxed), self.header().dropped_bytes.load(Relaxed))
    }
}

/// This load is all that the data path pays while no tap runs.
#[inline]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// Starts or ends the tap, and returns the ring that was in use.
pub fn replace(ring: Option<Ring>) -> Option<Ring> {
    IS_ON.store(ring.is_some(), Relaxed);
    std::mem::replace(&mut RING.lock(), ring)
}

/// Copies the first `count` bytes of `payload`, in as many packets like `packet` as they need.
pub fn record(mut packet: Packet, mut payload: Source, count: usize) {
    let Some(ring) = &mut *RING.lock() else { return };
    for done in (0..count).step_by(Packet::MOST_PAYLOAD) {
        packet.len = (count - done).min(Packet::MOST_PAYLOAD) as u16;
        ring.push(&packet, &mut payload);
        packet.offset += u64::from(packet.len);
    }
}
