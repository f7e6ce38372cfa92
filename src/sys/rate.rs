//! Limits on how often something is done. They only save work, so a race may let one more through.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::clock::Instant;

/// A token bucket, counted in time. Zeroed memory is a full one.
#[derive(Default)]
#[repr(transparent)]
pub struct Bucket {
    /// When it is full again.
    full_at: AtomicU64,
}

impl Bucket {
    pub const fn new() -> Self {
        Self { full_at: AtomicU64::new(0) }
    }

    /// Whether anything has ever been taken. It reads no clock.
    pub fn is_used(&self) -> bool {
        self.full_at.load(Relaxed) != 0
    }

    /// Whether more than `capacity` has been taken, and has yet to come back.
    pub fn is_empty(&self, capacity: Duration, now: Instant) -> bool {
        Instant(self.full_at.load(Relaxed)) > now + capacity
    }

    /// Takes `cost`, but so that no more than `most` is missing.
    pub fn take(&self, cost: Duration, most: Duration, now: Instant) {
        let full_at = Instant(self.full_at.load(Relaxed)).max(now) + cost;
        self.full_at.fetch_max(full_at.min(now + most).0, Relaxed);
    }
}

/// Does some work at most so often.
#[derive(Default)]
pub struct Throttle {
    next: AtomicU64,
}

impl Throttle {
    pub const fn new() -> Self {
        Self { next: AtomicU64::new(0) }
    }

    /// Does `work` if it is due. It is next due `interval` after its start, or `factor` times as long as it has taken.
    pub fn run<T>(&self, interval: Duration, factor: u32, work: impl FnOnce() -> T) -> Option<T> {
        let start = Instant::now();
        (start.0 >= self.next.load(Relaxed)).then(|| {
            let outcome = work();
            self.next.store((start + interval.max(Instant::now().since(start) * factor)).0, Relaxed);
            outcome
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_bucket_allows_a_burst_and_then_its_rate() {
        let bucket = Bucket::default();
        let take_all = |now| {
            let allowed = (0..100).take_while(|_| !bucket.is_empty(3 * SECOND, now));
            allowed.inspect(|_| bucket.take(SECOND, 100 * SECOND, now)).count()
        };
        let start = Instant::default() + SECOND;
        assert_eq!([start, start, start + 2 * SECOND, start + 60 * SECOND].map(take_all), [4, 0, 2, 4]);
    }

    #[test]
    fn a_throttle_does_its_work_once_in_its_interval() {
        let throttle = Throttle::new();
        assert_eq!(throttle.run(Duration::ZERO, 0, || 1), Some(1));
        assert_eq!(throttle.run(3600 * SECOND, 0, || 2), Some(2));
        assert_eq!(throttle.run(Duration::ZERO, 0, || 3), None);
    }
}
