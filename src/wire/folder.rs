//! The names and messages of a rendezvous in the shared folder.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{VERSION, WireAddress};

/// How many clients with one port can be in the shared folder at once.
pub const ENTRIES_PER_PORT: u8 = 8;

/// The name of a client's socket in the shared folder. NAT may change its address, and usually keeps its port.
pub fn entry_name(port: u16, number: u8) -> String {
    format!("{ENTRY_PREFIX}{VERSION}-{port}-{number}")
}

pub const ENTRY_PREFIX: &str = "lane-";

/// What a server sends to a client's entry. Its reply socket comes with it.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LaneRequest {
    pub ring_size: U32,
    /// The connection, as the server sees it.
    pub client: WireAddress,
    pub server: WireAddress,
}

/// A client's answer to the UDP callback: the ids of the reply socket that it has got, and of the bell that it has sent
/// over that.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CallbackAnswer {
    pub reply_socket: U64,
    pub bell: U64,
}

/// The server's first byte on the bell, if the answer was right.
pub const ANSWER_ACCEPTED: u8 = 1;
