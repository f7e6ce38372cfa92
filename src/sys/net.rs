//! Socket calls. Unless one says so, it neither blocks nor raises SIGPIPE.

#![allow(unsafe_code, reason = "socket calls that rustix lacks")]

use std::io::IoSliceMut;
use std::net::SocketAddr;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use libc::{iovec, msghdr, socklen_t};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::address::{self, Address};
use super::private::PrivateFd;
use super::transient::TransientNumbers;
use super::{Result, syscall};
use crate::sys::fd::{Fd, TransientFd};

const QUIET: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
pub(super) const AT_ONCE: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// A C type for which every bit pattern is a value.
///
/// # Safety
/// Implement it for nothing else.
pub unsafe trait AnyBitPattern: Copy {}
// SAFETY: every bit pattern is an integer.
unsafe impl AnyBitPattern for i32 {}
// SAFETY: every bit pattern is an integer.
unsafe impl AnyBitPattern for u64 {}
// SAFETY: `linger` is two integers.
unsafe impl AnyBitPattern for libc::linger {}
// SAFETY: `timeval` is two integers.
unsafe impl AnyBitPattern for libc::timeval {}
// SAFETY: `ucred` is three integers.
unsafe impl AnyBitPattern for libc::ucred {}
// SAFETY: all fields of `tcp_info` are integers.
unsafe impl AnyBitPattern for libc::tcp_info {}
// SAFETY: every bit pattern is a byte.
unsafe impl<const N: usize> AnyBitPattern for [u8; N] {}

/// Reads any option, also one that rustix has no function for. What the kernel does not fill stays zero.
pub fn option<T: AnyBitPattern>(socket: Fd, level: i32, name: i32) -> Result<T> {
    // SAFETY: every bit pattern is a `T`, so all zeroes is one.
    let mut value: T = unsafe { std::mem::zeroed() };
    let mut len = size_of::<T>() as socklen_t;
    // SAFETY: `value` is writable for `len` bytes.
    unsafe { syscall!(SYS_getsockopt, socket.0, level, name, &raw mut value, &raw mut len) }.map(|_| value)
}

pub fn tcp_info(socket: Fd) -> Result<libc::tcp_info> {
    option(socket, libc::IPPROTO_TCP, libc::TCP_INFO)
}

/// Whether TCP_INFO reaches to `tcpi_bytes_retrans`, as it does from Linux 4.19.
pub fn counts_sent_bytes() -> bool {
    let mut info = [0u8; std::mem::offset_of!(libc::tcp_info, tcpi_bytes_retrans) + size_of::<u64>()];
    let mut len = info.len() as socklen_t;
    socket(libc::AF_INET, SocketType::STREAM).is_ok_and(|socket| {
        // SAFETY: `info` is writable for `len` bytes.
        let asked = unsafe {
            syscall!(SYS_getsockopt, socket.get().0, libc::IPPROTO_TCP, libc::TCP_INFO, &raw mut info, &raw mut len)
        };
        asked.is_ok() && len as usize == info.len()
    })
}

pub fn set_option<T: AnyBitPattern>(socket: Fd, level: i32, name: i32, value: T) -> Result<()> {
    // SAFETY: `value` is readable.
    unsafe { syscall!(SYS_setsockopt, socket.0, level, name, &raw const value, size_of::<T>()) }.map(drop)
}

/// The socket's IP_TOS or IPV6_TCLASS, without the bits that belong to congestion control.
pub fn type_of_service(socket: Fd, peer: SocketAddr) -> u8 {
    let (level, name) = match peer {
        SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TOS),
        SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
    };
    option::<i32>(socket, level, name).unwrap_or(0) as u8 & !3
}

/// The interface by which an accepted socket's handshake came in. Linux keeps it in the field for the multicast
/// interface.
pub fn handshake_interface(socket: Fd, peer: SocketAddr) -> Option<u32> {
    use libc::{IP_PKTINFO, IP_PKTOPTIONS, IPPROTO_IP};
    let index = if peer.is_ipv6() {
        option::<i32>(socket, libc::IPPROTO_IPV6, libc::IPV6_MULTICAST_IF).ok()?
    } else {
        // It comes as the first control message, which starts with the index.
        let before: i32 = option(socket, IPPROTO_IP, IP_PKTINFO).ok()?;
        set_option(socket, IPPROTO_IP, IP_PKTINFO, 1).ok()?;
        let message = option::<[u8; size_of::<libc::cmsghdr>() + 16]>(socket, IPPROTO_IP, IP_PKTOPTIONS);
        let _ = set_option(socket, IPPROTO_IP, IP_PKTINFO, before);
        i32::from_ne_bytes(*message.ok()?[size_of::<libc::cmsghdr>()..].first_chunk()?)
    };
    (index != 0).then_some(index as u32)
}

