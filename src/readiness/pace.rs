//! How often a thread that is busy with lanes asks the kernel about the other descriptors that it waits for.
//!
//! It asks at every call, until a run of calls has found only lanes ready. From then on it asks at intervals.

use std::cell::Cell;

use crate::durations;
use crate::sys::clock::Instant;

const QUIET_RUN: u32 = 16;

thread_local! {
    /// How many times in a row the kernel had nothing, and when to ask it next.
    static PACE: Cell<(u32, Instant)> = const { Cell::new((0, Instant(0))) };
}

#[inline]
pub(super) fn is_due() -> bool {
    let (run, next) = PACE.get();
    run < QUIET_RUN || Instant::now() >= next
}

/// Notes the outcome of a look at both.
pub(super) fn note(from_kernel: usize, from_lanes: usize) {
    let run = match PACE.get().0 {
        _ if from_kernel != 0 => 0,
        run => run.saturating_add((from_lanes != 0).into()),
    };
    PACE.set((run, if run < QUIET_RUN { Instant(0) } else { Instant::now() + durations::KERNEL_POLL_INTERVAL }));
}
