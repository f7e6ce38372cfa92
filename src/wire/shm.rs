//! The layout of an shm lane's memory file: a header page, then the dialler's ring, then the listener's.

use std::net::{IpAddr, SocketAddr};

use super::VERSION;
use super::atomic::{AtomicU32, AtomicU64};

pub const HEADER_LEN: usize = 4096;

/// Keeps a value off its neighbours' cache lines. Processors fetch lines in pairs.
#[repr(C, align(128))]
pub struct Line<T>(pub T);

/// What one end writes. Its peer only clears `waits`, and may set `resends_from`.
#[repr(C)]
pub struct Side {
    pub written: Line<Written>,
    /// How many bytes its program has taken from the peer's ring.
    pub consumed: Line<AtomicU64>,
    /// The `WAITS_*` bits: what the end wants its bell rung for.
    pub waits: Line<AtomicU32>,
    pub status: Line<SharedStatus>,
}

#[repr(C)]
pub struct Written {
    /// How many bytes the end has put in its ring.
    pub offset: AtomicU64,
    /// The stream offset of the ring's first byte. It changes only while the ring is empty.
    pub origin: AtomicU64,
}

pub const WAITS_FOR_DATA: u32 = 1;
pub const WAITS_FOR_ROOM: u32 = 2;
pub const WAITS_FOR_STATUS: u32 = 4;

/// A [`super::Status`]. The flags are stored last and loaded first.
#[repr(C)]
pub struct SharedStatus {
    pub flags: AtomicU32,
    pub reason: AtomicU32,
    pub nonce: [AtomicU64; 2],
    pub tcp_read: AtomicU64,
    pub tcp_written: AtomicU64,
    /// Zero, or one more than the offset from which the end resends on TCP. Whichever end first needs it sets it.
    pub resends_from: AtomicU64,
}

#[repr(C)]
pub struct Header {
    /// The dialler's side, then the listener's.
    pub sides: [Side; 2],
    pub lease: Line<AtomicU64>,
}

/// The values of the word by which the two ends agree on the memory's next use. It is zero on a new lane.
pub mod lease {
    /// Both ends are done.
    pub const FREE: u64 = done(0) | done(1);
    const OFFERED: u64 = 4;
    pub const TAKEN: u64 = 8;
    pub const SENT: u64 = 16;

    pub const fn done(side: usize) -> u64 {
        1 << side
    }

    pub fn is_free(lease: u64) -> bool {
        lease & FREE == FREE
    }

    pub fn offer(client_port: u16) -> u64 {
        u64::from(client_port) << 8 | OFFERED
    }
}

const _: () = assert!(size_of::<Header>() <= HEADER_LEN);

/// The abstract unix name under which a connection's client listens. Local ports repeat, so it has all four parts.
pub fn rendezvous_name(client: SocketAddr, server: SocketAddr) -> String {
    let part = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => format!("{ip}:{}", address.port()),
        IpAddr::V6(ip) => format!("{:x}:{}", ip.to_bits(), address.port()),
    };
    format!("sidelane/{VERSION}/{}-{}", part(client), part(server))
}
