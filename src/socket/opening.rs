//! From socket to connection: socket, bind, listen, connect and accept.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use libc::{AF_INET, AF_INET6, IPPROTO_TCP, SOCK_CLOEXEC, SOCK_NONBLOCK, SOL_SOCKET, sockaddr, socklen_t};

use super::descriptors::{evict, with_room};
use super::{Real, escape, family};
use crate::driver::{Blocking, Connection, Handle, Held, Stage, could_reach, load_libraries, setup, table};
use crate::observe::log::{self, Level};
use crate::readiness::epoll;
use crate::rules::Role;
use crate::stream::{Kernel, Start, TcpState};
use crate::sys::address::Address;
use crate::sys::thread::Thread;
use crate::sys::{Errno, Result, fd, net};
use crate::transport::Endpoints;
use crate::wire::Reason;

/// Starts to follow a new descriptor.
fn track(fd: RawFd, nonblocking: bool) -> Option<Held> {
    evict(fd);
    let held =
        (table::can_track(fd) && !setup::is_confined()).then(|| Handle::create(Connection::new(fd, nonblocking)))?;
    table::set_socket(fd, held.handle());
    Some(held)
}

/// `real` takes the family to use.
pub fn socket(domain: i32, kind: i32, protocol: i32, real: impl Fn(i32) -> Result<usize>) -> Result<usize> {
    if Thread::current().is_inside() {
        return real(domain);
    }
    let is_stream = kind & !(SOCK_CLOEXEC | SOCK_NONBLOCK) == libc::SOCK_STREAM;
    let family = if is_stream { family::to_ip(domain) } else { domain };
    let fd = with_room(|| real(family))? as RawFd;
    if !(is_stream && matches!(family, AF_INET | AF_INET6) && matches!(protocol, 0 | IPPROTO_TCP)) {
        evict(fd);
    } else if let Some(mut held) = track(fd, kind & SOCK_NONBLOCK != 0) {
        held.by_family = family != domain;
        log::write(Level::Call, format_args!("socket({domain}) = {fd}"));
    }
    Ok(fd as usize)
}

pub fn epoll_create(real: impl Real) -> Result<usize> {
    let fd = with_room(real)?;
    if !Thread::current().is_inside() && !setup::is_confined() {
        evict(fd as RawFd);
        epoll::create(fd as RawFd);
    }
    Ok(fd)
}

/// A call that takes an address.
pub trait WithAddress: FnOnce(*const sockaddr, socklen_t) -> Result<usize> {}

impl<F: FnOnce(*const sockaddr, socklen_t) -> Result<usize>> WithAddress for F {}

/// # Safety
/// `address` is null, or readable for `len` bytes.
pub unsafe fn bind(fd: RawFd, address: *const sockaddr, len: socklen_t, real: impl WithAddress) -> Result<usize> {
    if address.is_null() || !table::lock(fd).is_some_and(|held| held.by_family) {
        return real(address, len);
    }
    // SAFETY: the caller's promise.
    let address = family::adapt(fd, unsafe { Address::read(address, len) })?;
    real(address.as_ptr(), address.len)
}

pub fn listen(fd: RawFd, mut real: impl Real) -> Result<usize> {
    real()?;
    if let Some(mut held) = table::lock(fd).filter(|held| held.stage == Stage::Fresh) {
        // These say who else holds the descriptor, which is nothing to the connections that it accepts.
        held.veto.take_if(|reason| *reason != Reason::SocketOption);
        held.stage = Stage::Listening;
        held.touch();
        if let Some(address) = log::enabled(Level::Connection).then(|| net::local_address(fd)).flatten() {
            log::write(Level::Connection, format_args!("listening on {address}"));
        }
    }
    Ok(0)
}

/// Prepares for a connection whose first bytes wait for a lane. Refuses one that requires a lane and can have none.
fn prepare_start(verdict: std::result::Result<Start, Reason>, veto: Option<Reason>, peer: SocketAddr) -> Result<()> {
    let veto = veto.or_else(setup::vetoed);
    if verdict == Ok(Start::Eager) && veto.is_none() {
        load_libraries(peer);
    }
    if verdict != Ok(Start::Required) {
        return Ok(());
    }
    veto.map_or_else(|| could_reach(peer), Err).map_err(|reason| {
        log::write(Level::Error, format_args!("{peer}: refused, as sdp requires a lane: {}", reason.name()));
        Errno(libc::ENETUNREACH)
    })
}

