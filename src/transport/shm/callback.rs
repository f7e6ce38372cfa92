//! How a server makes sure of a client in another network namespace, with no byte on their connection.
//!
//! Addresses repeat between namespaces, so only the network can say which client is the peer. The server opens a second
//! TCP connection to the very address and port that the first has come from. The kernel lets a process listen there only
//! with the consent of the socket that has the port. The server writes nothing, and a plain client never sees the call.

use std::net::SocketAddr;

use libc::{SO_REUSEPORT, SOL_SOCKET};
use rustix::net::SocketType;

use crate::sys::fd::Fd;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, Result, net};

/// Listens on the address and port of the connected `socket`. It fails if another socket has them too.
pub fn open_port(socket: Fd, local: SocketAddr) -> Result<PrivateFd> {
    const BACKLOG: i32 = 4;
    // The program may have listeners of its own there, and the kernel would give ours a share of their clients.
    if net::option::<i32>(socket, SOL_SOCKET, SO_REUSEPORT)? != 0 {
        return Err(Errno(libc::EADDRINUSE));
    }
    let listener = PrivateFd::duplicate(net::socket_for(local, SocketType::STREAM)?.get())?;
    net::set_option(listener.get(), SOL_SOCKET, SO_REUSEPORT, 1)?;
    net::set_option(socket, SOL_SOCKET, SO_REUSEPORT, 1)?;
    let listening =
        rustix::net::bind(listener.get(), &local).and_then(|()| rustix::net::listen(listener.get(), BACKLOG));
    net::set_option(socket, SOL_SOCKET, SO_REUSEPORT, 0)?;
    Ok(listening.map(|()| listener)?)
}

/// Starts to connect. The socket becomes readable with the client's voucher, or with the failure.
pub fn call(mut local: SocketAddr, client: SocketAddr) -> Result<PrivateFd> {
    /// A client on this host answers at once, unless a firewall drops the call.
    const PATIENCE_MILLISECONDS: i32 = 500;
    let socket = PrivateFd::duplicate(net::socket_for(client, SocketType::STREAM)?.get())?;
    net::reset_on_close(socket.get())?;
    net::set_option(socket.get(), libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT, PATIENCE_MILLISECONDS)?;
    // The route to the client may depend on the source. A transparent proxy's is no address of this host.
    local.set_port(0);
    let _ = net::set_option(socket.get(), libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
    let _ = rustix::net::bind(socket.get(), &local);
    match rustix::net::connect(socket.get(), &client) {
        Ok(()) | Err(rustix::io::Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}
