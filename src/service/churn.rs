//! Changes the state of connections at random moments, in the build with the `churn` feature.
//!
//! It makes only changes that can come at any moment in the released library too, so a program must notice none.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use crate::config::units::parse_time;
use crate::connection::{self, Handle};
use crate::durations;
use crate::setup;
use crate::stream::{Kernel, Stream};
use crate::sys::clock::Instant;
use crate::sys::jitter;
use crate::wire::Reason;

const MOST_CONNECTIONS_IN_A_ROUND: usize = 32;

pub(super) struct Churn {
    period: Duration,
    next_round: Instant,
    /// How many rounds each connection has been in, by its index.
    ages: BTreeMap<u32, (Handle, u32)>,
}

impl Churn {
    pub fn new() -> Self {
        let parse =
            |text: std::ffi::OsString| parse_time(&text.to_string_lossy()).expect("SIDELANE_CHURN_PERIOD is a time");
        let period = setup::variable("SIDELANE_CHURN_PERIOD").map_or(durations::CHURN_PERIOD, parse);
        Self { period, next_round: Instant::default(), ages: BTreeMap::new() }
    }

    /// Runs a round if one is due, and returns when the next is.
    pub fn step(&mut self) -> Option<Instant> {
        let mut chance = jitter::chance()?;
        if Instant::now() >= self.next_round {
            let managed = connection::all().into_iter().filter(|handle| handle.is_managed());
            for handle in chance.choose_multiple(managed, MOST_CONNECTIONS_IN_A_ROUND) {
                let change = |stream: &mut Stream, tcp: &mut dyn Kernel| {
                    disturb(stream, tcp, self.grow_older(handle), &mut chance)
                };
                handle.update(|connection| connection.disturb(change));
            }
            self.next_round = Instant::now() + self.period.mul_f32(chance.f32());
        }
        Some(self.next_round)
    }

    fn grow_older(&mut self, handle: Handle) -> u32 {
        let age = self.ages.get(&handle.index()).filter(|known| known.0.is_current()).map_or(0, |known| known.1 + 1);
        self.ages.insert(handle.index(), (handle, age));
        age
    }
}

fn disturb(stream: &mut Stream, tcp: &mut dyn Kernel, age: u32, chance: &mut Rng) {
    if stream.lacks_required_lane() {
        return;
    }
    // One end in five settles, most of them young. An even rate would leave long connections with nothing to churn.
    let settles = chance.f64() < 2.0 / f64::from(age + 10).powi(2);
    if settles {
        stream.hand_back(tcp, Reason::SocketOption);
    } else if chance.u8(..6) != 0 {
        stream.search.hasten(tcp.now());
        stream.handle_timeout(tcp);
    } else if stream.search.is_seeking() {
        stream.handle_search_result(tcp, Err(Reason::NoAnswer));
    } else {
        stream.hand_back(tcp, if chance.bool() { Reason::Idle } else { Reason::Stalled });
    }
}
