//! The address and port fields of a rule.

use std::fmt;
use std::net::IpAddr;

use super::mistake::{Flaw, Quoted};

/// Bits in front of the IPv4 address in `::ffff:a.b.c.d`.
const MAPPED_PREFIX: u8 = 96;
/// Word processors turn the hyphen of a range into one of the others.
const DASHES: [char; 5] = ['-', '\u{2011}', '\u{2013}', '\u{2014}', '\u{2212}'];

/// The addresses that a rule covers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hosts {
    Any,
    Subnet(Subnet),
    /// A JDK line's host name, and what it resolved to when the file was read.
    Named {
        name: Box<str>,
        addresses: Box<[IpAddr]>,
    },
}

impl Hosts {
    /// Parses `*` or `IP[/LEN]`. IPv6 may stand in brackets, with the length inside or outside them.
    pub(crate) fn parse(text: &str) -> Result<Hosts, Flaw> {
        if text == "*" {
            return Ok(Hosts::Any);
        }
        let bare = unbracket(text);
        let (address, length) = bare.split_once('/').map_or((bare, None), |(ip, length)| (ip, Some(length)));
        let address: IpAddr = unbracket(address).parse().map_err(|_| bad_address(address))?;
        let bits = if address.is_ipv4() { 32 } else { 128 };
        let length = match length {
            // libsdp's wildcard, whatever the family.
            None if address.is_unspecified() => return Ok(Hosts::Any),
            None => bits,
            Some(length) => decimal(length).filter(|length| *length <= bits).ok_or_else(|| bad_length(length, bits))?,
        };
        Ok(Hosts::Subnet(Subnet::new(address, length)))
    }

    /// An IPv4 address on an IPv6 socket counts as IPv4.
    pub fn contains(&self, ip: IpAddr) -> bool {
        match self {
            Hosts::Any => true,
            Hosts::Subnet(subnet) => subnet.contains(ip.to_canonical()),
            Hosts::Named { addresses, .. } => addresses.iter().any(|known| known.to_canonical() == ip.to_canonical()),
        }
    }

    pub(super) fn covers(&self, other: &Hosts) -> bool {
        match (self, other) {
            (Hosts::Any, _) => true,
            (_, Hosts::Named { addresses, .. }) => addresses.iter().all(|ip| self.contains(*ip)),
            (Hosts::Subnet(outer), Hosts::Subnet(inner)) => outer.length <= inner.length && outer.contains(inner.base),
            _ => false,
        }
    }
}

/// An address prefix. Bits past its length are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    base: IpAddr,
    length: u8,
}

impl Subnet {
    fn new(base: IpAddr, length: u8) -> Subnet {
        match (base, base.to_canonical()) {
            (IpAddr::V6(_), base @ IpAddr::V4(_)) if length >= MAPPED_PREFIX => {
                Subnet { base, length: length - MAPPED_PREFIX }
            }
            _ => Subnet { base, length },
        }
    }

    pub(crate) fn base(&self) -> IpAddr {
        self.base
    }

    pub(crate) fn is_one_address(&self) -> bool {
        self.length == if self.base.is_ipv4() { 32 } else { 128 }
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        let shared_bits = match (self.base, ip) {
            (IpAddr::V4(base), IpAddr::V4(ip)) => (base.to_bits() ^ ip.to_bits()).leading_zeros(),
            (IpAddr::V6(base), IpAddr::V6(ip)) => (base.to_bits() ^ ip.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_bits >= u32::from(self.length)
    }
}

/// An inclusive range of ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ports {
    pub low: u16,
    pub high: u16,
}

impl Ports {
    pub const ALL: Ports = Ports { low: 0, high: u16::MAX };

