//! Runs long work that opens files and leaves none open, on a descriptor table of its own. It then takes none of the
//! program's numbers.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::own_thread::OwnThread;
use super::thread::Thread;
use super::transient::TransientNumbers;
use super::{fd, lock};

/// The helper thread's steps. Storing one (`Release`) pairs with the load that waits for it.
const WORKING: u32 = 0;
const DONE: u32 = 1;
const REFUSED: u32 = 2;
const DISMISSED: u32 = 3;

fn announce(step: &AtomicU32, next: u32) {
    step.store(next, Release);
    lock::wake(step, 1);
}

fn await_step_after(step: &AtomicU32, last: u32) -> u32 {
    loop {
        match step.load(Acquire) {
            now if now == last => lock::wait(step, last, None),
            now => return now,
        }
    }
}

/// Runs `work`, which must neither use nor make a private descriptor.
///
/// A thread of the library's passes it to a helper thread with its own descriptor table. A thread of the program's may
/// hold the loader's lock, so it does the work itself, under [`TransientNumbers`]. Before Linux 5.9 every thread does
/// that.
pub fn run(work: fn()) {
    if !(Thread::current().is_own.get() && on_other_table(work)) {
        let _numbers = TransientNumbers::begin_long();
        work();
    }
}

fn on_other_table(work: fn()) -> bool {
    let step = Arc::new(AtomicU32::new(WORKING));
    let own = step.clone();
    let main = move || {
        // The standard descriptors stay, for the warnings of whatever is loaded.
        let worked = fd::close_range(3, u32::MAX, libc::CLOSE_RANGE_UNSHARE).map(|_| work());
        let outcome = if worked.is_ok() { DONE } else { REFUSED };
        announce(&own, outcome);
        // It counts as one of the library's threads until it is joined.
        await_step_after(&own, outcome);
    };
    let Ok(thread) = OwnThread::spawn(c"sidelane-load", main) else { return false };
    let outcome = await_step_after(&step, WORKING);
    thread.join(|| announce(&step, DISMISSED));
    outcome == DONE
}
