//! Copies into and out of a ring. The lanes keep the offsets.
//!
//! A copy with the program's memory returns false at a bad address, and none of its bytes count then.

#![allow(unsafe_code, reason = "a ring is raw memory that the peer writes to")]

use crate::sys::buffers::{Piece, Readable, Sink, Source, Writable};
use crate::sys::fault;
use crate::sys::fd::{self, Fd};
use crate::sys::memory::{self, Mapping};

/// Part of a mapping, addressed by stream offset. No offset or count can reach outside it.
#[derive(Clone)]
pub(super) struct Ring {
    start: *mut u8,
    size: usize,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Ring {}

impl Ring {
    /// # Safety
    /// The mapping outlives the ring.
    pub unsafe fn new(mapping: &Mapping, offset: usize, size: usize) -> Self {
        assert!(size.is_power_of_two());
        fault::arm();
        Self { start: mapping.at(offset + size).wrapping_sub(size), size }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The index of `offset` in the ring, and how many of `count` bytes lie before the wrap.
    #[inline]
    pub fn span(&self, offset: u64, count: usize) -> (usize, usize) {
        let index = offset as usize & (self.size - 1);
        (index, count.min(self.size - index))
    }

    #[inline]
    pub fn at(&self, index: usize) -> *mut u8 {
        self.start.wrapping_add(index)
    }

    /// Gives `copy` each span with its length and its distance from `offset`, for as long as it succeeds.
    #[inline(always)]
    fn each_span(&self, offset: u64, count: usize, mut copy: impl FnMut(*mut u8, usize, usize) -> bool) -> bool {
        let (index, _) = self.span(offset, count);
        if index + count <= self.size {
            return copy(self.at(index), count, 0);
        }
        self.both_spans(index, count, copy)
    }

    /// Out of line, so that a short copy need not keep its registers.
    #[cold]
    #[inline(never)]
    fn both_spans(&self, index: usize, count: usize, mut copy: impl FnMut(*mut u8, usize, usize) -> bool) -> bool {
        let first = self.size - index;
        copy(self.at(index), first, 0) && copy(self.start, (count - first).min(index), first)
    }

    #[inline]
    #[must_use]
    pub fn put(&self, offset: u64, from: &mut Source, count: usize) -> bool {
        // SAFETY: each span lies inside the ring.
        self.each_span(offset, count, |span, len, _| unsafe { from.drain_to(span, len) } == len)
    }

    /// As `put`, by stores that leave the bytes in no cache.
    #[must_use]
    pub fn put_past_cache(&self, offset: u64, from: &mut Source, count: usize) -> bool {
        // SAFETY: each span lies inside the ring.
        self.each_span(offset, count, |span, len, _| unsafe { from.stream_to(span, len) } == len)
    }

    #[inline]
    #[must_use]
    pub fn get(&self, offset: u64, into: &mut Sink, count: usize) -> bool {
        // SAFETY: each span lies inside the ring. A peer that writes to it meanwhile only spoils its own payload.
        self.each_span(offset, count, |span, len, _| unsafe { into.fill_from(span, len) } == len)
    }

    #[inline]
    #[must_use]
    pub fn put_piece(&self, offset: u64, from: Piece<Readable>) -> bool {
        let start = from.start();
        // SAFETY: each span lies inside the ring, and `new` has armed the handler.
        let put = move |span, len, at| unsafe { fault::copy(start.wrapping_add(at), span, len) };
        self.each_span(offset, from.size(), put)
    }

    /// Fills the first `count` bytes of `into`.
    #[inline]
    #[must_use]
    pub fn get_piece(&self, offset: u64, into: Piece<Writable>, count: usize) -> bool {
        let start = into.start();
        // SAFETY: each span lies inside the ring and inside the piece, and `new` has armed the handler.
        let get = move |span: *mut u8, len, at| unsafe { fault::copy(span, start.wrapping_add(at), len) };
        self.each_span(offset, count.min(into.size()), get)
    }

    /// Reads `count` bytes from a pipe that holds them, or none if they would wrap. Two reads could cut a packet, and the
    /// kernel would drop its rest.
    #[must_use]
    pub fn put_from_pipe(&self, offset: u64, pipe: Fd, count: usize) -> bool {
        let (index, first) = self.span(offset, count);
        // SAFETY: the span lies inside the ring.
        first == count && unsafe { fd::read_raw(pipe, self.at(index), count) } == Ok(count)
    }

    /// Writes up to `count` bytes to a pipe that does not block, and gives how many it has taken.
    pub fn get_into_pipe(&self, offset: u64, pipe: Fd, count: usize) -> usize {
        let mut taken = 0;
        self.each_span(offset, count, |span, len, _| {
            // SAFETY: the span lies inside the ring. A peer that writes to it meanwhile only spoils its own payload.
            let step = unsafe { fd::write_raw(pipe, span, len) }.unwrap_or(0);
            taken += step;
            step == len
        });
        taken
    }

    /// Copies bytes of the library's own.
    pub fn put_slice(&self, offset: u64, from: &[u8]) {
        self.each_span(offset, from.len(), |span, len, at| {
            // SAFETY: the span lies inside the ring, and is no longer than the rest of the slice.
            unsafe { span.copy_from_nonoverlapping(from[at..].as_ptr(), len) };
            true
        });
    }

    #[inline]
    pub fn prepare_write(&self, offset: u64) {
        memory::prepare_write(self.at(self.span(offset, 0).0));
    }

    #[inline]
    pub fn prepare_read(&self, offset: u64) {
        memory::prepare_read(self.at(self.span(offset, 0).0));
    }

    pub fn append_to(&self, offset: u64, to: &mut Vec<u8>, count: usize) {
        let start = to.len();
        to.resize(start + count, 0);
        self.each_span(offset, count, |span, len, at| {
            // SAFETY: the span lies inside the ring, and is no longer than the rest of the vector.
            unsafe { span.copy_to_nonoverlapping(to[start + at..].as_mut_ptr(), len) };
            true
        });
    }
}
