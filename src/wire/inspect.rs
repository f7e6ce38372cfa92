//! What `sidelane stat` and `sidelane tap` exchange with a process's background thread.
//!
//! A caller connects to the thread's unix socket, and sends one byte. If no descriptor comes with it, the answer is a
//! line of JSON for each connection, and then an empty line. A descriptor is the memory file of a tap's ring, and the
//! answer is [`TAP_STARTED`] or [`TAP_BUSY`]. The tap lasts until either side hangs up.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::atomic::AtomicU64;

use super::field;

/// The start of the socket's abstract name. The number is the version of this file's layouts.
pub const NAME_PREFIX: &str = "sidelane/inspect/1/";

pub const TAP_STARTED: u8 = b'+';
pub const TAP_BUSY: u8 = b'-';

/// The ring follows this many bytes of header. Its size is a power of two.
pub const TAP_HEADER_LEN: usize = 4096;

/// The counters only grow. Storing `written` or `consumed` (`Release`) pairs with the other side's load (`Acquire`).
#[repr(C)]
pub struct TapHeader {
    pub written: AtomicU64,
    pub dropped_packets: AtomicU64,
    pub dropped_bytes: AtomicU64,
    _own_cache_line: [u64; 13],
    pub consumed: AtomicU64,
}

/// Stands in the ring before `len` bytes of payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    /// Nanoseconds since 1970.
    pub time: u64,
    /// Tells apart the connections that have had the same addresses.
    pub connection: u64,
    /// Where the payload lies in its direction of the stream.
    pub offset: u64,
    /// How far the other direction has come.
    pub other_offset: u64,
    pub len: u16,
    pub is_sent: bool,
    pub is_client: bool,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl Packet {
    pub const LEN: usize = 72;
    /// Leaves room in an IP packet for the headers.
    pub const MOST_PAYLOAD: usize = 60 << 10;

    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        for (at, word) in [(0, self.time), (8, self.connection), (16, self.offset), (24, self.other_offset)] {
            bytes[at..at + 8].copy_from_slice(&word.to_le_bytes());
        }
        bytes[32..34].copy_from_slice(&self.len.to_le_bytes());
        (bytes[34], bytes[35]) = (self.is_sent.into(), self.is_client.into());
        for (at, address) in [(36, self.local), (54, self.peer)] {
            let ip = match address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            bytes[at..at + 16].copy_from_slice(&ip.octets());
            bytes[at + 16..at + 18].copy_from_slice(&address.port().to_le_bytes());
        }
        bytes
    }

    pub fn decode(bytes: &[u8; Self::LEN]) -> Self {
        let word = |at| u64::from_le_bytes(field(bytes, at));
        let short = |at| u16::from_le_bytes(field(bytes, at));
        let address = |at| SocketAddr::new(Ipv6Addr::from(field::<16>(bytes, at)).to_canonical(), short(at + 16));
        Self {
            time: word(0),
            connection: word(8),
            offset: word(16),
            other_offset: word(24),
            len: short(32),
            is_sent: bytes[34] != 0,
            is_client: bytes[35] != 0,
            local: address(36),
            peer: address(54),
        }
    }
}
