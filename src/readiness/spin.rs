//! How long a thread looks for an event before it sleeps. Each thread learns this from its own last waits.
//!
//! A spin starts busy, and goes on by yielding. The yields let a peer on the same core run, at a fraction of the
//! cost of a sleep and a wake-up. Where threads outnumber the cores, a yield loses a whole time slice instead. So a
//! thread stops yielding while that has taken more than a small share of its time.
//!
//! No thread spins on a lane whose round trip is long. On rdma a spin is longer by the time that the network should
//! take, for a round trip and for the bytes in flight.

use std::cell::Cell;
use std::time::Duration;

use super::Patience;
use crate::durations;
use crate::setup;
use crate::sys::Result;
use crate::sys::clock::Instant;
use crate::sys::rate::Bucket;

const MOST_SKIPS: u16 = 255;
/// Costly yields may take one part in so many of a thread's time.
const COSTLY_SHARE: u32 = 64;

#[derive(Clone, Copy)]
struct Habit {
    /// Waits that go straight to sleep before the next spin.
    skips: u16,
    /// How many the next failure adds.
    penalty: u16,
    shares_core: bool,
}

thread_local! {
    static HABIT: Cell<Habit> = const { Cell::new(Habit { skips: 0, penalty: 0, shares_core: false }) };
    static COSTLY_YIELDS: Bucket = const { Bucket::new() };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// Look at memory only.
    Busy,
    /// A system call has been spent, so another to look at kernel descriptors is in proportion.
    Yielded,
    Over,
}

#[derive(Clone, Copy, Default)]
enum Phase {
    #[default]
    New,
    Spinning {
        busy_until: Instant,
        until: Instant,
        last_yield: Duration,
    },
    Over,
}

/// One wait's spin.
#[derive(Default)]
pub(super) struct Spinner(Phase);

impl Spinner {
    #[inline]
    pub fn is_new(&self) -> bool {
        matches!(self.0, Phase::New)
    }

    #[inline]
    pub fn is_spinning(&self) -> bool {
        matches!(self.0, Phase::Spinning { .. })
    }

    /// The event has come. If the spin was not over, it counts as a success. The next wait starts afresh.
    #[inline]
    pub fn succeed(&mut self) {
        let Phase::Spinning { last_yield, .. } = std::mem::take(&mut self.0) else { return };
        if last_yield > durations::COSTLY_YIELD {
            learn_from_failure();
        } else {
            HABIT.set(Habit {
                skips: 0,
                penalty: HABIT.get().penalty / 2,
                shares_core: last_yield > durations::QUICK_YIELD,
            });
        }
    }

    /// Starts the spin, unless it has begun. It lasts longer by the time that a network is `expected` to take.
    #[inline]
    pub fn begin(&mut self, expected: Duration) {
        if let Phase::New = self.0 {
            self.0 = first_phase(expected);
        }
    }

    /// Lets a moment pass.
    #[inline]
    pub fn step(&mut self, deadline: Option<Instant>) -> Step {
        let Phase::Spinning { busy_until, until, last_yield } = &mut self.0 else { return Step::Over };
        let now = Instant::now();
        if now < *busy_until {
            std::hint::spin_loop();
            return Step::Busy;
        }
        if now >= *until || deadline.is_some_and(|deadline| now >= deadline) {
            self.0 = Phase::Over;
            learn_from_failure();
            return Step::Over;
        }
        rustix::thread::sched_yield();
        *last_yield = Instant::now().since(now);
        if *last_yield > durations::COSTLY_YIELD {
            note_costly_yield(*last_yield, now);
        }
        Step::Yielded
    }
}

#[inline]
fn first_phase(expected: Duration) -> Phase {
    let habit = HABIT.get();
    let limit = setup::get().settings.spin;
    if habit.skips > 0 || limit.is_zero() {
        HABIT.set(Habit { skips: habit.skips.saturating_sub(1), ..habit });
        return Phase::Over;
    }
    let now = Instant::now();
    if COSTLY_YIELDS.with(|lost| lost.is_empty(durations::YIELD_ALLOWANCE * COSTLY_SHARE, now)) {
        let until = now + expected + durations::BUSY_SPIN.min(limit);
        return Phase::Spinning { busy_until: until, until, last_yield: Duration::ZERO };
    }
    let busy_until = if habit.shares_core { now } else { now + expected + durations::BUSY_SPIN.min(limit) };
    Phase::Spinning { busy_until, until: now + expected + limit, last_yield: Duration::ZERO }
}

#[cold]
fn note_costly_yield(time: Duration, now: Instant) {
    COSTLY_YIELDS.with(|lost| lost.take(time * COSTLY_SHARE, 2 * durations::YIELD_ALLOWANCE * COSTLY_SHARE, now));
}

fn learn_from_failure() {
    let habit = HABIT.get();
    HABIT.set(Habit { skips: habit.penalty, penalty: (2 * habit.penalty + 1).min(MOST_SKIPS), ..habit });
}

/// The spin of poll and of epoll. `look` gives how many events it has found, and [`Pollable::expected_wait`] for the
/// next look. It is told whether the thread has just yielded. Gives zero once it is time to sleep.
///
/// [`Pollable::expected_wait`]: crate::connection::Pollable::expected_wait
#[inline]
pub(super) fn spin(
    patience: &mut Patience,
    mut expected_wait: Option<Duration>,
    mut look: impl FnMut(bool) -> Result<(usize, Option<Duration>)>,
) -> Result<usize> {
    let mut spinner = Spinner::default();
    while let Some(expected) = expected_wait
        && !patience.is_instant()
        && !patience.is_signalled()
    {
        spinner.begin(expected);
        let step = spinner.step(patience.deadline());
        if step == Step::Over {
            break;
        }
        let count;
        (count, expected_wait) = look(step == Step::Yielded)?;
        if count != 0 {
            spinner.succeed();
            return Ok(count);
        }
    }
    Ok(0)
}

/// Spins until `time`, if that is not zero.
#[inline]
pub fn spin_until(time: Instant) {
    while time != Instant::default() && Instant::now() < time {
        std::hint::spin_loop();
    }
}
