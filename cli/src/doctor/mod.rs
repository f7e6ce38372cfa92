//! `sidelane doctor`.

mod devices;
mod findings;
mod host;
mod loopback;
mod peer;
mod rdma;

use anyhow::{Result, ensure};
use findings::{Findings, Grade};

use crate::json;
use crate::options::LaneOptions;

/// Check what the lanes need on this host, or prove a lane to another
#[derive(clap::Args)]
pub struct Args {
    /// Show the path to HOST, and try a lane to a `sidelane ttcp -r -s` that waits there
    host: Option<String>,
    /// The port of that ttcp
    #[arg(short, long, default_value_t = 5001, requires = "host")]
    port: u16,
    /// Print the findings as one JSON object on one line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    lane_options: LaneOptions,
}

pub fn run(args: Args) -> Result<()> {
    let mut findings = Findings::new(!args.json);
    let config = host::check(&mut findings, &args.lane_options)?;
    if let Some((host, config)) = args.host.as_ref().zip(config) {
        peer::check(&mut findings, &args, host, config)?;
    }
    if args.json {
        print!("{}", json::line(&findings)?);
    }
    ensure!(
        findings.faults == 0,
        "{} {} found",
        findings.faults,
        if findings.faults == 1 { "fault" } else { "faults" }
    );
    Ok(())
}
