//! Keeps the library's short-lived descriptors apart from the program's calls.
//!
//! The kernel gives each new descriptor the lowest free number, and only then can the library move it away. Meanwhile
//! the program's `close` or `dup2` could hit ours, and its `open` would get another number. So the two take turns. A
//! *moment* is a time in which the library holds such a number, and [`TransientNumbers`] marks it. A [`Turn`] is a time
//! in which it may not. The library waits for a gap between the program's calls. If it has found none for a while, the
//! next call leaves one. No call waits for the library while that waits for another call.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::time::Duration;

use crate::durations;
use rustix::process::getpid;

use super::thread::{Section, Thread};
use super::{clock, lock};

/// Whether the library has had a thread or a descriptor, and may still make calls. It guards no other memory.
static ARE_TURNS_TAKEN: AtomicBool = AtomicBool::new(false);
/// The id of the process in which turns are taken. It guards no other memory.
static HOME: AtomicI32 = AtomicI32::new(0);

// The low half counts the threads with `TransientNumbers`, and the high half those with a `Turn`.
// A call that opens counts itself and then reads this, and the library does the reverse. By `SeqCst` one sees the other.
static HOLDERS: AtomicU32 = AtomicU32::new(0);
const LOW_HALF: u32 = 0xffff;
const ONE_TURN: u32 = LOW_HALF + 1;
/// The low half, while the first thread of a moment checks that no call has slipped in.
const UNCONFIRMED: u32 = LOW_HALF;
/// The program's calls that sleep until a moment is over.
static SLEEPERS: AtomicU32 = AtomicU32::new(0);
/// The threads that have long looked for a gap. It guards no other memory.
static STARVED: AtomicU32 = AtomicU32::new(0);

/// Calls that open a descriptor, and seldom block.
pub static BRIEF_CALLS: Calls = Calls::new();
/// Those that are expected to block.
pub static BLOCKING_CALLS: Calls = Calls::new();

#[inline(always)]
pub fn are_turns_taken() -> bool {
    ARE_TURNS_TAKEN.load(Relaxed)
}

/// Whether the library's descriptors and moments are in the caller's table. A child that no fork handler ran for has a
/// table of its own, and may have inherited any count and any lock.
pub fn shares_table() -> bool {
    are_turns_taken() && HOME.load(Relaxed) == getpid().as_raw_pid()
}

pub fn set_turn_taking(is_on: bool) {
    if is_on && !are_turns_taken() {
        HOME.store(getpid().as_raw_pid(), Relaxed);
    }
    ARE_TURNS_TAKEN.store(is_on, Relaxed);
}

/// While one exists, its thread may hold numbers that the program could have had.
pub struct TransientNumbers {
    _section: Section,
}

impl TransientNumbers {
    pub fn begin() -> Self {
        Self::begin_after(durations::OPEN_WAIT)
    }

    /// For a moment of milliseconds. A call that has been kept off the processor is likely to come back within it.
    pub fn begin_long() -> Self {
        Self::begin_after(10 * durations::OPEN_WAIT)
    }

    fn begin_after(patience: Duration) -> Self {
        let section = Section::enter();
        let depth = &Thread::current().transients;
        if depth.replace(depth.get() + 1) == 0 {
            // Only time spent asleep counts. The clock could also include a pause of the whole machine, in which no
            // call could go on.
            let mut slept = Duration::ZERO;
            let mut is_starved = false;
            while !try_begin(slept >= durations::BLOCKING_OPEN_WAIT, slept >= patience) {
                if slept >= durations::LONGEST_OPEN_PAUSE && !std::mem::replace(&mut is_starved, true) {
                    STARVED.fetch_add(1, Relaxed);
                }
                let pause = (slept / 4).clamp(durations::FIRST_OPEN_PAUSE, durations::LONGEST_OPEN_PAUSE);
                clock::sleep(pause);
                slept += pause;
            }
            STARVED.fetch_sub(is_starved.into(), Relaxed);
        }
        Self { _section: section }
    }
}

