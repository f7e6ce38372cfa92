//! What an end tells its peer on the lane, besides payload.

use super::{Nonce, Reason};

bitflags::bitflags! {
    /// Facts about one end. Each is only ever set, and each is seen after the payload that was written before it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u32 {
        /// It has stopped sending by TCP. The nonce and the count are valid.
        const PAUSED = 1;
        /// Its program has read all that the peer sent by TCP.
        const DRAINED = 1 << 1;
        /// It has written its seal.
        const SEALED = 1 << 2;
        /// Every byte that it accepted is on the lane.
        const LIVE = 1 << 3;
        /// It will send no more payload.
        const ENDED = 1 << 4;
        /// It is closing the socket, and will write no marker.
        const CLOSED = 1 << 5;
        /// It is giving the lane up. The reason is valid, and a marker follows if it has sealed, unless it parts quietly.
        const LEFT = 1 << 6;
        /// Its close resets the connection.
        const RESET = 1 << 7;
        /// It has shut both directions down, so more payload would draw a reset.
        const DEAF = 1 << 8;
        /// It is about to leave, and its marker may ask for no answer. The reason is valid.
        const PARTING = 1 << 9;
        /// It will write its seal once this has arrived, unless the peer has left by then.
        const SEALING = 1 << 10;
        /// Other programs hold its socket and could not reach the lane, so the peer should hand back before it closes.
        const SHARED = 1 << 11;
        /// Never on the wire: the lane has failed.
        const DOWN = 1 << 30;
        /// Never on the wire: the peer wrote nonsense.
        const BROKEN = 1 << 31;
    }
}

impl Flags {
    #[inline]
    pub fn from_peer(bits: u32) -> Self {
        Self::from_bits_truncate(bits) - Self::DOWN - Self::BROKEN
    }
}

/// How the two ends leave a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// Each writes a marker on TCP, unless it closes.
    Marked,
    /// Neither does. The peer's bytes go on by TCP from this lane offset.
    Quiet { peer_resends_from: u64 },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub flags: Flags,
    pub nonce: Nonce,
    /// How many bytes the end has written to its TCP socket in all.
    pub tcp_written: u64,
    pub reason: Option<Reason>,
}
