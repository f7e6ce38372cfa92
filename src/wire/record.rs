//! The two messages that go on the TCP connection itself.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::Reason;

/// A random number that an end first shows on the lane, and then starts its records with.
pub type Nonce = [u8; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// "My bytes go by the lane from here, and on it I am `identity`."
    Seal { identity: u64 },
    /// "My bytes go by TCP again from here, starting at this lane offset. Of yours, I have had about this many."
    ///
    /// One that `is_final` adds: "That count is exact. Go on from there, with no marker."
    Marker { offset: u64, reason: Reason, consumed: u32, is_final: bool },
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    nonce: Nonce,
    kind: u8,
    reason: u8,
    is_final: u8,
    unused: u8,
    /// The low half of the offset that the writer has consumed.
    consumed: U32,
    /// The identity, or the offset.
    value: U64,
}

const SEAL: u8 = 1;
const MARKER: u8 = 2;

impl Record {
    pub const LEN: usize = size_of::<Layout>();

    pub fn encode(self, &nonce: &Nonce) -> [u8; Self::LEN] {
        let (kind, reason, is_final, consumed, value) = match self {
            Self::Seal { identity } => (SEAL, 0, 0, 0, identity),
            Self::Marker { offset, reason, consumed, is_final } => {
                (MARKER, reason as u8, is_final.into(), consumed, offset)
            }
        };
        transmute!(Layout { nonce, kind, reason, is_final, unused: 0, consumed: consumed.into(), value: value.into() })
    }

    pub fn decode(bytes: &[u8; Self::LEN], nonce: &Nonce) -> Option<Self> {
        let layout: Layout = transmute!(*bytes);
        match layout.kind {
            _ if layout.nonce != *nonce => None,
            SEAL => Some(Self::Seal { identity: layout.value.get() }),
            MARKER => Some(Self::Marker {
                offset: layout.value.get(),
                reason: Reason::from_code(layout.reason).unwrap_or(Reason::LinkDown),
                consumed: layout.consumed.get(),
                is_final: layout.is_final != 0,
            }),
            _ => None,
        }
    }

    /// Whether `bytes` could be the beginning of a record.
    pub fn may_start_with(bytes: &[u8], nonce: &Nonce) -> bool {
        bytes.iter().zip(nonce).all(|(byte, expected)| byte == expected)
    }
}
