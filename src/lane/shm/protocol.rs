//! The offsets, statuses and wake-ups of an shm lane. `tests/loom` compiles this file and checks it.
//!
//! Sleeping is Dekker's protocol. One end stores an offset or its flags and then loads `waits`; the other stores
//! `waits` and then loads the rest. Each has a `SeqCst` fence in between, so at least one sees the other's store.
//!
//! A write or a read that races with the peer's leaving is settled in the same way. The end that leaves stores its
//! flags and then loads the offsets. The other stores its offset and then loads those flags.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::wire::atomic::{AtomicU64, fence};
use crate::wire::shm::{Header, Side, WAITS_FOR_DATA, WAITS_FOR_ROOM, WAITS_FOR_STATUS};
use crate::wire::{Flags, Reason, Status};

/// Wakes the peer.
pub trait Bell {
    fn ring(&self);
}

/// Gives the first offset that either end has proposed for `word`. It guards no other memory.
fn settle(word: &AtomicU64, proposal: u64) -> u64 {
    word.compare_exchange(0, proposal + 1, Relaxed, Relaxed).map_or_else(|earlier| earlier - 1, |_| proposal)
}

/// One end's view of the header. A long copy is shown to the peer in steps of `STEP`, so that both ends copy at once.
///
/// A short write that would pass the first `FRONT` bytes of an empty ring starts at its beginning again. So small
/// messages never touch the rest, and it takes no memory. Copies are given a *position*: the distance from that beginning.
pub struct Protocol<'a, B, const STEP: usize, const FRONT: usize> {
    ours: &'a Side,
    theirs: &'a Side,
    // Our own offsets, which the peer cannot change, and the last checked values of its offsets.
    written: u64,
    consumed: u64,
    peer_written: u64,
    peer_consumed: u64,
    origin: u64,
    peer_origin: u64,
    /// A write that goes beyond this offset checks whether the ring is empty, and so can start at its beginning again.
    rewind_at: u64,
    ring_size: usize,
    low_water: usize,
    /// How much of the ring this end fills.
    pub window: usize,
    pub fault: Flags,
    pub bell: B,
}

impl<'a, B: Bell, const STEP: usize, const FRONT: usize> Protocol<'a, B, STEP, FRONT> {
    /// `side` is 0 for the dialler and 1 for the listener.
    pub fn new(header: &'a Header, side: usize, ring_size: usize, low_water: usize, bell: B) -> Self {
        Self {
            ours: &header.sides[side],
            theirs: &header.sides[1 - side],
            written: 0,
            consumed: 0,
            peer_written: 0,
            peer_consumed: 0,
            origin: 0,
            peer_origin: 0,
            rewind_at: FRONT as u64,
            ring_size,
            low_water,
            window: ring_size,
            fault: Flags::empty(),
            bell,
        }
    }

    /// The offsets that this end has written, and consumed.
    #[inline]
    pub fn offsets(&self) -> (u64, u64) {
        (self.written, self.consumed)
    }

    #[inline]
    fn held(&self) -> usize {
        (self.written - self.peer_consumed) as usize
    }

    #[inline]
    fn room(&self) -> usize {
        self.window.saturating_sub(self.held())
    }

    #[inline]
    pub fn available(&self) -> usize {
        (self.peer_written - self.consumed) as usize
    }

    #[inline]
    fn load_peer_consumed(&mut self) {
        // Pairs with the store in `consume`: the peer has finished copying what we may now overwrite.
        match self.theirs.consumed.0.load(Acquire) {
            offset if (self.peer_consumed..=self.written).contains(&offset) => self.peer_consumed = offset,
            _ => self.fault |= Flags::BROKEN,
        }
    }

    #[inline]
    fn load_peer_written(&mut self) {
        let (shown, known) = (&self.theirs.written.0, self.peer_written);
        let room = (self.ring_size - self.available()) as u64;
        // Pairs with the stores in `write`: the bytes are in the ring.
        match shown.offset.load(Acquire) {
            offset if offset.wrapping_sub(known) <= room => self.peer_written = offset,
            _ => self.fault |= Flags::BROKEN,
        }
        self.peer_origin = shown.origin.load(Relaxed);
    }

    #[inline]
    fn peer_waits_for(&self, event: u32) -> bool {
        self.theirs.waits.0.load(Relaxed) & event != 0
    }

    #[cold]
    pub fn ring_bell(&self) {
        if self.theirs.waits.0.swap(0, Relaxed) != 0 {
            self.bell.ring();
        }
    }

    /// Wakes a blocked writer, once it would find the socket writable.
    #[cold]
    fn offer_room(&mut self) {
        self.load_peer_written();
        if self.ring_size - self.available() >= self.low_water {
            self.ring_bell();
        }
    }

    /// The position in our ring of a stream offset that the peer has not consumed.
    #[inline]
    pub fn position(&self, offset: u64) -> u64 {
        offset.wrapping_sub(self.origin)
    }

    /// The position in the peer's ring of the next byte, if that has arrived.
    #[inline]
    pub fn unread_position(&self) -> u64 {
        self.consumed.wrapping_sub(self.peer_origin)
    }

    #[cold]
    fn rewind(&mut self) {
        self.load_peer_consumed();
        if self.held() == 0 {
            self.origin = self.written;
            // The next store of the offset makes it visible.
            self.ours.written.0.origin.store(self.origin, Relaxed);
        }
        self.rewind_at = self.written + FRONT as u64;
    }

