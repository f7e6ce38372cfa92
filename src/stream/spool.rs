//! Bytes that wait their turn inside the library.

use super::answer::Withheld;
use crate::sys::allocator::make_room;
use crate::sys::buffers::Source;
use crate::sys::clock::Instant;
use crate::wire::Record;

/// A first-in, first-out buffer that holds no memory while it is empty.
#[derive(Default)]
pub(super) struct Queue {
    bytes: Vec<u8>,
    start: usize,
}

impl Queue {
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
        let (mut bytes, start) = (Vec::new(), Record::LEN);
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

/// Accepted bytes that neither the kernel nor the lane has yet.
pub(super) struct Spool {
    pub bytes: Queue,
    /// How much it may hold while sends wait for a lane, and until when they do.
    pub limit: usize,
    pub hold_until: Instant,
    /// How often the hold may yet be made longer.
    pub extensions: u32,
    /// Whether a sender that has filled it would be waiting on TCP too.
    pub is_back_pressure: bool,
    /// The program's send buffer.
    pub send_limit: usize,
    /// The socket was writable before a change of path, so the next send must not be refused.
    pub owes_room: bool,
    pub withheld: Option<Withheld>,
    /// Whether the process's death would reset the connection.
    pub is_guarded: bool,
    /// Whether the kernel has been pressed to take these bytes.
    pub has_overfilled: bool,
    /// The offset on TCP at which this end's latest record ends. The peer has read all payload before it.
    pub record_end: Option<u64>,
}

impl Spool {
    pub fn new(limit: usize) -> Self {
        Self {
            bytes: Queue::default(),
            limit,
            hold_until: Instant::default(),
            extensions: 0,
            is_back_pressure: false,
            send_limit: usize::MAX,
            owes_room: false,
            withheld: None,
            is_guarded: false,
            has_overfilled: false,
            record_end: None,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn room(&self) -> usize {
        self.limit.saturating_sub(self.bytes.len())
    }

    /// Whether the program has set the size of its send buffer.
    pub fn has_programs_limit(&self) -> bool {
        self.send_limit != usize::MAX
    }
}
