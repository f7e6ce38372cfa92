//! Lets a dense stream of small messages gather between two reads.
//!
//! Each look at the ring takes a cache line from the writer, whose next send must wait to get it back. Between distant
//! cores that is most of a send's time. An answered message, or one after a pause, is never kept waiting.

use crate::durations;
use crate::sys::clock::Instant;

/// Reads in a row, each soon after the last and with no answer between, that make a stream dense.
const RUN: u32 = 16;

#[derive(Default)]
pub(super) struct Pace {
    /// What the last read found. Reads that all find the same are keeping step with the writer.
    pub found: usize,
    written: u64,
    run: u32,
    last: Instant,
}

impl Pace {
    /// Notes a read whose `count` differs from the last one's. `written` is how many bytes this end has written so far.
    /// Gives [`crate::lane::ShortRead::pause_until`].
    #[cold]
    pub fn note(&mut self, count: usize, written: u64, is_ring_empty: bool) -> Instant {
        self.found = count;
        let now = self.may_gather(written, is_ring_empty).then(Instant::now);
        now.and_then(|now| Some(self.return_time(now)).filter(|&due| due > now)).unwrap_or_default()
    }

    fn may_gather(&mut self, written: u64, is_ring_empty: bool) -> bool {
        let may_gather = std::mem::replace(&mut self.written, written) == written && is_ring_empty;
        self.run = if may_gather { self.run } else { 0 };
        may_gather
    }

    /// When the read that was made at `now` may return.
    fn return_time(&mut self, now: Instant) -> Instant {
        let due = self.last + durations::DENSE_READ_INTERVAL;
        self.run = if now < due + durations::DENSE_READ_SLACK { self.run.saturating_add(1) } else { 0 };
        self.last = if self.run >= RUN { due.max(now) } else { now };
        self.last
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// How many of a hundred reads wait, when each comes `gap` after the last has returned.
    fn waits(gap: Duration, answer_every: u64, is_ring_empty: bool) -> usize {
        let mut pace = Pace::default();
        let mut now = Instant(1 << 30);
        let waits = |read: &u64| {
            let made = now + gap;
            now = if pace.may_gather(read / answer_every, is_ring_empty) { pace.return_time(made) } else { made };
            now != made
        };
        (0..100).filter(waits).count()
    }

    #[test]
    fn only_a_dense_unanswered_stream_waits() {
        let dense = Duration::from_nanos(300);
        assert_eq!(waits(dense, u64::MAX, true), 100 - RUN as usize);
        assert_eq!(waits(dense, 10, true), 0);
        assert_eq!(waits(dense, u64::MAX, false), 0);
        assert_eq!(waits(durations::DENSE_READ_INTERVAL, u64::MAX, true), 0);
    }
}
