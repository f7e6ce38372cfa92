//! The moments in which the library holds numbers from the program's own range.
//!
//! The kernel gives each new descriptor the lowest free number, and only then can the library move it away. Meanwhile the
//! program's `open` would get another number or none, and its `close` or `dup2` could hit ours. So the library and the
//! program take turns. Neither waits long, since the other may be blocked, or have jumped out of its call.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use super::clock::{self, Instant};
use super::lock;
use super::thread::{Section, Thread};

/// Whether the library has had a thread, and may still make calls. It guards no other memory.
static ARE_TURNS_TAKEN: AtomicBool = AtomicBool::new(false);

// Each side counts itself, and then reads the other's count. `SeqCst` ensures that at least one sees the other.
/// How many threads have [`TransientNumbers`].
static HOLDERS: AtomicU32 = AtomicU32::new(0);
/// When the program stops waiting for them.
static HELD_UNTIL: AtomicU64 = AtomicU64::new(0);
/// The program's calls that wait for their turn. They come before the library's next.
static QUEUED: Calls = Calls::new();

pub static BRIEF_CALLS: Calls = Calls::new();
/// Those that are expected to block.
pub static BLOCKING_CALLS: Calls = Calls::new();

// How long the library waits for each kind. The kernel takes or looks up a number as a call begins, so one that is
// blocked has done so.
const QUEUE_PATIENCE: Duration = Duration::from_millis(2);
const BRIEF_PATIENCE: Duration = Duration::from_millis(20);
const BLOCKING_PATIENCE: Duration = Duration::from_micros(50);

#[inline(always)]
pub fn are_turns_taken() -> bool {
    ARE_TURNS_TAKEN.load(Relaxed)
}

pub fn set_turn_taking(is_on: bool) {
    ARE_TURNS_TAKEN.store(is_on, Relaxed);
}

/// The library's turn. While one exists, its thread may hold numbers that the program could have had.
pub struct TransientNumbers {
    _section: Section,
}

impl TransientNumbers {
    pub fn begin() -> Self {
        Self::begin_after(BRIEF_PATIENCE)
    }

    /// For a turn of milliseconds. A call that has been kept off the processor is likely to come back within it.
    pub fn begin_long() -> Self {
        Self::begin_after(10 * BRIEF_PATIENCE)
    }

    fn begin_after(patience: Duration) -> Self {
        /// Loading the RDMA libraries takes a fraction of this, unless it needs a lock that the program holds.
        const LONGEST_TURN: Duration = Duration::from_secs(3);
        let (section, thread) = (Section::enter(), Thread::current());
        if thread.transients.replace(thread.transients.get() + 1) == 0 {
            QUEUED.outwait(QUEUE_PATIENCE);
            HELD_UNTIL.store((Instant::now() + LONGEST_TURN).0, SeqCst);
            HOLDERS.fetch_add(1, SeqCst);
            // A thread in a fork or a signal handler would wait for itself.
            if !thread.has_turn.get() {
                BRIEF_CALLS.outwait(patience);
                BLOCKING_CALLS.outwait(BLOCKING_PATIENCE);
            }
        }
        Self { _section: section }
    }
}

impl Drop for TransientNumbers {
    fn drop(&mut self) {
        let depth = &Thread::current().transients;
        if depth.replace(depth.get() - 1) == 1 && HOLDERS.fetch_sub(1, SeqCst) == 1 && QUEUED.exist() {
            lock::wake(&HOLDERS, i32::MAX);
        }
    }
}

/// The program's calls of one kind that are under way.
pub struct Calls {
    /// The low half counts them. The high half is the round, which ends when the library gives up on those that it has counted.
    state: AtomicU32,
}

const COUNT: u32 = 0xffff;

impl Calls {
    const fn new() -> Self {
        Self { state: AtomicU32::new(0) }
    }

    fn join(&'static self) -> Place {
        Place { calls: self, round: self.state.fetch_add(1, SeqCst) & !COUNT }
    }

    fn exist(&self) -> bool {
        self.state.load(SeqCst) & COUNT != 0
    }

    fn outwait(&self, patience: Duration) {
        const USUAL_CALL: Duration = Duration::from_micros(10);
        if !self.exist() {
            return;
        }
        let until = Instant::now() + USUAL_CALL;
        while self.exist() && Instant::now() < until {}
        // Only sleep counts. In other time that has passed, the whole machine may have stood still.
        let mut slept = Duration::ZERO;
        while self.exist() {
            if slept >= patience {
                return self.give_up();
            }
            let pause = USUAL_CALL.max(slept / 2);
            clock::sleep(pause);
            slept += pause;
        }
    }

    fn give_up(&self) {
        let _ = self.state.fetch_update(SeqCst, SeqCst, |state| Some((state | COUNT).wrapping_add(1)));
    }

    /// Waits until the library holds no number of the program's.
    #[inline]
    pub fn take_turn(&'static self) -> Turn {
        if !are_turns_taken() || Thread::current().is_inside() {
            return Turn(None);
        }
        let place = self.join();
        let place = if HOLDERS.load(SeqCst) == 0 { place } else { self.queue(place) };
        Thread::current().has_turn.set(true);
        Turn(Some(place))
    }

    #[inline]
    pub fn in_turn<T>(&'static self, call: impl FnOnce() -> T) -> T {
        let _turn = self.take_turn();
        call()
    }

    #[cold]
    fn queue(&'static self, mut place: Place) -> Place {
        let _section = Section::enter();
        while let holders @ 1.. = HOLDERS.load(SeqCst)
            && Instant::now().0 < HELD_UNTIL.load(SeqCst)
        {
            let _queued = QUEUED.join();
            drop(place);
            // Once the library has given up on the queue, it wakes nobody.
            lock::wait(&HOLDERS, holders, Some(QUEUE_PATIENCE));
            place = self.join();
        }
        place
    }
}

/// One call's place in a count.
struct Place {
    calls: &'static Calls,
    round: u32,
}

impl Drop for Place {
    #[inline]
    fn drop(&mut self) {
        let _ =
            self.calls.state.fetch_update(SeqCst, SeqCst, |state| (state & !COUNT == self.round).then(|| state - 1));
    }
}

/// The program's turn.
pub struct Turn(Option<Place>);

impl Drop for Turn {
    #[inline]
    fn drop(&mut self) {
        if self.0.is_some() {
            Thread::current().has_turn.set(false);
        }
    }
}

/// A forked child has none of the other threads.
pub fn forget_all() {
    Thread::current().has_turn.set(false);
    HOLDERS.store(0, SeqCst);
    [&QUEUED, &BRIEF_CALLS, &BLOCKING_CALLS].into_iter().for_each(Calls::give_up);
}
