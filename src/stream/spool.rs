//! A buffer for bytes that a send has accepted, and that neither the kernel nor the lane has yet.

use crate::sys::allocator::make_room;
use crate::sys::buffers::Source;
use crate::wire::Record;

/// It is first-in, first-out, and holds no memory while it is empty.
#[derive(Default)]
pub(super) struct Spool {
    bytes: Vec<u8>,
    start: usize,
}

impl Spool {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    pub fn as_slice(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    /// Takes nothing if there is no memory for it, or at a bad address.
    pub fn push(&mut self, from: &mut Source, most: usize) -> usize {
        let count = most.min(from.remaining());
        let count = if make_room(&mut self.bytes, count) { from.append_to(&mut self.bytes, count) } else { 0 };
        if self.is_empty() {
            self.clear();
        }
        count
    }

    /// Puts the `count` bytes that `fill` appends in front, and leaves room for a marker before those. Returns false if
    /// there is no memory for them.
    #[must_use]
    pub fn put_first(&mut self, count: usize, fill: impl FnOnce(&mut Vec<u8>)) -> bool {
        let mut bytes = Vec::new();
        let start = Record::LEN;
        if !make_room(&mut bytes, start + count + self.len()) {
            return false;
        }
        bytes.resize(start, 0);
        fill(&mut bytes);
        bytes.extend_from_slice(self.as_slice());
        *self = if bytes.len() == start { Self::default() } else { Self { bytes, start } };
        true
    }

    /// Returns false if there is no memory for it.
    #[must_use]
    pub fn put_record_first(&mut self, record: [u8; Record::LEN]) -> bool {
        let Some(start) = self.start.checked_sub(Record::LEN) else {
            return self.put_first(Record::LEN, |bytes| bytes.extend(record));
        };
        self.start = start;
        self.bytes[start..][..Record::LEN].copy_from_slice(&record);
        true
    }

    pub fn pop(&mut self, count: usize) {
        self.start += count;
        if self.start == self.bytes.len() {
            self.clear();
        }
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }
}