fn try_begin(is_done_with_blocking: bool, is_done_with_brief: bool) -> bool {
    let is_gap = || {
        let has_no_sleeper = is_done_with_brief || SLEEPERS.load(SeqCst) == 0;
        has_no_sleeper
            && !BLOCKING_CALLS.keep_waiting(is_done_with_blocking)
            && !BRIEF_CALLS.keep_waiting(is_done_with_brief)
    };
    let enter = |holders: u32| match holders & LOW_HALF {
        0 => (holders == 0 && is_gap()).then_some(UNCONFIRMED),
        UNCONFIRMED => None,
        // Another thread's moment is joined at once, since that thread may be waiting for a lock of this one's.
        _ => Some(holders + 1),
    };
    match HOLDERS.fetch_update(SeqCst, SeqCst, enter) {
        Ok(0) => {
            let has_begun = is_gap();
            release(UNCONFIRMED - u32::from(has_begun));
            has_begun
        }
        entered => entered.is_ok(),
    }
}

/// Takes `count` off the low half.
fn release(count: u32) {
    if HOLDERS.fetch_sub(count, SeqCst) & LOW_HALF == count && SLEEPERS.load(SeqCst) != 0 {
        lock::wake(&HOLDERS, i32::MAX);
    }
}

impl Drop for TransientNumbers {
    fn drop(&mut self) {
        let depth = &Thread::current().transients;
        if depth.replace(depth.get() - 1) == 1 {
            release(1);
        }
    }
}

/// Sleeps until `is_through`, which is asked again whenever the library's moments are over. Returns whether it is.
#[cold]
fn outwait_moments(is_through: impl Fn() -> bool) -> bool {
    /// rdma-core may be waiting for the loader's lock or the allocator's, which the caller has.
    const NAPS_TO_DEADLOCK: u32 = 30;
    if are_turns_taken() && !shares_table() {
        return false;
    }
    let _section = Section::enter();
    let mut naps = 0;
    SLEEPERS.fetch_add(1, SeqCst);
    while naps < NAPS_TO_DEADLOCK && !is_through() {
        let holders = HOLDERS.load(SeqCst);
        naps += u32::from(holders & LOW_HALF != 0 && lock::times_out(&HOLDERS, holders, Some(durations::SETUP_NAP)));
    }
    SLEEPERS.fetch_sub(1, SeqCst);
    naps < NAPS_TO_DEADLOCK
}

/// While one exists, the library holds no number of the program's and takes none. Its holder must neither wait
/// for another thread nor make the library open anything.
pub struct Turn {
    _section: Section,
}

impl Turn {
    fn try_count() -> bool {
        HOLDERS.fetch_update(SeqCst, SeqCst, |holders| (holders & LOW_HALF == 0).then_some(holders + ONE_TURN)).is_ok()
    }

    pub fn try_take() -> Option<Self> {
        let section = Section::enter();
        Self::try_count().then(|| Self { _section: section })
    }

    pub fn take() -> Self {
        let section = Section::enter();
        if !Self::try_count() && !outwait_moments(Self::try_count) {
            HOLDERS.fetch_add(ONE_TURN, SeqCst);
        }
        Self { _section: section }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        HOLDERS.fetch_sub(ONE_TURN, SeqCst);
    }
}

/// The program's calls of one kind that are under way, and may not have their number yet.
pub struct Calls {
    /// The low half counts them. The high half is the round, which ends when the library gives up on those that it has counted.
    state: AtomicU32,
}

impl Calls {
    const fn new() -> Self {
        Self { state: AtomicU32::new(0) }
    }

    /// Gives up on the calls if they are overdue. Otherwise it says whether to wait, which is worth it only for a lone
    /// call: several race for their numbers anyway.
    fn keep_waiting(&self, is_overdue: bool) -> bool {
        let count = self.state.load(SeqCst) & LOW_HALF;
        if count != 0 && is_overdue {
            self.give_up();
        }
        count == 1 && !is_overdue
    }

    fn give_up(&self) {
        let _ = self.state.fetch_update(SeqCst, SeqCst, |state| Some((state | LOW_HALF).wrapping_add(1)));
    }

    /// Makes the call outside the library's moments.
    #[inline]
    pub fn in_turn<T>(&'static self, call: impl FnOnce() -> T) -> T {
        let _counted = (are_turns_taken() && !Thread::current().is_inside()).then(|| self.join());
        call()
    }

