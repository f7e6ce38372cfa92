//! The `sidelane` command.

// Rust's own start-up ignores SIGPIPE and reopens closed standard descriptors. `run` must pass both on as it got them.
#![cfg_attr(not(test), no_main)]

mod doctor;
mod drain;
mod filter;
mod json;
mod launch;
mod library;
mod manuals;
mod options;
mod process;
mod reasons;
mod rules;
mod run;
mod stat;
mod survey;
mod tap;
mod totals;
mod ttcp;

use std::ffi::c_int;
use std::fmt::Display;
use std::io::{self, Write};

use clap::{CommandFactory, Parser, Subcommand};
use sidelane_core::config;
use sidelane_core::observe::text::Printable;

/// Moves unmodified programs' TCP streams onto RDMA or shared memory.
#[derive(Parser)]
#[command(name = "sidelane", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Stat(stat::Args),
    /// Move running processes' connections back to TCP, and let them make no more lanes
    Drain(drain::Args),
    /// Let drained processes make lanes again
    Resume(drain::Args),
    Doctor(doctor::Args),
    Tap(tap::Args),
    Ttcp(ttcp::Args),
    #[command(subcommand)]
    Rules(rules::Command),
    Manuals(manuals::Args),
}

/// Ignores a failed write, since a broken stderr must not change how the program runs.
fn warn(text: impl Display) {
    let _ = io::stderr().write_all(format!("sidelane: warning: {}\n", Printable(text)).as_bytes());
}

#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> c_int {
    let (outcome, failure) = match Cli::parse().command {
        Command::Run(args) => {
            let Err(error) = run::run(args);
            let status = run::exit_status(&error);
            (Err(error), status)
        }
        Command::Stat(args) => (stat::run(args), 1),
        Command::Drain(args) => (drain::run(args, drain::Order::Drain), 1),
        Command::Resume(args) => (drain::run(args, drain::Order::Resume), 1),
        Command::Doctor(args) => (doctor::run(args), 1),
        Command::Tap(args) => (tap::run(args), 1),
        Command::Manuals(args) => (manuals::run(args, Cli::command()), 1),
        Command::Ttcp(args) => (ttcp::run(args), 1),
        Command::Rules(command) => (rules::run(command), 1),
    };
    let Err(error) = outcome else { return 0 };
    // Formatted first, since stderr has no buffer and would take it a character at a time.
    let message = match error.downcast_ref::<config::Error>() {
        Some(mistakes) => format!("{mistakes:#}\n"),
        None => format!("sidelane: {}\n", Printable(format_args!("{error:#}"))),
    };
    eprint!("{message}");
    failure
}
