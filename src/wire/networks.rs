//! The datagrams by which two ends agree on a path in their `rdma-networks`.

use std::net::{IpAddr, SocketAddr};

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::{VERSION, WireAddress, WireIp};

/// The most addresses that an end has in its networks, and the most paths between two ends.
pub const MOST_ADDRESSES: usize = 8;
pub const MOST_PATHS: usize = 2 * MOST_ADDRESSES;

/// The client's UDP port, from its TCP port. The same number may be needed meanwhile, by iWARP or for the shared folder.
pub fn control_port(tcp_port: u16) -> u16 {
    tcp_port ^ 1
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The server's addresses. Each path has one at both of its ends.
    Probe = 1,
    /// The paths from those that the client could take.
    Offer,
    /// The one that the server has chosen.
    Choice,
    /// The client waits for the lane there.
    Ready,
    /// NAT keeps the client from telling whether this is its server.
    Refusal,
}

/// A path, with what the sender knows of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub server: IpAddr,
    pub client: IpAddr,
    /// Whether it has failed so many lanes that it may have none now.
    pub is_resting: bool,
    /// The milliseconds since it has failed a lane or a dial. It is the maximum unless that still puts it in doubt.
    pub sound_for: u16,
    /// How many of its two devices are on another NUMA node than the connection's thread.
    pub far_ends: u8,
    pub lanes: u16,
}

impl Path {
    pub fn new(server: IpAddr, client: IpAddr) -> Self {
        Self { server, client, is_resting: false, sound_for: u16::MAX, far_ends: 0, lanes: 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub kind: Kind,
    /// Identifies one try.
    pub nonce: u64,
    /// The TCP connection, as the server sees it.
    pub client: SocketAddr,
    pub server: SocketAddr,
    pub paths: Vec<Path>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PathLayout {
    server: WireIp,
    client: WireIp,
    is_resting: u8,
    sound_for: U16,
    far_ends: u8,
    lanes: U16,
}

/// All have one length, so a forged one brings no larger answer.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    magic: [u8; 6],
    version: u8,
    kind: u8,
    nonce: U64,
    client: WireAddress,
    server: WireAddress,
    count: u8,
    paths: [PathLayout; MOST_PATHS],
}

const MAGIC: [u8; 6] = *b"SLANEN";

impl Datagram {
    pub const LEN: usize = size_of::<Layout>();

    /// It leaves out the paths beyond [`MOST_PATHS`].
    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut paths = <[PathLayout; MOST_PATHS]>::new_zeroed();
        for (layout, &Path { server, client, is_resting, sound_for, far_ends, lanes }) in
            paths.iter_mut().zip(&self.paths)
        {
            *layout = PathLayout {
                server: server.into(),
                client: client.into(),
                is_resting: is_resting.into(),
                sound_for: sound_for.into(),
                far_ends,
                lanes: lanes.into(),
            };
        }
        transmute!(Layout {
            magic: MAGIC,
            version: VERSION,
            kind: self.kind as u8,
            nonce: self.nonce.into(),
            client: self.client.into(),
            server: self.server.into(),
            count: self.paths.len().min(MOST_PATHS) as u8,
            paths,
        })
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let layout = Layout::read_from_bytes(bytes).ok().filter(|it| (it.magic, it.version) == (MAGIC, VERSION))?;
        let kinds = [Kind::Probe, Kind::Offer, Kind::Choice, Kind::Ready, Kind::Refusal];
        let paths = layout.paths.get(..layout.count.into())?.iter().map(|path| Path {
            server: path.server.into(),
            client: path.client.into(),
            is_resting: path.is_resting != 0,
            sound_for: path.sound_for.get(),
            far_ends: path.far_ends,
            lanes: path.lanes.get(),
        });
        Some(Self {
            kind: kinds.into_iter().find(|&kind| kind as u8 == layout.kind)?,
            nonce: layout.nonce.get(),
            client: layout.client.into(),
            server: layout.server.into(),
            paths: paths.collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_datagram_of_this_version_is_understood() {
        let server = "192.0.2.1".parse().unwrap();
        let path = Path { far_ends: 1, lanes: 300, ..Path::new(server, "2001:db8::2".parse().unwrap()) };
        let datagram = Datagram {
            kind: Kind::Offer,
            nonce: 1 << 60,
            client: "198.51.100.2:40000".parse().unwrap(),
            server: "[2001:db8::1]:80".parse().unwrap(),
            paths: vec![path; MOST_PATHS],
        };
        let bytes = datagram.encode();
        assert_eq!(Datagram::decode(&bytes), Some(datagram));
        assert_eq!(Datagram::decode(&bytes[1..]), None);
        for index in (0..8).chain([std::mem::offset_of!(Layout, count)]) {
            let mut changed = bytes;
            changed[index] ^= 0x40;
            assert_eq!(Datagram::decode(&changed), None, "byte {index}");
        }
    }
}
