//! What an end tells its peer on the lane, besides payload.

use super::{Nonce, Reason};

bitflags::bitflags! {
    /// Facts about one end. Each is only ever set, and each is seen after the payload that was written before it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u32 {
        /// The nonce is valid.
        const SHOWN = 1;
        /// Its program has read `tcp_read` bytes from TCP, which was all that had come. A seal or a change of path may
        /// follow at that offset.
        const DRAINED = 1 << 1;
        /// It has written its seal.
        const SEALED = 1 << 2;
        /// It has read the peer's seal, and sends by the lane.
        const LIVE = 1 << 3;
        /// It has shut its sending down. What was unread comes again by TCP, and the other direction stays on the lane.
        const HALF_CLOSED = 1 << 4;
        /// It waits for its last bytes to be read, and wants to hear of that at once.
        const ENDING = 1 << 5;
        /// It is giving the lane up, and what was unread comes again by TCP. The reason is valid.
        const LEFT = 1 << 6;
        /// It is resetting the connection, and the order of its last bytes is unknown.
        const RESET = 1 << 7;
        /// It is about to leave, and its marker may ask for no answer. The reason is valid.
        const PARTING = 1 << 9;
        /// It will write its seal once this has arrived, unless the peer has left by then.
        const SEALING = 1 << 10;
        /// Other processes hold its socket, and may go on by TCP if it dies.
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub flags: Flags,
    pub nonce: Nonce,
    /// How many bytes the end had read from its TCP socket when it last found that empty.
    pub tcp_read: u64,
    /// How many it has written there during the switch, with any long send that is under way. It is the maximum if the end
    /// holds first bytes. Only an immediate lane carries this.
    pub tcp_written: u64,
    pub reason: Option<Reason>,
}