pub fn local_address(socket: Fd) -> Option<SocketAddr> {
    net::getsockname(socket).ok()?.try_into().ok().map(address::unmapped)
}

/// The peer's address. Unlike `getpeername`, SO_PEERNAME also works while connecting and after a reset.
pub fn peer_address(socket: Fd, local: SocketAddr) -> Option<SocketAddr> {
    // The kernel refuses a length longer than the address. An IPv4 address may be that of an IPv6 socket.
    let ask = |len: usize| {
        let mut address = Address::empty();
        let mut len = len as socklen_t;
        // SAFETY: the address is writable for `len` bytes.
        unsafe {
            syscall!(SYS_getsockopt, socket.0, libc::SOL_SOCKET, libc::SO_PEERNAME, address.as_mut_ptr(), &raw mut len)
        }
        .ok()?;
        Some(address)
    };
    let short = local.is_ipv4().then(|| ask(size_of::<libc::sockaddr_in>())).flatten();
    short.filter(|address| address.family() == libc::AF_INET).or_else(|| ask(size_of::<libc::sockaddr_in6>()))?.to_ip()
}

pub fn socket(family: i32, kind: SocketType) -> Result<TransientFd> {
    TransientFd::open(|| net::socket_with(AddressFamily::from_raw(family as _), kind, QUIET, None))
}

/// Without a protocol it is one of rtnetlink.
pub(super) fn netlink_socket(protocol: Option<net::Protocol>) -> Result<TransientFd> {
    TransientFd::open(|| net::socket_with(AddressFamily::NETLINK, SocketType::RAW, QUIET, protocol))
}

/// A socket of the family that `address` has.
pub fn socket_for(address: SocketAddr, kind: SocketType) -> Result<TransientFd> {
    socket(if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }, kind)
}

pub fn unix_socket(kind: SocketType) -> Result<PrivateFd> {
    PrivateFd::duplicate(socket(libc::AF_UNIX, kind)?.get())
}

pub fn unix_pair() -> Result<[TransientFd; 2]> {
    let _numbers = TransientNumbers::begin();
    let (first, second) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, QUIET, None)?;
    Ok([first, second].map(|end| TransientFd::new(end, TransientNumbers::begin())))
}

/// An address in the abstract namespace, which leaves no file behind.
pub fn abstract_name(name: &str) -> Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

/// The local address that the route to `peer` would use.
pub fn source_address(peer: SocketAddr) -> Option<SocketAddr> {
    let probe = socket_for(peer, SocketType::DGRAM).ok()?;
    // Connecting a datagram socket looks up the route, and sends nothing.
    net::connect(probe.get(), &peer).ok().and_then(|()| local_address(probe.get()))
}

/// Whether `address` belongs to this host: only then is it its own source address.
pub fn is_local(address: SocketAddr) -> bool {
    let ip = address.ip();
    ip.is_loopback() || ip.is_unspecified() || source_address(address).is_some_and(|source| source.ip() == ip)
}

pub fn bound_to(address: SocketAddr, kind: SocketType) -> Result<PrivateFd> {
    let socket = PrivateFd::duplicate(socket_for(address, kind)?.get())?;
    net::bind(socket.get(), &address)?;
    Ok(socket)
}

/// A unix socket under an abstract name.
pub fn bound(kind: SocketType, name: &str) -> Result<PrivateFd> {
    let socket = unix_socket(kind)?;
    net::bind(socket.get(), &abstract_name(name)?)?;
    Ok(socket)
}

pub fn listen(name: &str, backlog: i32) -> Result<PrivateFd> {
    let listener = bound(SocketType::STREAM, name)?;
    net::listen(listener.get(), backlog)?;
    Ok(listener)
}

pub fn dial(name: &str) -> Result<PrivateFd> {
    let socket = unix_socket(SocketType::STREAM)?;
    net::connect(socket.get(), &abstract_name(name)?)?;
    Ok(socket)
}

pub fn accept(listener: Fd) -> Result<PrivateFd> {
    PrivateFd::open(|| net::accept_with(listener, QUIET))
}

/// The process that has made the other end of a unix socket, or zero if it is in another pid namespace.
pub fn peer_process(socket: Fd) -> i32 {
    option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED).map_or(0, |peer: libc::ucred| peer.pid)
}

