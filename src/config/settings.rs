//! The settings: their names, defaults and ranges.

use std::fmt::{self, Display};
use std::path::{self, Path};
use std::sync::Arc;
use std::time::Duration;

use super::networks::Networks;
use super::units::{GIB, KIB, MIB, Size, Time, parse_size, parse_time};
use crate::rules::{Flaw, Quoted, keyword};

/// Which lanes a connection may take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LaneChoice {
    /// shm for a peer on this host, else rdma.
    #[default]
    Auto,
    Rdma,
    Shm,
    /// The process starts drained. Once it is resumed, this is as `Auto`.
    Off,
}

impl Display for LaneChoice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            LaneChoice::Auto => "auto",
            LaneChoice::Rdma => "rdma",
            LaneChoice::Shm => "shm",
            LaneChoice::Off => "off",
        })
    }
}

/// Where ends in different network namespaces meet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum SharedDir {
    #[default]
    Auto,
    Off,
    At(Arc<Path>),
}

impl SharedDir {
    /// It need not exist.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Auto => Some(Path::new("/run/sidelane")),
            Self::Off => None,
            Self::At(path) => Some(path),
        }
    }
}

impl Display for SharedDir {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => out.pad("auto"),
            Self::Off => out.pad("off"),
            Self::At(path) => path.display().fmt(out),
        }
    }
}

/// What `set` statements and variables tune.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub lane: LaneChoice,
    /// Buffer the first bytes for the lane, so that even tiny exchanges use it.
    pub eager: bool,
    /// How long an eager connection waits for shm. It waits ten times as long for rdma.
    pub eager_wait: Duration,
    /// The smallest write that goes by zcopy. Zero turns zcopy off, and `None` follows measured costs.
    pub zcopy_threshold: Option<usize>,
    /// Bytes in each direction's ring. A power of two.
    pub ring_size: usize,
    /// The longest that a waiter spins before it sleeps.
    pub spin: Duration,
    /// A connection seeks a lane after this many bytes, `switch_calls` or `switch_age`, whichever comes first.
    pub switch_bytes: u64,
    pub switch_calls: u32,
    pub switch_age: Duration,
    /// How long an `sdp` connection waits for its lane before it is reset.
    pub handshake_timeout: Duration,
    /// How long a ring may stay full before its reader counts as stalled. `None` depends on the lane.
    pub stall_time: Option<Duration>,
    /// The most memory to register with RDMA devices. `None` is half of RLIMIT_MEMLOCK.
    pub locked_memory: Option<usize>,
    /// The most shared memory that the process's shm lanes may have in use. `None` follows the memory that it may use.
    pub shared_memory: Option<usize>,
    pub shared_dir: SharedDir,
    pub rdma_networks: Networks,
    /// Whether to assume that no socket is given to an io_uring whose requests cannot be seen.
    pub trusts_io_uring: bool,
    /// Whether to assume that no system call instruction outside libc is used on a socket.
    pub trusts_raw_calls: bool,
    /// The RDMA type of service. `None` follows the socket's IP_TOS.
    pub tos: Option<u8>,
}

impl Settings {
    /// Whether the user has said when a connection seeks its lane.
    pub fn fixes_switch(&self) -> bool {
        (self.switch_bytes, self.switch_calls, self.switch_age) != DEFAULT_SWITCH
    }
}

/// The bytes, calls and age.
const DEFAULT_SWITCH: (u64, u32, Duration) = (64 << 10, 16, Duration::from_millis(20));

impl Default for Settings {
    fn default() -> Self {
        let (switch_bytes, switch_calls, switch_age) = DEFAULT_SWITCH;
        Settings {
            lane: LaneChoice::Auto,
            eager: false,
            eager_wait: Duration::from_millis(200),
            zcopy_threshold: None,
            ring_size: 256 << 10,
            spin: Duration::from_micros(50),
            switch_bytes,
            switch_calls,
            switch_age,
            handshake_timeout: Duration::from_secs(5),
            stall_time: None,
            locked_memory: None,
            shared_memory: None,
            shared_dir: SharedDir::Auto,
            rdma_networks: Networks::default(),
            trusts_io_uring: false,
            trusts_raw_calls: false,
            tos: None,
        }
    }
}

