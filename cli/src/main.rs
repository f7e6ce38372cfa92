//! The `sidelane` command.

// Rust's own start-up ignores SIGPIPE and reopens closed standard descriptors. `run` must pass both on as it got them.
#![cfg_attr(not(test), no_main)]

mod launch;
mod options;
mod rules;
mod run;
mod ttcp;

use std::ffi::c_int;

use clap::{Parser, Subcommand};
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
    Ttcp(ttcp::Args),
    #[command(subcommand)]
    Rules(rules::Command),
}

#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> c_int {
    let (outcome, failure) = match Cli::parse().command {
        Command::Run(args) => {
            let Err(error) = run::run(args);
            let status = run::exit_status(&error);
            (Err(error), status)
        }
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
