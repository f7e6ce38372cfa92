//! Seeded runs. `SIMULATOR_SEEDS` sets how many, and `SIMULATOR_SEED` replays one with every step printed.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::TRACING;
use super::plan::Plan;
use super::random::Random;
use super::world::World;

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

/// Calls `check` with each seed's generator, and names the seeds that fail.
pub fn for_each_seed(count: u64, check: impl Fn(Random)) {
    const MOST_FAILURES: usize = 200;
    if let Some(seed) = variable("SIMULATOR_SEED") {
        TRACING.set(true);
        return check(Random(seed));
    }
    let failures = (0..count).filter_map(|seed| {
        let panic = catch_unwind(AssertUnwindSafe(|| check(Random(seed)))).err()?;
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Some(format!("SIMULATOR_SEED={seed}: {}", message.and_then(|text| text.lines().next()).unwrap_or_default()))
    });
    let failures: Vec<_> = failures.take(MOST_FAILURES).collect();
    assert!(failures.is_empty(), "to replay a failure, set its variable:\n{}", failures.join("\n"));
}

#[test]
fn random_schedules_show_only_what_tcp_could() {
    for_each_seed(variable("SIMULATOR_SEEDS").unwrap_or(5000), |mut random| {
        World::run(&Plan::random(&mut random), random);
    });
}