    /// Writes up to `len` bytes. `put` copies a count of them to a position in the ring, or fails and so ends the write.
    #[inline]
    pub fn write(&mut self, len: usize, mut put: impl FnMut(u64, usize) -> bool) -> usize {
        if self.written + len as u64 > self.rewind_at && len < STEP {
            self.rewind();
        }
        let mut left = len;
        loop {
            let wanted = left.min(STEP);
            if self.room() < wanted {
                self.load_peer_consumed();
            }
            let step = wanted.min(self.room());
            if !put(self.position(self.written), step) {
                break;
            }
            self.written += step as u64;
            left -= step;
            if step < STEP || left == 0 {
                break;
            }
            // No fence: the last step settles the race with a sleeper.
            self.ours.written.0.offset.store(self.written, Release);
            if self.peer_waits_for(WAITS_FOR_DATA) {
                self.ring_bell();
            }
        }
        if left != len {
            self.ours.written.0.offset.store(self.written, Release);
            // Pairs with the fence in `arm`.
            fence(SeqCst);
            if self.peer_waits_for(WAITS_FOR_DATA) {
                self.ring_bell();
            }
        }
        len - left
    }

    /// Reads up to `len` bytes. `get` copies a count of them from a position in the ring, or fails and so ends the read.
    #[inline]
    pub fn read(&mut self, len: usize, peek: bool, mut get: impl FnMut(u64, usize) -> bool) -> usize {
        let count = self.readable(len);
        if peek {
            return if get(self.unread_position(), count) { count } else { 0 };
        }
        let mut left = count;
        while left > 0 && get(self.unread_position(), left.min(STEP)) {
            self.consume(left.min(STEP));
            left -= left.min(STEP);
        }
        count - left
    }

    /// Gives the peer back `count` readable bytes, which have been copied out.
    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.consumed += count as u64;
        self.ours.consumed.0.store(self.consumed, Release);
        // Pairs with the fence in `arm`.
        fence(SeqCst);
        if self.peer_waits_for(WAITS_FOR_ROOM) {
            self.offer_room();
        }
    }

    #[inline]
    pub fn has_room(&mut self, len: usize) -> bool {
        if self.room() < len {
            self.load_peer_consumed();
        }
        self.room() >= len
    }

    /// How many of `len` bytes have arrived.
    #[inline]
    pub fn readable(&mut self, len: usize) -> usize {
        if self.available() < len {
            self.load_peer_written();
        }
        self.available().min(len)
    }

    #[inline]
    pub fn is_writable(&mut self) -> bool {
        self.has_room(self.low_water.min(self.window / 2))
    }

    /// The offset that the peer has consumed, and the bytes written beyond it.
    #[inline]
    pub fn unconsumed(&mut self) -> (u64, usize) {
        self.load_peer_consumed();
        (self.peer_consumed, self.held())
    }

    /// The offset from which this end resends, and the bytes written beyond it. It must have told the peer that it does.
    pub fn resendable(&mut self) -> (u64, usize) {
        let (consumed, _) = self.unconsumed();
        let offset = settle(&self.ours.status.0.resends_from, consumed);
        let offset = if (consumed..=self.written).contains(&offset) { offset } else { consumed };
        (offset, (self.written - offset) as usize)
    }

    /// The offset from which the peer resends. This end must consume nothing more.
    pub fn peer_resends_from(&mut self) -> u64 {
        settle(&self.theirs.status.0.resends_from, self.consumed)
    }

    /// The offset that we have consumed, and the bytes that have arrived beyond it.
    #[inline]
    pub fn unread(&mut self) -> (u64, usize) {
        self.load_peer_written();
        (self.consumed, self.available())
    }

    #[inline]
    pub fn peer_flags(&self) -> Flags {
        // Pairs with the store in `publish`, which makes the rest of the status and all earlier payload visible.
        Flags::from_peer(self.theirs.status.0.flags.load(Acquire))
    }

    pub fn peer_status(&self) -> Status {
        let flags = self.peer_flags();
        let shared = &self.theirs.status.0;
        let nonce = u128::from(shared.nonce[0].load(Relaxed)) | u128::from(shared.nonce[1].load(Relaxed)) << 64;
        Status {
            flags,
            nonce: nonce.to_le_bytes(),
            tcp_read: shared.tcp_read.load(Relaxed),
            tcp_written: shared.tcp_written.load(Relaxed),
            reason: Reason::from_code(shared.reason.load(Relaxed) as u8),
        }
    }

    /// It wakes nobody without [`Protocol::ring_bell`].
    pub fn publish(&mut self, status: Status) {
        let shared = &self.ours.status.0;
        let nonce = u128::from_le_bytes(status.nonce);
        shared.nonce[0].store(nonce as u64, Relaxed);
        shared.nonce[1].store((nonce >> 64) as u64, Relaxed);
        shared.tcp_read.store(status.tcp_read, Relaxed);
        shared.tcp_written.store(status.tcp_written, Relaxed);
        shared.reason.store(status.reason.map_or(0, |reason| reason as u32), Relaxed);
        shared.flags.store(status.flags.bits(), Release);
        // Pairs with the fence in `arm`.
        fence(SeqCst);
    }

    /// Asks for one ring of the bell, at a change of status or one of the `WAITS_*` events.
    pub fn arm(&mut self, events: u32) {
        self.ours.waits.0.fetch_or(WAITS_FOR_STATUS | events, Relaxed);
        // Pairs with the fences in `write`, `consume` and `publish`.
        fence(SeqCst);
    }
}
