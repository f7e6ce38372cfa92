//! The measured cost of one way of moving bytes.

use std::time::Duration;

/// Nanoseconds for each KiB.
#[derive(Clone, Copy, Default)]
pub(super) struct Rate(pub Option<u64>);

impl Rate {
    pub fn of(len: usize, time: Duration) -> u64 {
        (time.as_nanos() as u64).saturating_mul(1024) / len.max(1) as u64
    }

    /// One slow sample, as from a preemption, moves the average only a little.
    pub fn average(&mut self, sample: u64) {
        self.0 = Some(self.0.map_or(sample, |old| (7 * old + sample.min(2 * old + 8)) / 8));
    }

    /// Lowers the figure a little, so that a way which is out of use is tried again in the end.
    pub fn decay(&mut self) {
        self.0 = self.0.map(|rate| rate - rate.div_ceil(64));
    }

    pub fn time(self, len: usize) -> Option<Duration> {
        self.0.map(|rate| Duration::from_nanos(rate.saturating_mul(len as u64) / 1024))
    }
}
