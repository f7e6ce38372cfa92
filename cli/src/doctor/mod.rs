//! `sidelane doctor`.

mod devices;
mod host;
mod loopback;
mod peer;

use std::fmt::Display;

use anyhow::{Result, ensure};
use sidelane_core::observe::text::Printable;

use crate::options::LaneOptions;
use crate::reasons;

/// Check what the lanes need on this host, or prove a lane to another
#[derive(clap::Args)]
pub struct Args {
    /// Show the path to HOST, and try a lane to a `sidelane ttcp -r -s` that waits there
    host: Option<String>,
    /// The port of that ttcp
    #[arg(short, long, default_value_t = 5001, requires = "host")]
    port: u16,
    #[command(flatten)]
    lane_options: LaneOptions,
}

/// Prints each finding as it is made.
#[derive(Default)]
struct Findings {
    faults: usize,
}

impl Findings {
    fn print(&self, grade: &str, subject: &str, text: impl Display) {
        println!("{grade:<5} {subject:<11} {}", Printable(text));
    }

    fn ok(&self, subject: &str, text: impl Display) {
        self.print("ok", subject, text);
    }

    /// Something that limits the lanes, and that a host may well do without.
    fn note(&self, subject: &str, text: impl Display, cure: impl Display) {
        self.print("note", subject, text);
        self.print("", "", format_args!("cure: {cure}"));
    }

    fn fault(&mut self, subject: &str, text: impl Display, cure: impl Display) {
        self.faults += 1;
        self.print("FAULT", subject, text);
        self.print("", "", format_args!("cure: {cure}"));
    }

    fn fault_by_reason(&mut self, subject: &str, text: impl Display, reason: &str) {
        let advice = reasons::advice(reason);
        self.fault(subject, format_args!("{text} ({reason}). {}", advice.cause), advice.cure);
    }
}

pub fn run(args: Args) -> Result<()> {
    let mut findings = Findings::default();
    let config = host::check(&mut findings, &args.lane_options)?;
    if let Some((host, config)) = args.host.as_ref().zip(config) {
        peer::check(&mut findings, &args, host, config)?;
    }
    ensure!(
        findings.faults == 0,
        "{} {} found",
        findings.faults,
        if findings.faults == 1 { "fault" } else { "faults" }
    );
    Ok(())
}
