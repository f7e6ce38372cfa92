//! The two messages that go on the TCP connection itself.

use super::{Reason, field};

/// A random number that an end first shows on the lane, and then starts its records with.
pub type Nonce = [u8; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// "My bytes go by the lane from here, and on it I am `identity`."
    Seal { identity: u64 },
    /// "My bytes go by TCP again from here, starting at this lane offset. Of yours, I have had about this many."
    Marker { offset: u64, reason: Reason, consumed: u32 },
}

// Bytes 0..16 the writer's nonce, 16 the kind, 17 the reason, 18..20 zero, 20..24 the low half of the
// consumed offset, 24..32 the identity or the offset.
const SEAL: u8 = 1;
const MARKER: u8 = 2;

impl Record {
    pub const LEN: usize = 32;

    pub fn encode(self, nonce: &Nonce) -> [u8; Self::LEN] {
        let (kind, reason, consumed, value) = match self {
            Self::Seal { identity } => (SEAL, 0, 0, identity),
            Self::Marker { offset, reason, consumed } => (MARKER, reason as u8, consumed, offset),
        };
        let mut bytes = [0; Self::LEN];
        bytes[..16].copy_from_slice(nonce);
        (bytes[16], bytes[17]) = (kind, reason);
        bytes[20..24].copy_from_slice(&consumed.to_le_bytes());
        bytes[24..].copy_from_slice(&value.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8; Self::LEN], nonce: &Nonce) -> Option<Self> {
        let value = u64::from_le_bytes(field(bytes, 24));
        match bytes[16] {
            _ if !Self::may_start_with(bytes, nonce) => None,
            SEAL => Some(Self::Seal { identity: value }),
            MARKER => Some(Self::Marker {
                offset: value,
                reason: Reason::from_code(bytes[17]).unwrap_or(Reason::LinkDown),
                consumed: u32::from_le_bytes(field(bytes, 20)),
            }),
            _ => None,
        }
    }

    /// Whether `bytes` could be the beginning of a record.
    pub fn may_start_with(bytes: &[u8], nonce: &Nonce) -> bool {
        bytes.iter().zip(nonce).all(|(byte, expected)| byte == expected)
    }
}
