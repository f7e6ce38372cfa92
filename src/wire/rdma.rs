//! The messages of an rdma lane. Numbers are little-endian.

use super::{Flags, Reason, Status, VERSION, field, is_ring_size};

/// Receives that each end keeps posted. Every message uses one up.
pub const RECEIVES: u32 = 128;

/// The most offers that an end has open at once.
pub const OFFERS: usize = 4;

/// Memory that the peer may write to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
    pub len: u32,
}

impl Remote {
    fn encode(self, bytes: &mut [u8]) {
        bytes[..8].copy_from_slice(&self.address.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.key.to_le_bytes());
        bytes[12..16].copy_from_slice(&self.len.to_le_bytes());
    }

    fn decode(bytes: &[u8]) -> Self {
        Self {
            address: u64::from_le_bytes(field(bytes, 0)),
            key: u32::from_le_bytes(field(bytes, 8)),
            len: u32::from_le_bytes(field(bytes, 12)),
        }
    }
}

/// rdma_cm's private data, in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The server's TCP port. The CM addresses give the rest of the connection's name.
    pub server_port: u16,
    pub ring: Remote,
}

// Bytes 0..5 the magic, 5 the version, 6..8 the port, 8..24 the ring.
const MAGIC: &[u8; 5] = b"SLANE";

impl Hello {
    pub const LEN: usize = 24;

    pub fn encode(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..5].copy_from_slice(MAGIC);
        bytes[5] = VERSION;
        bytes[6..8].copy_from_slice(&self.server_port.to_le_bytes());
        self.ring.encode(&mut bytes[8..]);
        bytes
    }

    pub fn decode(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let hello = Self { server_port: u16::from_le_bytes(field(bytes, 6)), ring: Remote::decode(&bytes[8..]) };
        (bytes.starts_with(MAGIC) && bytes[5] == VERSION && is_ring_size(hello.ring.len as usize)).then_some(hello)
    }
}

/// What the sender has freed since its last message. It rides on every message as the immediate data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credit {
    /// Bits 0..24: bytes that its program has taken from its ring.
    pub bytes: u32,
    /// Bits 24..32: receives that it has posted again.
    pub receives: u32,
}

impl Credit {
    pub fn encode(self) -> u32 {
        self.bytes | self.receives << 24
    }

    pub fn decode(bits: u32) -> Self {
        Self { bytes: bits & 0xff_ffff, receives: bits >> 24 }
    }
}

/// A message sent with SEND. Payload goes by RDMA write, and a write of no bytes carries credit alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    Status(Status),
    /// The sender has `len` bytes that follow those in the ring, and earlier offers with this id.
    Offer {
        id: u32,
        len: u32,
    },
    /// The receiver has emptied the ring, and wants the next bytes of one offer here.
    Target {
        id: u32,
        buffer: Remote,
    },
    /// The sender has written `len` bytes to the target.
    Filled {
        len: u32,
    },
    /// The receiver wants the rest of the offer through the ring.
    Decline {
        id: u32,
    },
    /// The rest of the offer is void, and no target that is still open will be filled.
    Withdraw,
}

impl Message {
    pub const LEN: usize = 32;

    // Byte 0 the kind, 1 a reason, 4..8 flags or an id, 8..24 a nonce or a target, 24..32 a count.
    pub fn encode(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        let (kind, word, count) = match self {
            Self::Status(status) => {
                bytes[1] = status.reason.map_or(0, |reason| reason as u8);
                bytes[8..24].copy_from_slice(&status.nonce);
                (1, status.flags.bits(), status.tcp_written)
            }
            Self::Offer { id, len } => (2, id, len.into()),
            Self::Target { id, buffer } => {
                buffer.encode(&mut bytes[8..]);
                (3, id, 0)
            }
            Self::Filled { len } => (4, 0, len.into()),
            Self::Decline { id } => (5, id, 0),
            Self::Withdraw => (6, 0, 0),
        };
        bytes[0] = kind;
        bytes[4..8].copy_from_slice(&word.to_le_bytes());
        bytes[24..].copy_from_slice(&count.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let (word, count) = (u32::from_le_bytes(field(bytes, 4)), u64::from_le_bytes(field(bytes, 24)));
        Some(match bytes[0] {
            1 => Self::Status(Status {
                flags: Flags::from_peer(word),
                nonce: field(bytes, 8),
                tcp_written: count,
                reason: Reason::from_code(bytes[1]),
            }),
            2 => Self::Offer { id: word, len: count.try_into().ok()? },
            3 => Self::Target { id: word, buffer: Remote::decode(&bytes[8..]) },
            4 => Self::Filled { len: count.try_into().ok()? },
            5 => Self::Decline { id: word },
            6 => Self::Withdraw,
            _ => return None,
        })
    }
}