/// One `set` statement a line, which parse back to the same settings.
impl Display for Settings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let or_auto = |value: Option<String>| value.unwrap_or_else(|| "auto".into());
        let on_or_off = |is_on| if is_on { "on" } else { "off" };
        writeln!(out, "set lane {}", self.lane)?;
        writeln!(out, "set eager {}", on_or_off(self.eager))?;
        writeln!(out, "set eager-wait {}", Time(self.eager_wait))?;
        writeln!(
            out,
            "set zcopy-threshold {}",
            or_auto(self.zcopy_threshold.map(|bytes| Size(bytes as u64).to_string()))
        )?;
        writeln!(out, "set ring-size {}", Size(self.ring_size as u64))?;
        writeln!(out, "set spin {}", Time(self.spin))?;
        writeln!(out, "set switch-bytes {}", Size(self.switch_bytes))?;
        writeln!(out, "set switch-calls {}", self.switch_calls)?;
        writeln!(out, "set switch-age {}", Time(self.switch_age))?;
        writeln!(out, "set handshake-timeout {}", Time(self.handshake_timeout))?;
        writeln!(out, "set stall-time {}", or_auto(self.stall_time.map(|time| Time(time).to_string())))?;
        writeln!(out, "set locked-memory {}", or_auto(self.locked_memory.map(|bytes| Size(bytes as u64).to_string())))?;
        writeln!(out, "set shared-memory {}", or_auto(self.shared_memory.map(|bytes| Size(bytes as u64).to_string())))?;
        writeln!(out, "set shared-dir {}", self.shared_dir)?;
        writeln!(out, "set rdma-networks {}", self.rdma_networks)?;
        writeln!(out, "set trust-io-uring {}", on_or_off(self.trusts_io_uring))?;
        writeln!(out, "set trust-raw-calls {}", on_or_off(self.trusts_raw_calls))?;
        write!(out, "set tos {}", or_auto(self.tos.map(|tos| tos.to_string())))
    }
}

/// Parses a value into its field. It changes nothing if the value is bad.
pub(super) type Setter = fn(&mut Settings, &str) -> Result<(), Flaw>;

const ZERO: Duration = Duration::ZERO;
const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

/// Every setting, by its name in the rule file.
pub(super) const SETTERS: &[(&str, Setter)] = &[
    ("lane", |to, text| lane(text).map(|value| to.lane = value)),
    ("eager", |to, text| switch(text).map(|value| to.eager = value)),
    ("eager-wait", |to, text| time(text, MILLISECOND, MINUTE).map(|value| to.eager_wait = value)),
    ("zcopy-threshold", |to, text| or_auto(text, |text| size(text, 0, GIB)).map(|value| to.zcopy_threshold = value)),
    ("ring-size", |to, text| ring_size(text).map(|value| to.ring_size = value)),
    ("spin", |to, text| time(text, ZERO, SECOND).map(|value| to.spin = value)),
    ("switch-bytes", |to, text| parse_size(text).map(|value| to.switch_bytes = value)),
    ("switch-calls", |to, text| number(text, u32::MAX).map(|value| to.switch_calls = value)),
    ("switch-age", |to, text| time(text, ZERO, HOUR).map(|value| to.switch_age = value)),
    ("handshake-timeout", |to, text| time(text, MILLISECOND, HOUR).map(|value| to.handshake_timeout = value)),
    ("stall-time", |to, text| or_auto(text, |text| time(text, MILLISECOND, MINUTE)).map(|value| to.stall_time = value)),
    ("locked-memory", |to, text| or_auto(text, |text| size(text, 0, 1024 * GIB)).map(|value| to.locked_memory = value)),
    ("shared-memory", |to, text| or_auto(text, |text| size(text, 0, 1024 * GIB)).map(|value| to.shared_memory = value)),
    ("shared-dir", |to, text| shared_dir(text).map(|value| to.shared_dir = value)),
    ("rdma-networks", |to, text| Networks::parse(text).map(|value| to.rdma_networks = value)),
    ("trust-io-uring", |to, text| switch(text).map(|value| to.trusts_io_uring = value)),
    ("trust-raw-calls", |to, text| switch(text).map(|value| to.trusts_raw_calls = value)),
    ("tos", |to, text| or_auto(text, |text| number(text, u8::MAX)).map(|value| to.tos = value)),
];

