//! Which of a client's connections a server is asking about.
//!
//! Connections to different servers can have the same local port, and DNAT hides each one's server from the client. A
//! server that got the lane of the wrong one would write its seal to a client that takes it for payload.

use super::Endpoints;
use crate::sys::sock_diag;
use crate::wire::WireAddress;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    Peer,
    /// The server of another connection from the same port.
    Other,
    Unknown,
}

impl Caller {
    /// `server` is the caller's own address for a connection from this client's address and port.
    pub fn at(server: WireAddress, client: Endpoints) -> Self {
        if server == client.peer.into() {
            return Self::Peer;
        }
        match sock_diag::peers_of(client.local).as_deref() {
            Ok(&[only]) if WireAddress::from(only) == client.peer.into() => Self::Peer,
            Ok(peers) if peers.iter().any(|&peer| server == peer.into()) => Self::Other,
            _ => Self::Unknown,
        }
    }
}
