//! `sidelane ttcp`: a throughput and latency test on ordinary sockets.

mod aio;
mod args;
mod buffer;
mod endpoint;
mod meter;
mod pattern;
mod summary;
mod transfer;
mod witness;

use std::env;
use std::io::{self, Write};
use std::net::TcpStream;

use anyhow::{Context, Error, Result};
pub use args::Args;
use meter::Meter;
use summary::Summary;
use transfer::Job;

use crate::launch::Environment;
use crate::options::misspellings;
use crate::warn;

pub fn run(args: Args) -> Result<()> {
    restart_if_needed(&args)?;
    let mut job = Job::new(&args)?;
    let listener = args.receive.then(|| endpoint::listener(&args)).transpose()?;
    // Scripts expect the receiver's first line to say where it listens.
    misspellings().for_each(warn);
    let Some(listener) = listener else { return measure(&args, job, endpoint::connect(&args)?) };
    loop {
        let (stream, _) = listener.accept().context("cannot accept a connection")?;
        if !args.keep {
            drop(listener);
            return measure(&args, job, stream);
        } else if let Err(error) = measure(&args, job, stream) {
            warn(format_args!("{error:#}"));
        }
        job = Job::new(&args)?;
    }
}

fn measure(args: &Args, mut job: Job, mut stream: TcpStream) -> Result<()> {
    stream.set_nodelay(args.nodelay || args.round_trip).context("cannot set TCP_NODELAY")?;
    let ends = (stream.local_addr()?, stream.peer_addr().context("the peer has already gone")?);

    let mut meter = Meter::start(args.planned_bytes(), args.omit);
    job.run(&mut stream, &mut meter).with_context(|| format!("failed after {} bytes", meter.bytes()))?;
    let summary = Summary::new(args, ends, meter.stop(), &stream)?;
    drop(stream);

    let text = if args.json { serde_json::to_string(&summary)? } else { summary.to_string() };
    let stdout_holds_data = args.receive && !args.uses_pattern();
    Ok(if stdout_holds_data { writeln!(io::stderr(), "{text}") } else { writeln!(io::stdout(), "{text}") }?)
}

/// Starts this command again in the environment that the options ask for. If it has that already, it returns.
fn restart_if_needed(args: &Args) -> Result<()> {
    let environment = if args.kernel {
        let mut environment = Environment::default();
        environment.unload();
        environment
    } else {
        let mut environment = args.lane_options.environment()?;
        // The command shares the library's code for system calls, and uses none of it on its connection.
        environment.set("SIDELANE_TRUST_RAW_CALLS", "on");
        environment
    };
    if environment.is_current() {
        return Ok(());
    }
    let argv: Vec<_> = env::args_os().collect();
    Err(Error::new(environment.exec(env::current_exe()?.as_os_str(), &argv)).context("cannot restart with the library"))
}
