//! The command line. Short options and defaults are classic ttcp's.

use sidelane_core::config::units::{GIB, parse_size};

use crate::options::LaneOptions;

const STREAM_LENGTH: usize = 8192;
const STREAM_COUNT: u64 = 2048;
const ROUND_TRIP_LENGTH: usize = 64;
const ROUND_TRIP_COUNT: u64 = 10_000;

/// Measure throughput or latency, and show which lane carried the bytes
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("direction").required(true),
    override_usage = "sidelane ttcp -r [OPTIONS] [ADDRESS]\n       sidelane ttcp -t [OPTIONS] HOST"
)]
pub struct Args {
    /// Transmit to HOST
    #[arg(short, long, group = "direction", requires = "host")]
    pub transmit: bool,
    /// Receive one connection
    #[arg(short, long, group = "direction")]
    pub receive: bool,
    /// With -r, go on to the next connection, until it is ended
    #[arg(short, long, conflicts_with = "transmit")]
    pub keep: bool,
    /// With -t, the receiver; with -r, the address to listen on [default: all]
    pub host: Option<String>,
    /// Send a pattern and discard what arrives, in place of stdin and stdout
    #[arg(short, long)]
    source_sink: bool,
    /// Bytes in each write or read, such as 4096, 4k or 1M [default: 8k, or 64 with --round-trip]
    #[arg(short, long, value_name = "SIZE", value_parser = parse_length)]
    length: Option<usize>,
    /// How many buffers -t -s sends [default: 2048, or 10000 with --round-trip]
    #[arg(short, long, value_name = "COUNT", value_parser = parse_count)]
    number: Option<u64>,
    /// The TCP port; with -r, 0 picks a free one
    #[arg(short, long, default_value_t = 5001)]
    pub port: u16,
    /// Set TCP_NODELAY
    #[arg(short = 'D', long)]
    pub nodelay: bool,
    /// Use IPv4 only
    #[arg(short = '4', conflicts_with = "ipv6")]
    pub ipv4: bool,
    /// Use IPv6 only
    #[arg(short = '6')]
    pub ipv6: bool,
    /// Have each buffer echoed before the next is sent, and report percentiles (both ends, with the same -l; implies -s, -D)
    #[arg(long)]
    pub round_trip: bool,
    /// Fail on any wrong or missing byte (both ends; implies -s)
    #[arg(long)]
    pub verify: bool,
    /// Keep DEPTH buffers in flight, by Linux AIO (implies -s)
    #[arg(long = "async", value_name = "DEPTH", conflicts_with = "round_trip", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub depth: Option<u16>,
    /// Give each buffer new pages, so that the registration cache misses (implies -s)
    #[arg(long, conflicts_with = "round_trip")]
    pub fresh: bool,
    /// Start the clock after the first SIZE bytes, to leave the lane's set-up out
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = parse_bytes)]
    pub omit: u64,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
    /// Run without the library, for comparison
    #[arg(long, conflicts_with = "lane_options")]
    pub kernel: bool,
    #[command(flatten)]
    pub lane_options: LaneOptions,
}

impl Args {
    pub fn uses_pattern(&self) -> bool {
        self.source_sink || self.verify || self.round_trip || self.depth.is_some() || self.fresh
    }

    pub fn length(&self) -> usize {
        self.length.unwrap_or(if self.round_trip && self.transmit { ROUND_TRIP_LENGTH } else { STREAM_LENGTH })
    }

    pub fn has_length(&self) -> bool {
        self.length.is_some()
    }

    pub fn count(&self) -> u64 {
        self.number.unwrap_or(if self.round_trip { ROUND_TRIP_COUNT } else { STREAM_COUNT })
    }

    /// How much this end will move, if it knows.
    pub fn planned_bytes(&self) -> Option<u64> {
        (self.transmit && self.uses_pattern()).then(|| self.count().saturating_mul(self.length() as u64))
    }
}

fn parse_bytes(text: &str) -> Result<u64, String> {
    parse_size(text).map_err(|flaw| flaw.fix)
}

fn parse_length(text: &str) -> Result<usize, String> {
    match parse_bytes(text)? {
        bytes @ 1..=GIB => Ok(bytes as usize),
        _ => Err("a buffer holds from 1 byte to 1G".into()),
    }
}

fn parse_count(text: &str) -> Result<u64, &'static str> {
    parse_size(text).ok().filter(|count| *count > 0).ok_or("write a whole number above 0, such as 1000 or 64k")
}
