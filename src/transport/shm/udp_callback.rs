//! How a server verifies a client in another network namespace, with no byte on their connection.
//!
//! Addresses repeat between namespaces, so only the network can say which client is the peer. The server sends an empty
//! datagram to the address and the port number that the connection has come from, and the client answers with the ids
//! of the lane's sockets.
//!
//! It goes by UDP. Binding the TCP port would keep the kernel from giving that port to connections with other servers.

use std::net::SocketAddr;

use rustix::net::{self as raw, RecvFlags, SendFlags, SocketType};

use crate::sys::fd::Fd;
use crate::sys::private::PrivateFd;
use crate::sys::{Result, net};

/// It fails if another socket has the port.
pub fn open_port(local: SocketAddr) -> Result<PrivateFd> {
    net::bound_to(local, SocketType::DGRAM)
}

/// The socket becomes readable with the client's answer, or with a refusal.
pub fn call(mut local: SocketAddr, client: SocketAddr) -> Result<PrivateFd> {
    let socket = PrivateFd::duplicate(net::socket_for(client, SocketType::DGRAM)?.get())?;
    // The route to the client may depend on the source. A transparent proxy's is no address of this host.
    local.set_port(0);
    let _ = raw::bind(socket.get(), &local);
    raw::connect(socket.get(), &client)?;
    net::send(socket.get(), &[]).map(|_| socket)
}

/// Gives EAGAIN if nobody has called.
pub fn answer(port: Fd, answer: &[u8]) -> Result<()> {
    if let (_, _, Some(caller)) = raw::recvfrom(port, &mut [0; 0], RecvFlags::DONTWAIT)? {
        let _ = raw::sendto(port, answer, SendFlags::DONTWAIT, &caller);
    }
    Ok(())
}