/// The variable that overrides a setting: `ring-size` has `SIDELANE_RING_SIZE`.
pub(super) fn variable_for(name: &str) -> String {
    format!("SIDELANE_{}", name.replace('-', "_").to_ascii_uppercase())
}

fn lane(text: &str) -> Result<LaneChoice, Flaw> {
    use LaneChoice::{Auto, Off, Rdma, Shm};
    keyword(text, "lane", &[("auto", Auto), ("rdma", Rdma), ("shm", Shm), ("off", Off)])
}

/// Quotes around the path are dropped, as a shell would drop them.
fn shared_dir(text: &str) -> Result<SharedDir, Flaw> {
    let is_padding = |character: char| matches!(character, '"' | '\'') || character.is_whitespace();
    let path = text.trim_matches(is_padding);
    match path.to_ascii_lowercase().as_str() {
        "auto" => Ok(SharedDir::Auto),
        "off" => Ok(SharedDir::Off),
        _ if path.starts_with(path::MAIN_SEPARATOR) && !path.contains(char::is_control) => {
            Ok(SharedDir::At(Path::new(path).into()))
        }
        _ => Err(Flaw::new(
            format_args!("{} is not an absolute path", Quoted(text)),
            "write a path such as /run/sidelane, or `auto` or `off`",
        )),
    }
}

fn switch(text: &str) -> Result<bool, Flaw> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "yes" | "true" | "1" => Ok(true),
        "off" | "no" | "false" | "0" => Ok(false),
        _ => Err(Flaw::new(format_args!("{} is neither on nor off", Quoted(text)), "write `on` or `off`")),
    }
}

fn time(text: &str, low: Duration, high: Duration) -> Result<Duration, Flaw> {
    within(text, Time(parse_time(text)?), Time(low), Time(high)).map(|time| time.0)
}

fn size(text: &str, low: u64, high: u64) -> Result<usize, Flaw> {
    let Size(bytes) = within(text, Size(parse_size(text)?), Size(low), Size(high))?;
    Ok(bytes.try_into().unwrap_or(usize::MAX))
}

fn ring_size(text: &str) -> Result<usize, Flaw> {
    let bytes = size(text, 16 * KIB, 2 * MIB)?;
    if bytes.is_power_of_two() {
        return Ok(bytes);
    }
    let above = bytes.next_power_of_two() as u64;
    let fix = format!("write {} or {}", Size(above / 2), Size(above));
    Err(Flaw::new(format_args!("{} is not a power of two", Quoted(text)), fix))
}

/// Decimal, or hexadecimal after `0x`, as a type of service is often given.
fn number<T: TryFrom<u64> + Display>(text: &str, high: T) -> Result<T, Flaw> {
    let parsed = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    parsed.ok().and_then(|value| value.try_into().ok()).ok_or_else(|| {
        Flaw::new(
            format_args!("{} is not a number from 0 to {high}", Quoted(text)),
            "write a whole number in that range",
        )
    })
}

fn or_auto<T>(text: &str, parse: impl Fn(&str) -> Result<T, Flaw>) -> Result<Option<T>, Flaw> {
    if text.eq_ignore_ascii_case("auto") { Ok(None) } else { parse(text).map(Some) }
}

fn within<T: PartialOrd + Display>(text: &str, value: T, low: T, high: T) -> Result<T, Flaw> {
    if low <= value && value <= high {
        return Ok(value);
    }
    let nearest = if value < low { &low } else { &high };
    let cause = format_args!("{} is outside the range {low} to {high}", Quoted(text));
    Err(Flaw::new(cause, format_args!("the nearest allowed value is {nearest}")))
}
