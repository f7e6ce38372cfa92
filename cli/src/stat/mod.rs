//! `sidelane stat`.

mod output;
mod survey;

use std::io::{self, IsTerminal, Write};
use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use survey::Row;

/// Show each live TCP connection's lane, or the reason why it has none
#[derive(clap::Args)]
pub struct Args {
    /// Show again every SECONDS, with rates
    #[arg(short, long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "1", value_parser = parse_period)]
    watch: Option<Duration>,
    /// Stop after showing COUNT times
    #[arg(short, long, requires = "watch", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Print the connections as one JSON array on one line
    #[arg(long)]
    json: bool,
    /// Print Prometheus text
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
    #[command(flatten)]
    filter: Filter,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
struct Filter {
    /// Only this process; may be repeated
    #[arg(short, long)]
    pid: Vec<i32>,
    /// Only programs of this name
    #[arg(long, value_name = "NAME")]
    program: Option<String>,
    /// Only connections with this port at either end
    #[arg(long)]
    port: Option<u16>,
    /// Only connections with this IP address at either end
    #[arg(long)]
    address: Option<IpAddr>,
    /// Only connections that are on this lane now
    #[arg(long, value_parser = ["rdma", "shm", "tcp"])]
    lane: Option<String>,
    /// Only connections that are on TCP for this reason
    #[arg(long)]
    reason: Option<String>,
    /// Only processes that have the library loaded
    #[arg(long)]
    preloaded: bool,
}

impl Filter {
    fn admits(&self, row: &Row) -> bool {
        let ends = [row.local, row.peer];
        self.program.as_ref().is_none_or(|program| *program == row.program)
            && self.port.is_none_or(|port| ends.iter().any(|end| end.port() == port))
            && self.address.is_none_or(|address| ends.iter().any(|end| end.ip() == address.to_canonical()))
            && self.lane.as_ref().is_none_or(|lane| *lane == row.lane)
            && (self.reason.is_none() || self.reason == row.reason)
            && !(self.preloaded && row.reason.as_deref() == Some(crate::reasons::NO_LIBRARY))
    }
}

fn parse_period(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=86400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("write a number of seconds from 0.01 to 86400")
}

pub fn run(args: Args) -> Result<()> {
    const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
    let (mut earlier, mut then) = (Vec::new(), Instant::now());
    for round in 0..args.count.unwrap_or(if args.watch.is_some() { u64::MAX } else { 1 }) {
        if let Some(period) = args.watch.filter(|_| round != 0) {
            thread::sleep(period.saturating_sub(then.elapsed()));
        }
        let now = Instant::now();
        let mut rows = survey::rows(&args.filter.pid)?;
        survey::add_rates(&mut rows, &earlier, now - then);
        let shown: Vec<_> = rows.iter().filter(|row| args.filter.admits(row)).collect();
        let text = match args.watch {
            _ if args.json => output::json(&shown)?,
            _ if args.prometheus => output::prometheus(&shown),
            Some(_) if io::stdout().is_terminal() => CLEAR_SCREEN.to_owned() + &output::table(&shown, true),
            Some(_) => output::table(&shown, true) + "\n",
            None => output::table(&shown, false),
        };
        io::stdout().write_all(text.as_bytes())?;
        earlier = rows;
        then = now;
    }
    Ok(())
}
