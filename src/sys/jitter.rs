//! Chance and random pauses, in the build with the `churn` feature. The released library has neither.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use fastrand::Rng;

use super::clock::{self, Instant};

const LONGEST_PAUSE_MICROSECONDS: u64 = 2000;

/// With faults, one pause in so many lasts up to a second, and one descriptor in so many is refused.
const PAUSES_TO_A_LONG_ONE: u32 = 2000;
const DESCRIPTORS_TO_A_REFUSAL: u32 = 32;

// None guards other memory.
static HAS_FAULTS: AtomicBool = AtomicBool::new(false);
static IS_ON: AtomicBool = AtomicBool::new(false);
static NEXT_SEED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// A thread runs for as long as it has paused before it pauses again, so a busy one keeps half of its speed.
    static RUNS_UNTIL: Cell<Instant> = const { Cell::new(Instant(0)) };
}

pub fn start(seed: u64, has_faults: bool) {
    HAS_FAULTS.store(has_faults, Relaxed);
    NEXT_SEED.store(Rng::with_seed(seed).u64(..), Relaxed);
    IS_ON.store(true, Relaxed);
}

pub fn stop() {
    IS_ON.store(false, Relaxed);
}

/// The next generator of the seed's sequence, unless churn is off.
pub fn chance() -> Option<Rng> {
    IS_ON.load(Relaxed).then(|| Rng::with_seed(NEXT_SEED.fetch_add(0x9e37_79b9_7f4a_7c15, Relaxed)))
}

/// Whether the library is to find no number for the descriptor that it is about to open.
pub fn refuses_descriptor() -> bool {
    HAS_FAULTS.load(Relaxed) && chance().is_some_and(|mut chance| chance.u32(..DESCRIPTORS_TO_A_REFUSAL) == 0)
}

/// Now and then stops the thread for a moment, as the scheduler may at any time.
pub fn pause() {
    let Some(mut chance) = chance() else { return };
    if chance.u8(..8) != 0 || Instant::now() < RUNS_UNTIL.get() {
        return;
    }
    let start = Instant::now();
    match chance.u32(..8) {
        _ if HAS_FAULTS.load(Relaxed) && chance.u32(..PAUSES_TO_A_LONG_ONE) == 0 => {
            clock::sleep(Duration::from_millis(chance.u64(..=1000)));
        }
        0 => rustix::thread::sched_yield(),
        shortening => {
            let span = Duration::from_micros(chance.u64(..LONGEST_PAUSE_MICROSECONDS) >> (shortening - 1));
            clock::sleep(span);
        }
    }
    let end = Instant::now();
    RUNS_UNTIL.set(end + end.since(start));
}
