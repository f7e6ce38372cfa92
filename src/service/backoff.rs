//! How the pause between the tries of one search grows. A dial can come before its listener.

use crate::durations;
use std::time::Duration;

#[derive(Clone, Copy)]
pub enum Backoff {
    /// Grows slowly. The obstacle may go at any moment, and the connection then stays on TCP for the rest of the pause.
    Gentle,
    Doubling,
    /// Grows fast, for a peer that keeps refusing.
    Steep,
}

impl Backoff {
    pub fn lengthen(self, pause: Duration) -> Duration {
        match self {
            Self::Gentle => {
                (pause + pause.min(durations::BRIEF_DIAL_PAUSE).max(pause / 4)).min(durations::LONGEST_DIAL_PAUSE)
            }
            Self::Doubling => (pause * 2).min(durations::LONGEST_DIAL_PAUSE),
            Self::Steep => (pause * 4).min(4 * durations::LONGEST_DIAL_PAUSE),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times of the tries after the first.
    fn tries(backoff: Backoff) -> impl Iterator<Item = Duration> {
        let pauses =
            std::iter::successors(Some(durations::FIRST_DIAL_PAUSE), move |&pause| Some(backoff.lengthen(pause)));
        pauses.scan(Duration::ZERO, |time, pause| {
            *time += pause;
            Some(*time)
        })
    }

    #[test]
    fn a_gentle_backoff_tries_again_within_half_the_time_that_it_has_waited() {
        for ready in (100..5000).map(Duration::from_millis) {
            assert!(tries(Backoff::Gentle).find(|&time| time >= ready).unwrap() < ready * 3 / 2, "{ready:?}");
        }
    }

    #[test]
    fn no_backoff_makes_more_than_a_few_tries_a_second() {
        let count = |backoff| tries(backoff).take_while(|&time| time < Duration::from_secs(5)).count();
        assert_eq!([Backoff::Gentle, Backoff::Doubling, Backoff::Steep].map(count), [32, 27, 10]);
    }
}
