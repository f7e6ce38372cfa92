//! A deterministic simulator: two programs, their streams, TCP and a lane, stepped in a seeded order on a virtual clock.
//!
//! An rdma lane is the real one, on a [`device::Simulated`] device. An shm lane is a model, and loom checks the real one.
//!
//! A [`plan::Plan`] says what the programs do and what goes wrong. The [`world::World`] runs it, and the
//! [`ledger::Ledger`] holds every result against what plain TCP could have given.

/// Prints a line of the schedule, when one seed is replayed.
macro_rules! trace {
    ($($argument:tt)*) => {
        if super::TRACING.get() {
            println!($($argument)*);
        }
    };
}

mod behaviour;
mod cable;
mod calls;
mod device;
mod fabric;
mod host;
mod ledger;
mod plan;
mod program;
mod random;
mod relay;
mod schedules;
mod shm;
mod tcp;
mod waits;
mod world;

thread_local! {
    static TRACING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}
