//! `sidelane run`.

mod obstacles;
mod summary;
mod supervisor;

use std::convert::Infallible;
use std::ffi::{OsString, c_int};
use std::io::Write;
use std::{fmt, io};

use anyhow::{Context, Error, Result};
use obstacles::Obstacle;
use summary::Report;

use crate::launch::Environment;
use crate::options::LaneOptions;
use crate::warn;

/// Run a program with its TCP streams on RDMA or shared memory
#[derive(clap::Args)]
#[command(override_usage = "sidelane run [OPTIONS] [--] PROGRAM [ARGS]...")]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
    /// When the program ends, say what went on which lane, and why the rest did not
    #[arg(long)]
    summary: bool,
    #[command(flatten)]
    lane_options: LaneOptions,
}

/// Becomes the program, which thus keeps this process's id, signals and descriptors, and gives the exit status itself.
pub fn run(args: Args) -> Result<Infallible> {
    let program = &args.command[0];
    let mut environment = args.lane_options.environment()?;
    args.lane_options.warn_of_slips()?;
    if let Some(Obstacle { file, cause, chokes }) = obstacles::find(program) {
        warn(format_args!("{} {cause}; its connections stay on TCP", file.display()));
        if chokes {
            environment.unload();
        }
    }
    if args.summary {
        stay_for_summary(&mut environment)?;
    }
    let cause = environment.exec(program, &args.command);
    Err(CannotExec { program: program.clone(), cause }.into())
}

/// Returns only in a child, which is to become the program.
fn stay_for_summary(environment: &mut Environment) -> Result<()> {
    let report = Report::arrange(environment)?;
    let Some(child) = supervisor::fork().context("cannot start a process")? else {
        let _ = report.folder.map(tempfile::TempDir::keep);
        return Ok(());
    };
    let status = child.wait();
    // A broken stderr must not change the exit status.
    let _ = io::stderr().write_all(report.summarise(status.code().is_none()).as_bytes());
    supervisor::end_as(status)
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
