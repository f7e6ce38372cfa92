//! Sizes and times as people write them.

use std::fmt;
use std::time::Duration;

use crate::rules::{Flaw, Quoted, is_space};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// Spellings, and how many bytes they stand for. As in ttcp and iperf, every multiple is binary.
const SIZE_UNITS: &[(&[&str], u64)] =
    &[(&["", "b"], 1), (&["k", "kb", "kib"], KIB), (&["m", "mb", "mib"], MIB), (&["g", "gb", "gib"], GIB)];
/// Spellings, and how many nanoseconds they stand for.
const TIME_UNITS: &[(&[&str], u64)] =
    &[(&["us", "\u{b5}s", "\u{3bc}s"], 1_000), (&["ms"], 1_000_000), (&["s", "sec"], 1_000_000_000)];

/// Parses `4096`, `4k`, `1.5 MiB` and the like, into bytes.
pub fn parse_size(text: &str) -> Result<u64, Flaw> {
    scaled(text, SIZE_UNITS).ok_or_else(|| {
        let fix = "write a whole number of bytes, with k, M or G if you like: `4096`, `64k`, `1M`";
        Flaw::new(format_args!("{} is not a size", Quoted(text)), fix)
    })
}

/// Parses `50us`, `200 ms`, `1.5s` and the like. Only zero may go without a unit.
pub fn parse_time(text: &str) -> Result<Duration, Flaw> {
    let nanoseconds = if text == "0" { Some(0) } else { scaled(text, TIME_UNITS) };
    nanoseconds.map(Duration::from_nanos).ok_or_else(|| {
        let fix = "write a number with us, ms or s: `50us`, `200ms`, `5s`";
        Flaw::new(format_args!("{} is not a time with a unit", Quoted(text)), fix)
    })
}

/// A decimal number times its unit, if that is whole and fits.
fn scaled(text: &str, units: &[(&[&str], u64)]) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim_start_matches(is_space);
    let (_, factor) = units.iter().find(|(names, _)| names.iter().any(|name| name.eq_ignore_ascii_case(unit)))?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    // In many countries 1.000 means a thousand, so a fraction of the smallest unit is refused as ambiguous.
    if *factor == 1 && !fraction.is_empty() {
        return None;
    }
    let product = [whole, fraction].concat().parse::<u128>().ok()?.checked_mul(u128::from(*factor))?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    (product % divisor == 0).then(|| (product / divisor).try_into().ok()).flatten()
}

/// Displays bytes in the largest unit that divides them.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let divides = |(factor, _): &(u64, &str)| self.0 != 0 && self.0.is_multiple_of(*factor);
        let (factor, unit) = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")].into_iter().find(divides).unwrap_or((1, "B"));
        write!(out, "{} {unit}", self.0 / factor)
    }
}

/// Displays a time in the largest unit that keeps it at one or more.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Time(pub Duration);

impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nanoseconds = self.0.as_nanos();
        let (factor, unit) = match nanoseconds {
            0 => return out.write_str("0"),
            1..1_000_000 => (1e3, "us"),
            1_000_000..1_000_000_000 => (1e6, "ms"),
            _ => (1e9, "s"),
        };
        write!(out, "{} {unit}", nanoseconds as f64 / factor)
    }
}
