//! What iWARP needs beside the messages of any rdma lane: the datagrams of its rendezvous, and the head of each send.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::VERSION;
use super::rdma::Message;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The server has a port for the lane, on which nothing listens yet.
    Probe = 1,
    /// The client has found that port closed, and so within reach.
    Answer,
    /// The server listens there now.
    Listening,
    /// The server has accepted the client's call, and waits for its first send.
    Accepted,
    /// The client has given this try up, and will not dial.
    Abort,
}

/// It goes between any UDP port of the server, and the client's UDP port that has the same number as its TCP port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub kind: Kind,
    pub session: Session,
}

/// Identifies one try. Each of its datagrams carries this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Session {
    /// The server's TCP port. The datagram's addresses give the rest of the connection's name.
    pub server_port: u16,
    /// Where the server takes the iWARP connection.
    pub lane_port: u16,
    pub server_nonce: u64,
    /// Zero in a probe.
    pub client_nonce: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    magic: [u8; 6],
    version: u8,
    kind: u8,
    server_port: U16,
    lane_port: U16,
    server_nonce: U64,
    client_nonce: U64,
}

const MAGIC: [u8; 6] = *b"SLANEW";

impl Datagram {
    pub const LEN: usize = size_of::<Layout>();

    pub fn encode(self) -> [u8; Self::LEN] {
        let Session { server_port, lane_port, server_nonce, client_nonce } = self.session;
        transmute!(Layout {
            magic: MAGIC,
            version: VERSION,
            kind: self.kind as u8,
            server_port: server_port.into(),
            lane_port: lane_port.into(),
            server_nonce: server_nonce.into(),
            client_nonce: client_nonce.into(),
        })
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let layout = Layout::read_from_bytes(bytes).ok().filter(|it| (it.magic, it.version) == (MAGIC, VERSION))?;
        let kinds = [Kind::Probe, Kind::Answer, Kind::Listening, Kind::Accepted, Kind::Abort];
        let session = Session {
            server_port: layout.server_port.get(),
            lane_port: layout.lane_port.get(),
            server_nonce: layout.server_nonce.get(),
            client_nonce: layout.client_nonce.get(),
        };
        Some(Self { kind: kinds.into_iter().find(|&kind| kind as u8 == layout.kind)?, session })
    }
}

/// A send on a device that has no immediate data. Only the used part of the body is sent.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Envelope {
    /// What the immediate data would have been.
    pub immediate: U32,
    /// The length of the request, with [`Envelope::ENCLOSED`] unless it has gone as a write before this.
    pub content: U32,
    pub body: [u8; 64],
}

impl Envelope {
    pub const LEN: usize = size_of::<Self>();
    pub const HEAD: usize = std::mem::offset_of!(Self, body);
    /// What a device must be able to send inline.
    pub const LEAST_INLINE: usize = Self::HEAD + Message::LEN;
    pub const ENCLOSED: u32 = 1 << 31;

    /// The request's length, and those of its bytes that are in the body. `None` if the length is more than the body
    /// holds.
    pub fn open(&self) -> Option<(u32, &[u8])> {
        let len = self.content.get() & !Self::ENCLOSED;
        Some((len, self.body.get(..if self.content == len { 0 } else { len as usize })?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_datagram_of_this_version_is_understood() {
        let session = Session { server_port: 80, lane_port: 40000, server_nonce: 1 << 60, client_nonce: 7 };
        let datagram = Datagram { kind: Kind::Listening, session };
        let bytes = datagram.encode();
        assert_eq!(Datagram::decode(&bytes), Some(datagram));
        assert_eq!(Datagram::decode(&bytes[..Datagram::LEN - 1]), None);
        assert_eq!(Datagram::decode(&[&bytes[..], &[0]].concat()), None);
        for index in 0..8 {
            let mut changed = bytes;
            changed[index] ^= 0x40;
            assert_eq!(Datagram::decode(&changed), None, "byte {index}");
        }
    }
}
