//! What `sidelane stat`, `drain` and `tap` exchange with a process's background thread.
//!
//! A caller connects to the thread's unix socket, and sends one byte. If no descriptor comes with it, the answer is some
//! lines of JSON, and then an empty line. A descriptor is the memory file of a tap's ring, and the answer is
//! [`TAP_STARTED`] or [`TAP_BUSY`]. The tap lasts until either side hangs up.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::WireAddress;

/// The start of the socket's abstract name. The number is the version of this file's layouts.
pub const NAME_PREFIX: &str = "sidelane/inspect/1/";

/// Asks for a line for each connection.
pub const ASK_CONNECTIONS: u8 = 0;
/// Asks for one line, with the process's totals. The thread first acts on the mark that `sidelane drain` sets.
pub const ASK_TOTALS: u8 = b't';

/// The start of a name in /proc/PID/maps. The rest is why a process that has no background thread stays on TCP.
pub const VETO_PREFIX: &str = "sidelane stays on TCP: ";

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

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PacketLayout {
    time: U64,
    connection: U64,
    offset: U64,
    other_offset: U64,
    len: U16,
    is_sent: u8,
    is_client: u8,
    local: WireAddress,
    peer: WireAddress,
}

impl Packet {
    pub const LEN: usize = size_of::<PacketLayout>();
    /// Leaves room in an IP packet for the headers.
    pub const MOST_PAYLOAD: usize = 60 << 10;

    pub fn encode(&self) -> [u8; Self::LEN] {
        transmute!(PacketLayout {
            time: self.time.into(),
            connection: self.connection.into(),
            offset: self.offset.into(),
            other_offset: self.other_offset.into(),
            len: self.len.into(),
            is_sent: self.is_sent.into(),
            is_client: self.is_client.into(),
            local: self.local.into(),
            peer: self.peer.into(),
        })
    }

    pub fn decode(bytes: &[u8; Self::LEN]) -> Self {
        let layout: PacketLayout = transmute!(*bytes);
        Self {
            time: layout.time.get(),
            connection: layout.connection.get(),
            offset: layout.offset.get(),
            other_offset: layout.other_offset.get(),
            len: layout.len.get(),
            is_sent: layout.is_sent != 0,
            is_client: layout.is_client != 0,
            local: layout.local.into(),
            peer: layout.peer.into(),
        }
    }
}
