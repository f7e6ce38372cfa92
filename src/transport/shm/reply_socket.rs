//! Gets a lane's memory from one end to the other, although a third party may be relaying the rendezvous.
//!
//! The dialler makes a pair of sockets, keeps one, and sends the other: its *reply socket*. What the listener writes to
//! that reaches the dialler alone, whoever else has a copy. Both seals then name the reply socket by its id, which
//! exposes a relay that has substituted one of its own. No user id or process id is needed, and so no namespace
//! matters.

use crate::lane::Lane;
use crate::lane::shm::spare::{Channel, Service};
use crate::lane::shm::{self, Ends, Memory, Shm};
use crate::sys::fd::Fd;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, Result, fd, memory_file, net, rights};
use crate::transport::Outcome;
use crate::wire::shm::HEADER_LEN;
use crate::wire::{Reason, is_ring_size};

/// The peer has said something that makes no sense, or has hung up.
pub const REFUSED: Errno = Errno(libc::ECONNREFUSED);

/// The byte that comes with a lane's file: the socket beside it is the bell, or a channel in which the bell waits.
const WITH_BELL: u8 = 0;
const WITH_CHANNEL: u8 = 1;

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

    /// `None` if the listener has sent no lane. With a `service`, the lane may be kept for its later connections.
    pub fn receive_lane(&self, budget: usize, service: Option<Service>) -> Result<Option<Delivery>> {
        let mut kind = [0];
        let Some([file, socket]) = rights::receive(self.fd(), &mut kind)? else { return Ok(None) };
        let ends = Ends::new(Shm::SERVER, self.socket_id, false, socket.get());
        let memory = Memory::map(file.get(), ring_size_of(file.get())?, budget, ends)?;
        let (bell, channel) = match kind {
            [WITH_CHANNEL] => {
                let [bell] = rights::receive(socket.get(), &mut [0]).ok().flatten().ok_or(REFUSED)?;
                (bell, service.and_then(|service| open_channel(socket.get(), service)))
            }
            _ => (socket, None),
        };
        let bell_id = socket_id(bell.get())?;
        let lane = Shm::on(memory, PrivateFd::duplicate(bell.get())?, channel);
        Ok(Some(Delivery { lane: Box::new(lane), reply_socket: self.socket_id, bell: bell_id }))
    }
}

fn open_channel(socket: Fd, service: Service) -> Option<Channel> {
    let socket = Channel::is_available().then(|| PrivateFd::duplicate(socket).ok())??;
    Some(Channel::new(socket, service))
}

/// Makes a lane, and sends the dialler's end of it over `reply_socket`. With a `service`, the lane may be kept for its
/// later connections.
pub fn deliver(
    reply_socket: Fd,
    ring_size: usize,
    budget: usize,
    seals_second: bool,
    service: Option<Service>,
) -> Result<Delivery> {
    let identity = socket_id(reply_socket)?;
    let file = memory_for(ring_size)?;
    let ends = Ends::new(Shm::CLIENT, identity, seals_second, reply_socket);
    let memory = Memory::map(file.get(), ring_size, budget, ends)?;
    let [own, bell] = net::unix_pair()?;
    let own = PrivateFd::duplicate(own.get())?;
    let channel = match service.filter(|_| Channel::is_available()) {
        Some(service) => {
            let [near, far] = net::unix_pair()?;
            rights::send(near.get(), &[0], [bell.get()])?;
            let channel = open_channel(near.get(), service);
            rights::send(reply_socket, &[WITH_CHANNEL], [file.get(), far.get()]).map(|_| channel)?
        }
        None => rights::send(reply_socket, &[WITH_BELL], [file.get(), bell.get()]).map(|_| None)?,
    };
    Ok(Delivery { lane: Box::new(Shm::on(memory, own, channel)), reply_socket: identity, bell: socket_id(bell.get())? })
}
