//! Socket calls. Unless one says so, it neither blocks nor raises SIGPIPE.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, iovec, msghdr, socklen_t};

use super::address::Address;
use super::loan::Loan;
use super::private::PrivateFd;
use super::{Errno, Result, fd, syscall};

const QUIET: i32 = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;

/// A C type for which every bit pattern is a value.
///
/// # Safety
/// Implement it for nothing else.
pub unsafe trait Plain: Copy {}
// SAFETY: integers, and structures and arrays of them.
unsafe impl Plain for i32 {}
// SAFETY: as above.
unsafe impl Plain for libc::linger {}
// SAFETY: as above.
unsafe impl Plain for libc::timeval {}
// SAFETY: as above.
unsafe impl Plain for libc::ucred {}
// SAFETY: as above.
unsafe impl<const N: usize> Plain for [u8; N] {}

/// Reads an option. What the kernel does not fill stays zero.
pub fn option<T: Plain>(socket: RawFd, level: i32, name: i32) -> Result<T> {
    // SAFETY: `T` is plain.
    let mut value: T = unsafe { std::mem::zeroed() };
    let mut len = size_of::<T>() as socklen_t;
    // SAFETY: `value` is writable for `len` bytes.
    unsafe { syscall!(SYS_getsockopt, socket, level, name, &raw mut value, &raw mut len) }.map(|_| value)
}

pub fn set_option<T: Plain>(socket: RawFd, level: i32, name: i32, value: T) -> Result<()> {
    // SAFETY: `value` is readable.
    unsafe { syscall!(SYS_setsockopt, socket, level, name, &raw const value, size_of::<T>()) }.map(drop)
}

pub fn local_address(socket: RawFd) -> Option<SocketAddr> {
    let mut address = Address::empty();
    // SAFETY: the address is writable for its length.
    unsafe { syscall!(SYS_getsockname, socket, address.as_mut_ptr(), &raw mut address.len) }.ok()?;
    address.to_ip()
}

/// The peer's address. Unlike `getpeername`, SO_PEERNAME also works while connecting and after a reset.
pub fn peer_address(socket: RawFd, local: SocketAddr) -> Option<SocketAddr> {
    // The kernel refuses a length longer than the address. An IPv4 address may be that of an IPv6 socket.
    let ask = |len: usize| {
        let (mut address, mut len) = (Address::empty(), len as socklen_t);
        // SAFETY: the address is writable for `len` bytes.
        unsafe {
            syscall!(SYS_getsockopt, socket, libc::SOL_SOCKET, libc::SO_PEERNAME, address.as_mut_ptr(), &raw mut len)
        }
        .ok()?;
        Some(address)
    };
    let short = local.is_ipv4().then(|| ask(size_of::<libc::sockaddr_in>())).flatten();
    short.filter(|address| address.family() == libc::AF_INET).or_else(|| ask(size_of::<libc::sockaddr_in6>()))?.to_ip()
}

pub fn socket(family: i32, kind: i32) -> Result<RawFd> {
    // SAFETY: no pointers.
    unsafe { syscall!(SYS_socket, family, kind | QUIET, 0) }.map(|socket| socket as RawFd)
}

pub fn unix_socket(kind: i32) -> Result<PrivateFd> {
    PrivateFd::adopt(socket(libc::AF_UNIX, kind)?)
}

pub fn unix_pair() -> Result<[RawFd; 2]> {
    let mut pair = [0; 2];
    // SAFETY: `pair` is writable.
    unsafe { syscall!(SYS_socketpair, libc::AF_UNIX, libc::SOCK_STREAM | QUIET, 0, pair.as_mut_ptr()) }.map(|_| pair)
}

/// The local address that the route to `peer` would use.
pub fn source_address(peer: SocketAddr) -> Option<SocketAddr> {
    let peer = Address::from(peer);
    let probe = socket(peer.family(), libc::SOCK_DGRAM).ok()?;
    // Connecting a datagram socket looks up the route, and sends nothing.
    let source = connect(probe, &peer).ok().and_then(|()| local_address(probe));
    fd::close(probe);
    source
}

/// Whether `address` belongs to this host: only then is it its own source address.
pub fn is_local(address: SocketAddr) -> bool {
    let ip = address.ip();
    ip.is_loopback() || ip.is_unspecified() || source_address(address).is_some_and(|source| source.ip() == ip)
}

pub fn bind(socket: RawFd, address: &Address) -> Result<()> {
    // SAFETY: the address is readable for its length.
    unsafe { syscall!(SYS_bind, socket, address.as_ptr(), address.len) }.map(drop)
}

pub fn connect(socket: RawFd, address: &Address) -> Result<()> {
    // SAFETY: the address is readable for its length.
    unsafe { syscall!(SYS_connect, socket, address.as_ptr(), address.len) }.map(drop)
}

pub fn listen(socket: RawFd, backlog: i32) -> Result<()> {
    // SAFETY: no pointers.
    unsafe { syscall!(SYS_listen, socket, backlog) }.map(drop)
}

pub fn accept(listener: RawFd) -> Result<PrivateFd> {
    // SAFETY: null pointers ask for no address.
    PrivateFd::adopt(unsafe { syscall!(SYS_accept4, listener, 0, 0, QUIET) }? as RawFd)
}

