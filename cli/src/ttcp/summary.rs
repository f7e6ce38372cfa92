//! The result, for people and as JSON.

use std::fmt;
use std::net::{SocketAddr, TcpStream};

use anyhow::Result;
use hdrhistogram::Histogram;
use indicatif::DecimalBytes;
use serde::Serialize;
use sidelane_core::observe::Counts;
use sidelane_core::observe::report::Cache;
use sidelane_core::observe::text::Printable;

use super::Args;
use super::meter::Measurement;
use super::witness::{KernelTcp, Report};
use crate::reasons::{NO_LIBRARY, UNTRACKED};

#[derive(Serialize)]
pub struct Summary {
    role: Role,
    local: SocketAddr,
    peer: SocketAddr,
    /// Payload in one direction.
    bytes: u64,
    /// How much of it came before the clock started.
    omitted_bytes: u64,
    buffers: u64,
    seconds: f64,
    bytes_per_second: f64,
    /// Whether this end checked the bytes that it received.
    verified: bool,
    #[serde(flatten)]
    report: Report,
    bcopy_share: f64,
    zcopy_share: f64,
    cpu_user_seconds: f64,
    cpu_system_seconds: f64,
    kernel_tcp: Option<KernelTcp>,
    round_trip_us: Option<Percentiles>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    Transmit,
    Receive,
}

/// Microseconds.
#[derive(Serialize)]
struct Percentiles {
    min: f64,
    p50: f64,
    p90: f64,
    p99: f64,
    p999: f64,
    max: f64,
    mean: f64,
}

impl Percentiles {
    fn of(nanoseconds: &Histogram<u64>) -> Option<Percentiles> {
        let at = |quantile| nanoseconds.value_at_quantile(quantile) as f64 / 1e3;
        (!nanoseconds.is_empty()).then(|| Percentiles {
            min: at(0.0),
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p999: at(0.999),
            max: at(1.0),
            mean: nanoseconds.mean().round() / 1e3,
        })
    }
}

impl Summary {
    /// The stream must still be open: the library forgets it at close.
    pub fn new(args: &Args, ends: (SocketAddr, SocketAddr), run: Measurement, stream: &TcpStream) -> Result<Summary> {
        let report = Report::of(stream)?.unwrap_or_else(|| without_library(args, run.bytes));
        let both_ways = |path: fn(&Counts) -> u64| (path(&report.sent) + path(&report.received)) as f64;
        let total = both_ways(|paths| paths.saturating_total()).max(1.0);
        let unmapped = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        let seconds = run.elapsed.as_secs_f64();
        Ok(Summary {
            role: if args.transmit { Role::Transmit } else { Role::Receive },
            local: unmapped(ends.0),
            peer: unmapped(ends.1),
            bytes: run.bytes,
            omitted_bytes: run.omitted,
            buffers: run.buffers,
            seconds,
            bytes_per_second: (run.bytes - run.omitted) as f64 / seconds,
            verified: args.verify && (args.receive || args.round_trip),
            bcopy_share: both_ways(|paths| paths.bcopy) / total,
            zcopy_share: both_ways(|paths| paths.zcopy) / total,
            report,
            cpu_user_seconds: run.cpu.user.as_secs_f64(),
            cpu_system_seconds: run.cpu.system.as_secs_f64(),
            kernel_tcp: KernelTcp::of(stream),
            round_trip_us: Percentiles::of(&run.round_trips),
        })
    }
}

fn without_library(args: &Args, bytes: u64) -> Report {
    let by_tcp = |moved: bool| Counts { tcp: if moved || args.round_trip { bytes } else { 0 }, ..Counts::default() };
    let reason = if args.kernel { NO_LIBRARY } else { UNTRACKED };
    Report {
        lane: "tcp".into(),
        device: None,
        reason: Some(reason.into()),
        detail: None,
        sent: by_tcp(args.transmit),
        received: by_tcp(args.receive),
        cache: Cache::default(),
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Summary { peer, bytes, buffers, seconds, cpu_user_seconds: user, cpu_system_seconds: system, .. } = self;
        let bytes = bytes - self.omitted_bytes;
        let (name, direction) = match self.role {
            Role::Transmit => ("ttcp-t", "to"),
            Role::Receive => ("ttcp-r", "from"),
        };
        let rate = DecimalBytes(self.bytes_per_second as u64);
        let gigabits = self.bytes_per_second * 8e-9;
        writeln!(out, "{name}: {bytes} bytes {direction} {peer} in {seconds:.3} s = {rate}/s ({gigabits:.2} Gbit/s)")?;
        if self.omitted_bytes != 0 {
            writeln!(out, "{name}: the first {} bytes were not timed", self.omitted_bytes)?;
        }
        if let Some(Percentiles { min, p50, p90, p99, p999, max, .. }) = &self.round_trip_us {
            write!(out, "{name}: {buffers} round trips, in us: min {min:.2}, median {p50:.2}, ")?;
            writeln!(out, "p90 {p90:.2}, p99 {p99:.2}, p99.9 {p999:.2}, max {max:.2}")?;
        }
        if self.verified {
            writeln!(out, "{name}: every byte verified")?;
        }
        write!(out, "{name}: lane {}", Printable(&self.report.lane))?;
        if let Some(reason) = &self.report.reason {
            write!(out, " ({})", Printable(reason))?;
        }
        let bcopy = 100.0 * self.bcopy_share;
        let zcopy = 100.0 * self.zcopy_share;
        writeln!(out, ": {bcopy:.1}% bcopy, {zcopy:.1}% zcopy, {:.1}% tcp", (100.0 - bcopy - zcopy).max(0.0))?;
        if let Cache { hits, misses: misses @ 1.. } = self.report.cache {
            writeln!(out, "{name}: registration cache: {hits} hits, {misses} misses")?;
        }
        let load = 100.0 * (user + system) / seconds;
        write!(out, "{name}: CPU {user:.3} s user + {system:.3} s system = {load:.0}% of one core")
    }
}
