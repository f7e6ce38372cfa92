//! `sidelane stat`.

mod prometheus;
mod tables;

use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use sidelane_core::observe::text::Printable;

use crate::filter::Filter;
use crate::json;
use crate::process::{self, Networks, Process};
use crate::survey::{self, Row};
use crate::totals::ProcessTotals;

/// Show each live TCP connection's lane, or the reason why it has none
#[derive(clap::Args)]
pub struct Args {
    /// Show each process's totals, which include its closed connections
    #[arg(short, long)]
    totals: bool,
    /// Show again every SECONDS, with rates
    #[arg(short, long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "1", value_parser = parse_period)]
    watch: Option<Duration>,
    /// Stop after showing COUNT times
    #[arg(short, long, requires = "watch", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Print one JSON array on one line
    #[arg(long)]
    json: bool,
    /// Print Prometheus text: each connection and the totals, or with --totals only those
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
    #[command(flatten)]
    filter: Filter,
}

fn parse_period(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=86400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("write a number of seconds from 0.01 to 86400")
}

pub fn run(args: Args) -> Result<()> {
    const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
    args.filter.warn_of_reason();
    let mut earlier = Vec::new();
    let mut then = Instant::now();
    for round in 0..args.count.unwrap_or(if args.watch.is_some() { u64::MAX } else { 1 }) {
        if let Some(period) = args.watch.filter(|_| round != 0) {
            thread::sleep(period.saturating_sub(then.elapsed()));
        }
        let now = Instant::now();
        let processes = process::open_all(&args.filter.pid)?;
        let mut networks = Networks::default();
        let mut rows = if args.totals { Vec::new() } else { survey::rows(&processes, &mut networks) };
        survey::add_rates(&mut rows, &earlier, now - then);
        let shown: Vec<_> = rows.iter().filter(|row| args.filter.admits(row)).collect();
        let totals =
            if args.totals || args.prometheus { totals(&processes, &mut networks, &args.filter) } else { Vec::new() };
        if round == 0 && shown.is_empty() && totals.is_empty() {
            args.filter.warn_of_program(&processes, &rows);
        }
        let text = render(&args, &shown, &totals)?;
        let text = match args.watch.filter(|_| !args.json) {
            Some(_) if io::stdout().is_terminal() => CLEAR_SCREEN.to_owned() + &text,
            Some(_) => text + "\n",
            None => text,
        };
        io::stdout().write_all(text.as_bytes())?;
        earlier = rows;
        then = now;
    }
    Ok(())
}

fn totals(processes: &[Process], networks: &mut Networks, filter: &Filter) -> Vec<ProcessTotals> {
    let of = |process: &Process| {
        let network = Some(networks.of(process))
            .filter(|network| network.has_thread_of(process) && filter.picks(process, network))?;
        let complain = |error| eprintln!("sidelane: process {} gives no totals: {}", process.pid, Printable(error));
        ProcessTotals::of(process, network).map_err(complain).ok()?
    };
    processes.iter().filter(|process| !process.sockets.is_empty()).filter_map(of).collect()
}

fn render(args: &Args, rows: &[&Row], totals: &[ProcessTotals]) -> serde_json::Result<String> {
    Ok(match args.totals {
        true if args.json => json::line(&totals)?,
        false if args.json => json::line(&rows)?,
        true if args.prometheus => prometheus::totals(totals),
        false if args.prometheus => prometheus::connections(rows) + &prometheus::totals(totals),
        true => tables::totals(totals),
        false => tables::connections(rows, args.watch.is_some()),
    })
}