pub fn shutdown(socket: RawFd, how: i32) -> Result<()> {
    // SAFETY: no pointers.
    unsafe { syscall!(SYS_shutdown, socket, how) }.map(drop)
}

pub fn send(socket: RawFd, from: &[u8]) -> Result<usize> {
    // SAFETY: the slice is readable.
    unsafe { syscall!(SYS_sendto, socket, from.as_ptr(), from.len(), MSG_DONTWAIT | MSG_NOSIGNAL) }
}

/// sendmsg, with the program's own flags.
///
/// # Safety
/// All that the message points to is readable.
pub unsafe fn send_message(socket: RawFd, message: &msghdr, flags: i32) -> Result<usize> {
    // SAFETY: the caller's promise.
    unsafe { syscall!(SYS_sendmsg, socket, std::ptr::from_ref(message), flags) }
}

/// recvmsg, with the program's own flags.
///
/// # Safety
/// The message, and all that it points to, is writable.
pub unsafe fn receive_message(socket: RawFd, message: *mut msghdr, flags: i32) -> Result<usize> {
    // SAFETY: the caller's promise.
    unsafe { syscall!(SYS_recvmsg, socket, message, flags) }
}

pub fn receive(socket: RawFd, into: &mut [u8]) -> Result<usize> {
    // SAFETY: the slice is writable.
    unsafe { syscall!(SYS_recvfrom, socket, into.as_mut_ptr(), into.len(), MSG_DONTWAIT) }
}

/// Sends one datagram to a unix address, from a socket made for the purpose.
pub fn send_datagram(to: &Address, bytes: &[u8]) -> Result<()> {
    let _loan = Loan::begin();
    let sender = socket(libc::AF_UNIX, libc::SOCK_DGRAM)?;
    let sent = connect(sender, to).and_then(|()| send(sender, bytes));
    fd::close(sender);
    sent.map(drop)
}

/// A message header over `parts`, with no address and no control data.
pub fn message(parts: &[iovec]) -> msghdr {
    // SAFETY: all zeroes is a valid `msghdr`.
    let mut message: msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = parts.as_ptr().cast_mut();
    message.msg_iovlen = parts.len();
    message
}

/// A control message that carries one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    fd: RawFd,
}

impl Rights {
    const LEN: usize = size_of::<libc::cmsghdr>() + size_of::<RawFd>();

    fn new(fd: RawFd) -> Self {
        let header = libc::cmsghdr { cmsg_len: Self::LEN, cmsg_level: libc::SOL_SOCKET, cmsg_type: libc::SCM_RIGHTS };
        Self { header, fd }
    }

    /// Sends or receives one byte with this control message, and returns the control data's length.
    fn transfer(&mut self, call: libc::c_long, socket: RawFd, flags: i32) -> Result<usize> {
        let mut byte = 0u8;
        let parts = [iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 }];
        let mut message = message(&parts);
        message.msg_control = std::ptr::from_mut(self).cast();
        // The exact length leaves the kernel no room to install a second descriptor.
        message.msg_controllen = Self::LEN;
        let flags = (flags | MSG_DONTWAIT) as usize;
        // SAFETY: the message and all that it points to are writable, and outlive the call.
        unsafe { super::raw(call, [socket as usize, &raw mut message as usize, flags, 0, 0, 0]) }?;
        Ok(message.msg_controllen)
    }
}

pub fn send_descriptor(socket: RawFd, fd: RawFd) -> Result<()> {
    Rights::new(fd).transfer(libc::SYS_sendmsg, socket, MSG_NOSIGNAL).map(drop)
}

/// Receives what [`send_descriptor`] sent. Any other message, and the end of the stream, give `None`.
pub fn receive_descriptor(socket: RawFd) -> Result<Option<PrivateFd>> {
    let mut rights = Rights::new(-1);
    let len = rights.transfer(libc::SYS_recvmsg, socket, libc::MSG_CMSG_CLOEXEC)?;
    let carried = len >= Rights::LEN && rights.header.cmsg_type == libc::SCM_RIGHTS && rights.fd >= 0;
    carried.then(|| PrivateFd::adopt(rights.fd)).transpose()
}

/// Whether this kernel lets preadv2 and pwritev2 have these flags on a socket. Each release knows more of them.
pub fn takes_io_flags(flags: i32) -> bool {
    /// The flags that have been taken so far. It guards no other memory.
    static TAKEN: AtomicI32 = AtomicI32::new(0);
    if flags & !TAKEN.load(Relaxed) == 0 {
        return true;
    }
    let Ok(unconnected) = socket(libc::AF_INET, libc::SOCK_STREAM) else { return true };
    let mut byte = 0u8;
    let part = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    // SAFETY: the part and its byte outlive the call.
    let answer = unsafe { syscall!(SYS_preadv2, unconnected, &raw const part, 1, -1isize, -1isize, flags) };
    fd::close(unconnected);
    let is_taken = answer == Err(Errno(libc::ENOTCONN));
    TAKEN.fetch_or(if is_taken { flags } else { 0 }, Relaxed);
    is_taken
}