    /// Parses `*`, `PORT` or `LO-HI`, where either end may be `*`.
    pub(super) fn parse(text: &str) -> Result<Ports, Flaw> {
        let (low, high) = text.split_once(DASHES).unwrap_or((text, text));
        let end = |end: &str, open| if end == "*" { Ok(open) } else { decimal(end).ok_or_else(|| bad_port(text, end)) };
        let low = end(low, Ports::ALL.low)?;
        let high = end(high, Ports::ALL.high)?;
        if low > high {
            let cause = format_args!("the port range {} is reversed", Quoted(text));
            return Err(Flaw::new(cause, format_args!("write `{high}-{low}`")));
        }
        Ok(Ports { low, high })
    }

    pub fn contains(&self, port: u16) -> bool {
        (self.low..=self.high).contains(&port)
    }

    pub(super) fn covers(&self, other: &Ports) -> bool {
        self.low <= other.low && other.high <= self.high
    }
}

impl fmt::Display for Hosts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Hosts::Any => out.write_str("*"),
            Hosts::Named { name, .. } => out.write_str(name),
            Hosts::Subnet(Subnet { base, length }) => match (base, length) {
                (IpAddr::V4(_), 32) | (IpAddr::V6(_), 128) if !base.is_unspecified() => write!(out, "{base}"),
                _ => write!(out, "{base}/{length}"),
            },
        }
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Ports::ALL => out.write_str("*"),
            Ports { low, high } if low == high => write!(out, "{low}"),
            Ports { low, high } => write!(out, "{low}-{high}"),
        }
    }
}

/// Whether `text` is meant as a host name. A mistyped address is not, for the resolver would read `10.1` as 10.0.0.1.
pub(super) fn is_host_name(text: &str) -> bool {
    let last_label = text.trim_end_matches('.').rsplit('.').next().unwrap_or_default();
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        && last_label.bytes().any(|byte| byte.is_ascii_alphabetic())
        && !last_label.to_ascii_lowercase().starts_with("0x")
}

/// Digits only: `parse` alone would take a plus sign.
pub(super) fn decimal<T: std::str::FromStr>(text: &str) -> Option<T> {
    is_digits(text).then(|| text.parse().ok()).flatten()
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn unbracket(text: &str) -> &str {
    text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text)
}

fn bad_address(text: &str) -> Flaw {
    let fix = if text.is_empty() {
        return Flaw::new("the address is missing", "write `*` for every address");
    } else if is_host_name(text) {
        "write the host's address; only `bind` and `connect` lines take names"
    } else if text.contains('*') {
        "write a subnet with its length, such as `192.0.2.0/24`"
    } else if text.contains('%') {
        "leave the zone out: a rule covers every interface"
    } else if text.contains(':') {
        "write IPv6 as `2001:db8::1` or `2001:db8::/64`; in a `use` rule the last colon starts the port"
    } else if text.split('.').any(|part| part.len() > 1 && part.starts_with('0')) {
        "leave out the leading zeros, which some programs read as octal"
    } else {
        "write `*`, an address such as `192.0.2.1`, or a subnet such as `192.0.2.0/24`"
    };
    Flaw::new(format_args!("{} is not an IP address", Quoted(text)), fix)
}

fn bad_length(text: &str, bits: u8) -> Flaw {
    let cause = format!("{} is not a prefix length", Quoted(text));
    match text.parse::<std::net::Ipv4Addr>() {
        Ok(mask) => Flaw::new(cause, format_args!("write the mask as `/{}`", mask.to_bits().leading_ones())),
        Err(_) => Flaw::new(cause, format_args!("write a number from 0 to {bits}")),
    }
}

fn bad_port(field: &str, end: &str) -> Flaw {
    if field.is_empty() {
        Flaw::new("the port is missing", "write `*` for every port")
    } else if is_digits(end) {
        Flaw::new(format_args!("port {} is above 65535", Quoted(end)), "write 65535 or less, or `*` for no limit")
    } else if field.contains(',') {
        Flaw::new(format_args!("{} is not a port", Quoted(field)), "write digits only, and one rule for each port")
    } else {
        Flaw::new(format_args!("{} is not a port", Quoted(field)), "write `*`, `5001` or a range such as `5001-5010`")
    }
}
