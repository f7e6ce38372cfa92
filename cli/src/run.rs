//! `sidelane run`.

use std::convert::Infallible;
use std::ffi::{OsString, c_int};
use std::{fmt, io};

use anyhow::{Error, Result};

use crate::options::LaneOptions;

/// Run a program with its TCP streams on RDMA or shared memory
#[derive(clap::Args)]
#[command(override_usage = "sidelane run [OPTIONS] [--] PROGRAM [ARGS]...")]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
    #[command(flatten)]
    lane_options: LaneOptions,
}

/// Becomes the program, which thus keeps this process's id, signals and descriptors, and gives the exit status itself.
pub fn run(args: Args) -> Result<Infallible> {
    let program = &args.command[0];
    let cause = args.lane_options.environment()?.exec(program, &args.command);
    Err(CannotExec { program: program.clone(), cause }.into())
}

/// The statuses of env(1) and the shell, which programs seldom use for anything else.
pub fn exit_status(error: &Error) -> c_int {
    match error.downcast_ref::<CannotExec>() {
        Some(failure) if failure.cause.kind() == io::ErrorKind::NotFound => 127,
        Some(_) => 126,
        None => 125,
    }
}

#[derive(Debug)]
struct CannotExec {
    program: OsString,
    cause: io::Error,
}

impl fmt::Display for CannotExec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "cannot run {}: {}", self.program.display(), self.cause)
    }
}

impl std::error::Error for CannotExec {}
