//! Puts bytes into the receive queue of a TCP socket whose peer is gone.
//!
//! The socket is connected anew, on its own host, and the bytes are sent to it. It stays the same socket, so every
//! process that holds it can read them, and keeps it in its epoll sets. Only its ports change.
//!
//! With no descriptor to spare, or from another network namespace, the socket is connected to itself.

use std::net::SocketAddr;
use std::time::Duration;

use crate::durations;
use libc::SOL_SOCKET;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self as raw, SocketFlags, SocketType};

use super::fd::{Fd, TransientFd};
use super::poll::{self, Events, PollEntry};
use super::{Errno, Result, net};

/// `fill` writes to the other end, and returns whether a clean end is to follow. Otherwise a reset does. On an error
/// the socket is left without a connection.
pub fn refill(socket: Fd, fill: impl FnOnce(Fd) -> bool) -> Result<()> {
    let local = SocketAddr::try_from(raw::getsockname(socket)?)?;
    // O_NONBLOCK would also keep connect from blocking, but another holder's read could then give EAGAIN.
    let programs_limit = sockopt::socket_timeout(socket, Timeout::Send)?;
    sockopt::set_socket_timeout(socket, Timeout::Send, Some(durations::LOOPBACK_CONNECT_WAIT))?;
    let far =
        connect_to_new_socket(socket, local).map(Some).or_else(|_| connect_to_itself(socket, local).map(|()| None));
    let _ = sockopt::set_socket_timeout(socket, Timeout::Send, programs_limit);
    let far = far.inspect_err(|_| net::disconnect(socket))?;
    let writer = far.as_ref().map_or(socket, TransientFd::get);
    match (fill(writer), far) {
        (true, Some(_)) => Ok(()),
        (true, None) => net::shutdown(socket, libc::SHUT_WR),
        (false, Some(_far)) => Ok(sockopt::set_socket_linger(writer, Some(Duration::ZERO))?),
        (false, None) => Err(Errno::CONNRESET).inspect_err(|_| net::disconnect(socket)),
    }
}

/// Gives the socket its own port again if that is free, and otherwise any.
fn rebind(socket: Fd, local: SocketAddr) -> Result<SocketAddr> {
    net::disconnect(socket);
    let _ = raw::bind(socket, &local).or_else(|_| raw::bind(socket, &with_any_port(local)));
    Ok(raw::getsockname(socket)?.try_into()?)
}

fn with_any_port(mut address: SocketAddr) -> SocketAddr {
    address.set_port(0);
    address
}

fn connect(socket: Fd, to: SocketAddr) -> Result<()> {
    let _ = raw::connect(socket, &to);
    let _ = poll::wait(&mut [PollEntry::new(socket, Events::OUT)], Some(durations::LOOPBACK_CONNECT_WAIT));
    // The second call tells the outcome of the first.
    raw::connect(socket, &to)
        .or_else(|error| if error == rustix::io::Errno::ISCONN { Ok(()) } else { Err(error.into()) })
}

fn connect_to_new_socket(socket: Fd, local: SocketAddr) -> Result<TransientFd> {
    let listener = net::socket_for(local, SocketType::STREAM)?;
    let namespace = |socket| net::option::<u64>(socket, SOL_SOCKET, libc::SO_NETNS_COOKIE).ok();
    if namespace(socket) != namespace(listener.get()) {
        return Err(Errno::INVAL);
    }
    let _ = sockopt::set_ipv6_v6only(listener.get(), false);
    raw::bind(listener.get(), &with_any_port(local))?;
    raw::listen(listener.get(), 1)?;
    rebind(socket, local)?;
    connect(socket, raw::getsockname(listener.get())?.try_into()?)?;
    let _ = poll::wait(&mut [PollEntry::new(listener.get(), Events::IN)], Some(durations::LOOPBACK_CONNECT_WAIT));
    let far = TransientFd::open(|| raw::accept_with(listener.get(), SocketFlags::CLOEXEC | SocketFlags::NONBLOCK))?;
    // Anyone may have connected to the listener.
    let is_own = raw::getpeername(far.get())? == Some(raw::getsockname(socket)?);
    is_own.then_some(far).ok_or(Errno::INVAL)
}

/// This needs no descriptor, and works in any network namespace. But the socket can send nothing afterwards.
fn connect_to_itself(socket: Fd, local: SocketAddr) -> Result<()> {
    connect(socket, rebind(socket, local)?)
}
