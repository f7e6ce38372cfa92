//! Gets a lane's memory from one end to the other, although a third party may be relaying the rendezvous.
//!
//! The dialler makes a pair of sockets, keeps one, and sends the other: its *reply socket*. What the listener writes to
//! that reaches the dialler alone, whoever else has a copy. Both seals then name the reply socket by its id, which
//! exposes a relay that has substituted one of its own. No user id or process id is needed, and so no namespace
//! matters.

use crate::lane::Lane;
use crate::lane::shm::{self, Ends, Shm};
use crate::sys::fd::Fd;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, Result, fd, memory_file, net, process, rights};
use crate::transport::Outcome;
use crate::wire::shm::HEADER_LEN;
use crate::wire::{Reason, is_ring_size};

/// The peer has said something that makes no sense, or has hung up.
pub const REFUSED: Errno = Errno(libc::ECONNREFUSED);

/// Takes a step, unless the process has no room for the lane. Failing early saves the peer from making its end.
pub fn try_step(budget: usize, step: impl FnOnce() -> Result<Outcome>) -> Outcome {
    match if shm::has_room_for_lane(budget) { step() } else { Err(Errno::NOMEM) } {
        Ok(outcome) => outcome,
        Err(error) if is_peers_doing(error) => Outcome::Retry,
        Err(_) => Outcome::Failed(Reason::NoResources),
    }
}

pub fn is_peers_doing(Errno(error): Errno) -> bool {
    matches!(
        error,
        libc::ECONNREFUSED | libc::EADDRINUSE | libc::ECONNRESET | libc::EPIPE | libc::EAGAIN | libc::ENOTCONN
    )
}

/// A number that no other unix socket has. Cookies never repeat, but before Linux 5.3 each namespace has its own.
fn socket_id(socket: Fd) -> Result<u64> {
    if net::option(socket, libc::SOL_SOCKET, libc::SO_DOMAIN) != Ok(libc::AF_UNIX) {
        return Err(REFUSED);
    }
    Ok(net::option::<u64>(socket, libc::SOL_SOCKET, libc::SO_COOKIE)? ^ fd::inode(socket).ok_or(REFUSED)? << 32)
}

/// Whether this process has made the pair that `socket` belongs to.
fn is_own(socket: Fd) -> bool {
    net::peer_process(socket) == process::id()
}

fn memory_for(ring_size: usize) -> Result<PrivateFd> {
    if is_ring_size(ring_size) { memory_file::sealed(HEADER_LEN + 2 * ring_size) } else { Err(REFUSED) }
}

/// The ring size of a memory file from the peer.
fn ring_size_of(file: Fd) -> Result<usize> {
    let rings = memory_file::sealed_size(file).and_then(|size| size.checked_sub(HEADER_LEN));
    rings.map(|rings| rings / 2).filter(|&size| is_ring_size(size)).ok_or(REFUSED)
}

/// A new lane, with the ids of its reply socket and of the dialler's bell.
pub struct Delivery {
    pub lane: Box<dyn Lane>,
    pub reply_socket: u64,
    pub bell: u64,
}

/// The dialler's end of its reply socket.
pub struct ReplyReceiver {
    socket: PrivateFd,
    socket_id: u64,
}

impl ReplyReceiver {
    /// Sends a new reply socket with `bytes`.
    pub fn send_reply_socket(control: Fd, bytes: &[u8]) -> Result<Self> {
        let [own, reply_socket] = net::unix_pair()?;
        let receiver = Self { socket: PrivateFd::duplicate(own.get())?, socket_id: socket_id(reply_socket.get())? };
        rights::send(control, bytes, [reply_socket.get()]).map(|_| receiver)
    }

    /// It is readable once the listener has written to the reply socket, or closed it.
    pub fn fd(&self) -> Fd {
        self.socket.get()
    }

    /// `None` if the listener has sent no lane.
    pub fn receive_lane(&self, budget: usize) -> Result<Option<Delivery>> {
        let Some([file, bell]) = rights::receive(self.fd(), &mut [0])? else { return Ok(None) };
        let ends =
            Ends { side: 0, identity: self.socket_id, seals_second: false, are_in_one_process: is_own(bell.get()) };
        let ring_size = ring_size_of(file.get())?;
        let bell_id = socket_id(bell.get())?;
        let lane = Shm::new(file.get(), ring_size, budget, ends, PrivateFd::duplicate(bell.get())?)?;
        Ok(Some(Delivery { lane: Box::new(lane), reply_socket: self.socket_id, bell: bell_id }))
    }
}

/// Makes a lane, and sends the dialler's end of it over `reply_socket`.
pub fn deliver(reply_socket: Fd, ring_size: usize, budget: usize, seals_second: bool) -> Result<Delivery> {
    let identity = socket_id(reply_socket)?;
    let file = memory_for(ring_size)?;
    let ends = Ends { side: 1, identity, seals_second, are_in_one_process: is_own(reply_socket) };
    let [own, bell] = net::unix_pair()?;
    let lane = Shm::new(file.get(), ring_size, budget, ends, PrivateFd::duplicate(own.get())?)?;
    rights::send(reply_socket, &[0], [file.get(), bell.get()])?;
    Ok(Delivery { lane: Box::new(lane), reply_socket: identity, bell: socket_id(bell.get())? })
}
