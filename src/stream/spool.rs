//! Bytes that wait their turn inside the library.

use super::Kernel;
use super::answer::Withheld;
use crate::sys::buffers::Source;
use crate::sys::clock::Instant;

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

    pub fn push(&mut self, from: &mut Source, most: usize) -> usize {
        from.append_to(&mut self.bytes, most)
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

impl From<Vec<u8>> for Queue {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes, start: 0 }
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
    /// The program's send buffer.
    pub send_limit: usize,
    /// The socket was writable before a change of path, so the next send must not be refused.
    pub owes_room: bool,
    pub withheld: Option<Withheld>,
    is_guarded: bool,
}

impl Spool {
    pub fn new(limit: usize) -> Self {
        Self {
            bytes: Queue::default(),
            limit,
            hold_until: Instant::default(),
            extensions: 0,
            send_limit: usize::MAX,
            owes_room: false,
            withheld: None,
            is_guarded: false,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn room(&self) -> usize {
        self.limit.saturating_sub(self.bytes.len())
    }

    /// Holds on, unless that delays a small message. To a sender that has filled the spool it is only back-pressure.
    pub fn extend_hold(&mut self, until: Instant) -> bool {
        let goes_on = self.extensions != 0 && (self.is_empty() || self.room() == 0);
        if goes_on {
            self.extensions -= 1;
            self.hold_until = until;
        }
        goes_on
    }

    /// While accepted bytes exist only in this process, its death must show as a reset, and not as a clean end.
    pub fn guard(&mut self, kernel: &mut dyn Kernel) {
        if self.is_guarded == self.is_empty() {
            self.is_guarded = !self.is_guarded;
            kernel.set_abortive(self.is_guarded);
        }
    }
}