/// The values of `tcpi_state`, from linux/tcp_states.h.
pub mod tcp_state {
    pub const ESTABLISHED: u8 = 1;
    pub const SYN_SENT: u8 = 2;
    pub const SYN_RECV: u8 = 3;
    pub const FIN_WAIT1: u8 = 4;
    pub const FIN_WAIT2: u8 = 5;
    pub const CLOSE: u8 = 7;
    pub const CLOSE_WAIT: u8 = 8;
}

/// Makes the socket's close a reset, which leaves nothing in TIME_WAIT.
pub fn reset_on_close(socket: Fd) -> Result<()> {
    set_option(socket, libc::SOL_SOCKET, libc::SO_LINGER, libc::linger { l_onoff: 1, l_linger: 0 })
}

pub fn shutdown(socket: Fd, how: i32) -> Result<()> {
    let how = match how {
        libc::SHUT_RD => net::Shutdown::Read,
        libc::SHUT_WR => net::Shutdown::Write,
        _ => net::Shutdown::Both,
    };
    Ok(net::shutdown(socket, how)?)
}

/// Resets a TCP connection whoever else holds it, by connecting to no address.
pub fn disconnect(socket: Fd) {
    let _ = net::connect_unspec(socket);
}

pub fn send(socket: Fd, from: &[u8]) -> Result<usize> {
    Ok(net::send(socket, from, AT_ONCE)?)
}

/// The bytes that the kernel has for the program to read.
pub fn unread(socket: Fd) -> usize {
    rustix::io::ioctl_fionread(socket).unwrap_or(0) as usize
}

/// The bytes that the peer's kernel has yet to acknowledge.
pub fn unacknowledged(socket: Fd) -> usize {
    let mut count = 0i32;
    // SAFETY: the request stores an int.
    let _ = unsafe { syscall!(SYS_ioctl, socket.0, libc::TIOCOUTQ, &raw mut count) };
    count as usize
}

/// sendmsg, with the program's own flags.
///
/// # Safety
/// All that the message points to is readable.
pub unsafe fn send_message(socket: Fd, message: &msghdr, flags: i32) -> Result<usize> {
    // SAFETY: the message is a live reference, and the caller ensures that all it points to is readable.
    unsafe { syscall!(SYS_sendmsg, socket.0, std::ptr::from_ref(message), flags) }
}

/// recvmsg, with the program's own flags.
///
/// # Safety
/// The message, and all that it points to, is writable.
pub unsafe fn receive_message(socket: Fd, message: *mut msghdr, flags: i32) -> Result<usize> {
    // SAFETY: the caller ensures that the message, and all that it points to, may be written.
    unsafe { syscall!(SYS_recvmsg, socket.0, message, flags) }
}

pub fn receive(socket: Fd, into: &mut [u8]) -> Result<usize> {
    Ok(net::recv(socket, into, RecvFlags::DONTWAIT)?.0)
}

/// Sends one datagram to an abstract name, from a socket made for the purpose.
pub fn send_datagram(name: &str, bytes: &[u8]) -> Result<usize> {
    Ok(net::sendto(socket(libc::AF_UNIX, SocketType::DGRAM)?.get(), bytes, AT_ONCE, &abstract_name(name)?)?)
}

/// A message header over `parts`, with no address and no control data.
pub fn message(parts: &[iovec]) -> msghdr {
    // SAFETY: all zeroes is a valid `msghdr`.
    let mut message: msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = parts.as_ptr().cast_mut();
    message.msg_iovlen = parts.len();
    message
}

/// Whether this kernel lets preadv2 and pwritev2 have these flags on a socket. Each release knows more of them.
pub fn takes_io_flags(flags: i32) -> bool {
    /// The flags that have been taken so far. It guards no other memory.
    static TAKEN: AtomicI32 = AtomicI32::new(0);
    if flags & !TAKEN.load(Relaxed) == 0 {
        return true;
    }
    let Ok(unconnected) = socket(libc::AF_INET, SocketType::STREAM) else { return true };
    let asked = rustix::io::ReadWriteFlags::from_bits_retain(flags as u32);
    let answer = rustix::io::preadv2(unconnected.get(), &mut [IoSliceMut::new(&mut [0])], u64::MAX, asked);
    let is_taken = answer == Err(rustix::io::Errno::NOTCONN);
    TAKEN.fetch_or(if is_taken { flags } else { 0 }, Relaxed);
    is_taken
}
