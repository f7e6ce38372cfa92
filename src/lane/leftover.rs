//! Unread bytes from a lane that is gone.

#![allow(unsafe_code, reason = "they may stay in the lane's ring")]

use std::sync::Arc;

use super::ring::Ring;
use crate::sys::allocator::make_room;
use crate::sys::buffers::Sink;
use crate::sys::memory::Mapping;

#[derive(Default)]
enum Store {
    #[default]
    Empty,
    Heap(Vec<u8>),
    /// The bytes stay in the lane's shared memory, so keeping them needs no allocation.
    Ring {
        ring: Ring,
        _mapping: Arc<Mapping>,
    },
}

/// It holds no memory while it is empty.
#[derive(Default)]
pub struct Leftover {
    store: Store,
    start: u64,
    len: usize,
}

impl Leftover {
    /// Keeps the bytes that `read` gives, of at most `most`. Gives `None` if there is no memory for them.
    pub(super) fn copied(most: usize, read: impl FnOnce(&mut Sink) -> usize) -> Option<Self> {
        let mut bytes = Vec::new();
        make_room(&mut bytes, most).then(|| bytes.resize(most, 0))?;
        let len = read(&mut Sink::new(&mut bytes));
        Some(Self::of(Store::Heap(bytes), 0, len))
    }

    /// # Safety
    /// `ring` lies in `mapping`.
    pub(super) unsafe fn in_ring(ring: &Ring, mapping: &Arc<Mapping>, position: u64, len: usize) -> Self {
        Self::of(Store::Ring { ring: ring.clone(), _mapping: mapping.clone() }, position, len)
    }

    fn of(store: Store, start: u64, len: usize) -> Self {
        if len == 0 { Self::default() } else { Self { store, start, len } }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Copies as many as fit. A bad address stops it, and `into.has_faulted()` then says so.
    pub fn peek(&self, into: &mut Sink) -> usize {
        let count = self.len.min(into.remaining());
        match &self.store {
            Store::Heap(bytes) => into.fill(&bytes[self.start as usize..][..count]),
            Store::Ring { ring, .. } if ring.get(self.start, into, count) => count,
            Store::Ring { .. } | Store::Empty => 0,
        }
    }

    pub fn pop(&mut self, count: usize) {
        *self = Self::of(std::mem::take(&mut self.store), self.start.wrapping_add(count as u64), self.len - count);
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }
}
