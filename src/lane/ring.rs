//! Copies into and out of a ring. The lanes keep the offsets.

#![allow(unsafe_code, reason = "a ring is raw memory that the peer writes to")]

use std::mem::MaybeUninit;

use crate::sys::buffers::{Sink, Source};
use crate::sys::memory::{self, Mapping};

/// Part of a mapping, addressed by stream offset. No offset or count can reach outside it.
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
        Self { start: mapping.at(offset + size).wrapping_sub(size), size }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The place of `offset` in the ring, and how many of `count` bytes lie before the wrap.
    #[inline]
    pub fn span(&self, offset: u64, count: usize) -> (usize, usize) {
        let index = offset as usize & (self.size - 1);
        (index, count.min(self.size - index))
    }

    #[inline]
    pub fn at(&self, index: usize) -> *mut u8 {
        self.start.wrapping_add(index)
    }

    #[inline]
    fn each_span(&self, offset: u64, count: usize, mut copy: impl FnMut(*mut u8, usize) -> usize) {
        let (index, first) = self.span(offset, count);
        copy(self.at(index), first);
        if first < count {
            copy(self.start, (count - first).min(index));
        }
    }

    #[inline]
    pub fn put(&self, offset: u64, from: &mut Source, count: usize) {
        // SAFETY: each span lies inside the ring.
        self.each_span(offset, count, |span, len| unsafe { from.drain_to(span, len) });
    }

    /// As `put`, by stores that leave the bytes in no cache.
    pub fn put_past_cache(&self, offset: u64, from: &mut Source, count: usize) {
        self.each_span(offset, count, |span, len| {
            // SAFETY: each span lies inside the ring, and each piece is readable.
            from.walk(len, |piece, len, at| unsafe { memory::stream(piece, span.add(at), len) })
        });
    }

    #[inline]
    pub fn get(&self, offset: u64, into: &mut Sink, count: usize) {
        // SAFETY: each span lies inside the ring. A peer that writes to it meanwhile only spoils its own payload.
        self.each_span(offset, count, |span, len| unsafe { into.fill_from(span, len) });
    }

    #[inline]
    pub fn put_slice(&self, offset: u64, from: &[u8]) {
        let (index, first) = self.span(offset, from.len());
        // SAFETY: each span lies inside the ring, and inside the slice.
        unsafe {
            std::ptr::copy_nonoverlapping(from.as_ptr(), self.at(index), first);
            if first < from.len() {
                std::ptr::copy_nonoverlapping(from.as_ptr().add(first), self.start, (from.len() - first).min(index));
            }
        }
    }

    #[inline]
    pub fn prepare_write(&self, offset: u64) {
        memory::prepare_write(self.at(self.span(offset, 0).0));
    }

    #[inline]
    pub fn get_slice(&self, offset: u64, into: &mut [MaybeUninit<u8>]) {
        let ((index, first), to) = (self.span(offset, into.len()), into.as_mut_ptr().cast::<u8>());
        // SAFETY: each span lies inside the ring, and inside the slice.
        unsafe {
            std::ptr::copy_nonoverlapping(self.at(index), to, first);
            if first < into.len() {
                std::ptr::copy_nonoverlapping(self.start, to.add(first), (into.len() - first).min(index));
            }
        }
    }

    pub fn append_to(&self, offset: u64, to: &mut Vec<u8>, count: usize) {
        let start = to.len();
        to.resize(start + count, 0);
        self.get(offset, &mut Sink::new(&mut to[start..]), count);
    }
}