/// # Safety
/// `address` is null, or readable for `len` bytes.
pub unsafe fn connect(fd: RawFd, address: *const sockaddr, len: socklen_t, real: impl WithAddress) -> Result<usize> {
    let Some((handle, stage, by_family, veto)) = table::lock(fd)
        .filter(|_| !address.is_null())
        .map(|held| (held.handle(), held.stage, held.by_family, held.veto))
    else {
        return real(address, len);
    };
    // SAFETY: the caller's promise.
    let mut target = unsafe { Address::read(address, len) };
    if by_family {
        target = family::adapt(fd, target)?;
    }
    let real = || if by_family { real(target.as_ptr(), target.len) } else { real(address, len) };
    let Some(peer) = target.to_ip().filter(|_| stage == Stage::Fresh) else {
        return connect_again(fd, handle, target.family() == libc::AF_UNSPEC, real);
    };
    log::write(Level::Call, format_args!("connect({fd}, {peer})"));
    let verdict = setup::get().judge(Role::Client, peer, by_family);
    prepare_start(verdict, veto, peer)?;
    let result = real();
    if let Ok(_) | Err(Errno(libc::EINPROGRESS | libc::EINTR)) = result
        && let Some(local) = net::local_address(fd)
        && let Some(mut held) = handle.lock()
    {
        // The kernel takes "any address" to mean this host.
        let peer = if peer.ip().is_unspecified() { net::peer_address(fd, local).unwrap_or(peer) } else { peer };
        held.established = result.is_ok();
        held.begin(Endpoints { role: Role::Client, local, peer }, verdict);
    }
    result
}

/// connect on a socket that has been connected before: to learn the outcome, or to disconnect.
fn connect_again(fd: RawFd, handle: Handle, disconnects: bool, real: impl FnOnce() -> Result<usize>) -> Result<usize> {
    if disconnects && handle.lock().is_some_and(|held| held.stage == Stage::Connected) {
        escape::escape(fd, Reason::SocketOption);
    }
    let result = real();
    let Some(mut held) = handle.claim().filter(|held| held.stage == Stage::Connected) else { return result };
    match result {
        Ok(_) if !disconnects => held.established = true,
        Err(Errno(libc::EISCONN | libc::EALREADY | libc::EINTR)) => {}
        // After it has told of a failure, the kernel lets the socket connect anew.
        _ if held.stream.is_plain() && held.tcp.state() == TcpState::Ending => held.abandon(),
        _ => {}
    }
    result
}

/// What an accepted socket takes over from its listener.
#[derive(Clone, Copy)]
struct Heritage {
    by_family: bool,
    veto: Option<Reason>,
    blocking: Blocking,
    low_water: usize,
    send_limit: usize,
    zcopy_threshold: Option<usize>,
}

fn heritage(listener: RawFd) -> Option<Heritage> {
    // A listener that came by exec or by a unix socket is met here first.
    let adopt = || {
        let is_tcp = !setup::is_confined() && net::option(listener, SOL_SOCKET, libc::SO_PROTOCOL) == Ok(IPPROTO_TCP);
        let mut held = is_tcp.then(|| track(listener, fd::is_nonblocking(listener))).flatten()?;
        (held.stage, held.veto) = (Stage::Listening, None);
        held.low_water = net::option(listener, SOL_SOCKET, libc::SO_RCVLOWAT).map_or(1, |bytes: i32| bytes as usize);
        Some(held)
    };
    let held = table::lock(listener).or_else(adopt)?;
    let Connection { by_family, veto, blocking, low_water, send_limit, zcopy_threshold, .. } = *held;
    Some(Heritage { by_family, veto, blocking, low_water, send_limit, zcopy_threshold })
}

pub fn accept(listener: RawFd, flags: i32, mut real: impl Real) -> Result<usize> {
    loop {
        let fd = with_room(&mut real)? as RawFd;
        if Thread::current().is_inside() || begin_accepted(listener, fd, flags).is_ok() {
            return Ok(fd as usize);
        }
        let _ = net::set_option(fd, SOL_SOCKET, libc::SO_LINGER, libc::linger { l_onoff: 1, l_linger: 0 });
        fd::close(fd);
    }
}

fn begin_accepted(listener: RawFd, fd: RawFd, flags: i32) -> Result<()> {
    let known = heritage(listener).and_then(|heritage| {
        let local = net::local_address(fd)?;
        Some((heritage, local, net::peer_address(fd, local)?))
    });
    let Some((heritage, local, peer)) = known else {
        evict(fd);
        return Ok(());
    };
    log::write(Level::Call, format_args!("accept({listener}) = {fd}"));
    let verdict = setup::get().judge(Role::Server, local, heritage.by_family);
    prepare_start(verdict, heritage.veto.or((fd <= 2).then_some(Reason::Stdio)), peer)?;
    if let Some(mut held) = track(fd, flags & SOCK_NONBLOCK != 0) {
        (held.by_family, held.veto) = (heritage.by_family, heritage.veto.or(held.veto));
        (held.zcopy_threshold, held.established) = (heritage.zcopy_threshold, true);
        held.send_limit = heritage.send_limit;
        held.inherit_timeouts(heritage.blocking);
        held.note_low_water(heritage.low_water);
        held.begin(Endpoints { role: Role::Server, local, peer }, verdict);
    }
    Ok(())
}
