//! The UDP socket by which two ends prepare a lane, where a blind dial would not do.

use std::net::SocketAddr;

use rustix::net::{self as raw, RecvFlags, SendFlags, SocketType};

use crate::sys::fd::Fd;
use crate::sys::private::PrivateFd;
use crate::sys::{Result, net};

/// The most datagrams that one step takes, so that a flood cannot hold up other searches.
const MOST_DATAGRAMS: usize = 16;
/// More than any datagram has, so that a longer one is not cut to a right length.
const ROOM: usize = 1024;

pub(super) fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

pub(super) struct ControlSocket(PrivateFd);

impl ControlSocket {
    /// The client's.
    pub fn at(local: SocketAddr) -> Result<Self> {
        net::bound_to(local, SocketType::DGRAM).map(Self)
    }

    /// The server's, from any port of `local`. It is connected, since only then does it hear of a refusal.
    pub fn towards(local: SocketAddr, client: SocketAddr) -> Result<Self> {
        let socket = Self::at(with_port(local, 0))?;
        raw::connect(socket.fd(), &client)?;
        Ok(socket)
    }

    pub fn fd(&self) -> Fd {
        self.0.get()
    }

    pub fn send(&self, bytes: &[u8], to: SocketAddr) -> Result<()> {
        raw::sendto(self.fd(), bytes, SendFlags::DONTWAIT, &to)?;
        Ok(())
    }

    /// The next datagram of which `decode` makes something, with its sender.
    pub fn receive<T>(&self, decode: impl Fn(&[u8], SocketAddr) -> Option<T>) -> Result<Option<(T, SocketAddr)>> {
        for _ in 0..MOST_DATAGRAMS {
            let mut bytes = [0; ROOM];
            let (len, _, from) = match raw::recvfrom(self.fd(), &mut bytes[..], RecvFlags::DONTWAIT) {
                Err(rustix::io::Errno::AGAIN) => break,
                received => received?,
            };
            if let Some(from) = from.and_then(|from| SocketAddr::try_from(from).ok())
                && let Some(datagram) = decode(&bytes[..len], from)
            {
                return Ok(Some((datagram, from)));
            }
        }
        Ok(None)
    }
}