    #[inline]
    fn join(&'static self) -> CountedCall {
        if STARVED.load(Relaxed) != 0 {
            leave_gap();
        }
        loop {
            let counted = CountedCall { calls: self, round: self.state.fetch_add(1, SeqCst) & !LOW_HALF };
            let is_gap = || HOLDERS.load(SeqCst) & LOW_HALF == 0;
            // If the library has given up on this call while it slept, it must be counted again.
            if is_gap()
                || !outwait_moments(is_gap)
                || (self.state.load(SeqCst) & !LOW_HALF == counted.round && is_gap())
            {
                return counted;
            }
        }
    }
}

/// On a crowded host, a thread that opens without a pause is mostly inside a call when the library looks.
#[cold]
fn leave_gap() {
    let _section = Section::enter();
    let is_wanted = || STARVED.load(Relaxed) != 0 && BRIEF_CALLS.state.load(Relaxed) & LOW_HALF == 0;
    let deadline = clock::Instant::now() + durations::OPEN_WAIT;
    while is_wanted() && shares_table() && clock::Instant::now() < deadline {
        clock::sleep(durations::THREAD_PAUSE);
    }
}

/// One call that is counted in [`Calls`], until this is dropped.
struct CountedCall {
    calls: &'static Calls,
    round: u32,
}

impl Drop for CountedCall {
    #[inline]
    fn drop(&mut self) {
        let less = |state: u32| (state & !LOW_HALF == self.round).then(|| state - 1);
        let _ = self.calls.state.fetch_update(SeqCst, SeqCst, less);
    }
}

/// A forked child has none of the other threads.
pub fn forget_all() {
    HOME.store(getpid().as_raw_pid(), Relaxed);
    HOLDERS.store(0, SeqCst);
    SLEEPERS.store(0, SeqCst);
    STARVED.store(0, Relaxed);
    BRIEF_CALLS.give_up();
    BLOCKING_CALLS.give_up();
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The counts are the whole process's.
    static ALONE: std::sync::Mutex<()> = std::sync::Mutex::new(());

    /// Makes the calls while other threads take moments. Gives how many calls have overlapped with one.
    fn overlaps(calls: usize, pause: impl Fn()) -> usize {
        let _alone = ALONE.lock();
        set_turn_taking(true);
        let (moments, is_done) = (AtomicU32::new(0), AtomicBool::new(false));
        let take_moments = || {
            while !is_done.load(SeqCst) {
                let _numbers = TransientNumbers::begin_long();
                moments.fetch_add(1, SeqCst);
            }
        };
        let overlaps = || {
            let before = moments.load(SeqCst);
            pause();
            moments.load(SeqCst) != before
        };
        std::thread::scope(|scope| {
            scope.spawn(take_moments);
            scope.spawn(take_moments);
            while moments.load(SeqCst) == 0 {}
            let count = (0..calls).filter(|_| BRIEF_CALLS.in_turn(overlaps)).count();
            is_done.store(true, SeqCst);
            count
        })
    }

    #[test]
    fn no_thread_joins_a_moment_that_a_call_has_prevented() {
        assert_eq!(overlaps(20_000, || (0..100).for_each(|_| std::hint::spin_loop())), 0);
    }

    #[test]
    fn slow_calls_that_follow_each_other_at_once_keep_their_turns() {
        assert_eq!(overlaps(600, || std::thread::sleep(Duration::from_millis(1))), 0);
    }

    #[test]
    fn an_open_goes_ahead_while_the_library_waits_for_its_moment() {
        let _alone = ALONE.lock();
        set_turn_taking(true);
        let turn = Turn::take();
        let has_begun = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let _numbers = TransientNumbers::begin();
                has_begun.store(true, SeqCst);
            });
            // It is well past any patience, and must still neither begin nor keep a call waiting.
            std::thread::sleep(4 * durations::OPEN_WAIT);
            let open =
                scope.spawn(|| BRIEF_CALLS.in_turn(|| (HOLDERS.load(SeqCst) & LOW_HALF, has_begun.load(SeqCst))));
            assert_eq!(open.join().unwrap(), (0, false));
            drop(turn);
        });
        assert!(has_begun.load(SeqCst));
    }
}
