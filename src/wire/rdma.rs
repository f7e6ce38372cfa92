//! The messages of an rdma lane. Numbers are little-endian.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::{Flags, Reason, Status, VERSION, is_ring_size};

/// Receives that each end keeps posted. Every message uses one up.
pub const RECEIVES: u32 = 128;

/// The most receives that a new lane's self-test uses up, in front of the lane's.
pub const SELF_TEST_RECEIVES: u32 = 5;

/// The most offers that an end has open at once.
pub const OFFERS: usize = 4;

/// Memory that the peer may write to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
    pub len: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RemoteLayout {
    address: U64,
    key: U32,
    len: U32,
}

impl Remote {
    fn encode(self) -> [u8; 16] {
        transmute!(RemoteLayout { address: self.address.into(), key: self.key.into(), len: self.len.into() })
    }

    fn decode(bytes: [u8; 16]) -> Self {
        let RemoteLayout { address, key, len } = transmute!(bytes);
        Self { address: address.get(), key: key.get(), len: len.get() }
    }
}

bitflags::bitflags! {
    /// What an end's device and its locked memory allow.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Capabilities: u8 {
        /// It can open the program's buffers for zero copy.
        const TAKES_OFFERS = 1;
        /// Its targets are direct receives, and it answers each [`Message::Withdraw`].
        const POSTS_DIRECT_RECEIVES = 1 << 1;
    }
}

/// rdma_cm's private data, in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The server's TCP port. The CM addresses give the rest of the connection's name.
    pub server_port: u16,
    pub ring: Remote,
    pub capabilities: Capabilities,
    /// The largest packet that its port takes, as `enum ibv_mtu`.
    pub mtu: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct HelloLayout {
    magic: [u8; 5],
    version: u8,
    server_port: U16,
    ring: [u8; 16],
    capabilities: u8,
    mtu: u8,
}

const MAGIC: [u8; 5] = *b"SLANE";

impl Hello {
    pub const LEN: usize = size_of::<HelloLayout>();

    pub fn encode(self) -> [u8; Self::LEN] {
        transmute!(HelloLayout {
            magic: MAGIC,
            version: VERSION,
            server_port: self.server_port.into(),
            ring: self.ring.encode(),
            capabilities: self.capabilities.bits(),
            mtu: self.mtu,
        })
    }

    pub fn decode(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let layout: HelloLayout = transmute!(*bytes);
        let hello = Self {
            server_port: layout.server_port.get(),
            ring: Remote::decode(layout.ring),
            capabilities: Capabilities::from_bits_truncate(layout.capabilities),
            mtu: layout.mtu,
        };
        (layout.magic == MAGIC && layout.version == VERSION && is_ring_size(hello.ring.len as usize)).then_some(hello)
    }
}

/// The immediate data of a request, without its [`Sequence`]. The counts are credit: what the sender has freed since
/// its last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Immediate {
    /// Bits 0..23: bytes that its program has taken from its ring.
    pub bytes: u32,
    /// Bit 23: whether the request is a send, and not a write.
    pub is_send: bool,
    /// Bits 24..30: receives that it has posted again.
    pub receives: u32,
}

impl Immediate {
    pub const MOST_RECEIVES: u32 = 63;
    const SEND: u32 = 1 << 23;

    pub fn encode(self) -> u32 {
        self.bytes | if self.is_send { Self::SEND } else { 0 } | self.receives << 24
    }

    pub fn decode(bits: u32) -> Self {
        Self { bytes: bits % Self::SEND, is_send: bits & Self::SEND != 0, receives: bits >> 24 & Self::MOST_RECEIVES }
    }
}

/// A request's number modulo 4, in the top bits of the immediate data.
///
/// After two time-outs in a row, Soft-RoCE can carry the last request out a second time. Its bytes would count twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sequence(u32);

impl Sequence {
    const STEP: u32 = 1 << 30;

    /// Adds this number to the immediate data, and moves on to the next.
    pub fn tag(&mut self, immediate: Immediate) -> u32 {
        let next = Self(self.0.wrapping_add(Self::STEP));
        immediate.encode() | std::mem::replace(self, next).0
    }

    /// Gives the immediate data, and moves on, if the request has the expected number.
    pub fn accept(&mut self, bits: u32) -> Option<Immediate> {
        (bits - bits % Self::STEP == self.0).then(|| {
            self.0 = self.0.wrapping_add(Self::STEP);
            Immediate::decode(bits)
        })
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
    /// As `Target`, but the buffer is the receive of this number. The sender uses up those before it with empty writes,
    /// and fills it with a send, which no `Filled` follows. If the offer is withdrawn, an empty write uses it up too.
    DirectReceive {
        id: u32,
        len: u32,
        number: u32,
    },
    /// The sender has written `len` bytes to the target.
    Filled {
        len: u32,
    },
    /// The next `len` bytes of the ring are there already, by writes with no immediate data.
    Placed {
        len: u32,
    },
    /// The receiver wants the rest of the offer through the ring.
    Decline {
        id: u32,
    },
    /// The rest of the offer is void, and no target that is still open will be filled.
    Withdraw,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct MessageLayout {
    kind: u8,
    reason: u8,
    unused: [u8; 2],
    /// Flags, or an id.
    word: U32,
    /// A nonce, or a target.
    body: [u8; 16],
    count: U64,
}

impl Message {
    pub const LEN: usize = size_of::<MessageLayout>();

    pub fn encode(self) -> [u8; Self::LEN] {
        let mut layout = MessageLayout::new_zeroed();
        let (kind, word, count) = match self {
            Self::Status(status) => {
                layout.reason = status.reason.map_or(0, |reason| reason as u8);
                layout.body = status.nonce;
                (1, status.flags.bits(), status.tcp_read)
            }
            Self::Offer { id, len } => (2, id, len.into()),
            Self::Target { id, buffer } => {
                layout.body = buffer.encode();
                (3, id, 0)
            }
            Self::Filled { len } => (4, 0, len.into()),
            Self::Decline { id } => (5, id, 0),
            Self::Withdraw => (6, 0, 0),
            Self::DirectReceive { id, len, number } => (7, id, u64::from(number) << 32 | u64::from(len)),
            Self::Placed { len } => (8, 0, len.into()),
        };
        transmute!(MessageLayout { kind, word: word.into(), count: count.into(), ..layout })
    }

    pub fn decode(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let layout: MessageLayout = transmute!(*bytes);
        let word = layout.word.get();
        let count = layout.count.get();
        Some(match layout.kind {
            1 => Self::Status(Status {
                flags: Flags::from_peer(word),
                nonce: layout.body,
                tcp_read: count,
                tcp_written: 0,
                reason: Reason::from_code(layout.reason),
            }),
            2 => Self::Offer { id: word, len: count.try_into().ok()? },
            3 => Self::Target { id: word, buffer: Remote::decode(layout.body) },
            4 => Self::Filled { len: count.try_into().ok()? },
            5 => Self::Decline { id: word },
            6 => Self::Withdraw,
            7 => Self::DirectReceive { id: word, len: count as u32, number: (count >> 32) as u32 },
            8 => Self::Placed { len: count.try_into().ok()? },
            _ => return None,
        })
    }
}
