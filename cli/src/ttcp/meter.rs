//! Counts bytes, time and CPU during a transfer, and shows progress.

use std::io::{self, IsTerminal};
use std::mem;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Longer round trips are recorded as this long.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(3600);

pub struct Meter {
    bytes: u64,
    /// The clock starts again at each buffer, until this many bytes have gone.
    omit: u64,
    omitted: u64,
    buffers: u64,
    /// Nanoseconds.
    round_trips: Histogram<u64>,
    bar: Option<ProgressBar>,
    cpu_at_start: Cpu,
    started: Instant,
}

/// What a finished transfer took.
pub struct Measurement {
    pub bytes: u64,
    /// How many of `bytes` came before the clock started.
    pub omitted: u64,
    pub buffers: u64,
    /// Nanoseconds. Empty except at the end that times round trips.
    pub round_trips: Histogram<u64>,
    pub elapsed: Duration,
    pub cpu: Cpu,
}

impl Meter {
    pub fn start(planned_bytes: Option<u64>, omit: u64) -> Meter {
        let round_trips =
            Histogram::new_with_max(LONGEST_ROUND_TRIP.as_nanos() as u64, 3).expect("the bounds are valid");
        let bar = io::stderr().is_terminal().then(|| progress_bar(planned_bytes));
        let cpu_at_start = Cpu::used();
        let started = Instant::now();
        Meter { bytes: 0, omit, omitted: 0, buffers: 0, round_trips, bar, cpu_at_start, started }
    }

    /// Counts one buffer.
    pub fn count(&mut self, length: usize) {
        self.bytes += length as u64;
        self.buffers += 1;
        if self.omitted < self.omit {
            self.omitted = self.bytes;
            self.cpu_at_start = Cpu::used();
            self.started = Instant::now();
        }
        if let Some(bar) = &self.bar {
            bar.set_position(self.bytes);
        }
    }

    pub fn record_round_trip(&mut self, time: Duration) {
        if self.omitted >= self.omit {
            self.round_trips.saturating_record(time.as_nanos() as u64);
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn stop(self) -> Measurement {
        let elapsed = self.started.elapsed();
        let now = Cpu::used();
        let cpu = Cpu {
            user: now.user.saturating_sub(self.cpu_at_start.user),
            system: now.system.saturating_sub(self.cpu_at_start.system),
        };
        let Meter { bytes, omitted, buffers, round_trips, .. } = self;
        Measurement { bytes, omitted, buffers, round_trips, elapsed, cpu }
    }
}

fn progress_bar(planned_bytes: Option<u64>) -> ProgressBar {
    let (bar, template) = match planned_bytes {
        Some(total) => (ProgressBar::new(total), "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {bytes}, {bytes_per_sec}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Processor time of the whole process, the library's thread included.
pub struct Cpu {
    pub user: Duration,
    pub system: Duration,
}

impl Cpu {
    fn used() -> Cpu {
        // SAFETY: rusage is plain integers, and getrusage writes only within it.
        let usage = unsafe {
            let mut usage: libc::rusage = mem::zeroed();
            libc::getrusage(libc::RUSAGE_SELF, &mut usage);
            usage
        };
        let duration = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
        Cpu { user: duration(usage.ru_utime), system: duration(usage.ru_stime) }
    }
}
