//! From socket to connection: socket, bind, listen, connect and accept.

#![allow(unsafe_code, reason = "reads the program's addresses")]

use std::net::SocketAddr;

use libc::{AF_INET, AF_INET6, IPPROTO_TCP, SOCK_CLOEXEC, SOCK_NONBLOCK, SOL_SOCKET, sockaddr, socklen_t};
use log::Level;

use super::descriptors::{evict, open, with_room, with_room_among};
use super::{Real, escape, family};
use crate::connection::admission::{Stage, admit};
use crate::connection::epoll::Set;
use crate::connection::{Connection, Handle, Locked, Options, table, vforked};
use crate::rules::Role;
use crate::stream::Start;
use crate::sys::address::Address;
use crate::sys::fd::Fd;
use crate::sys::thread::{Section, Thread};
use crate::sys::transient::BLOCKING_CALLS;
use crate::sys::{Errno, Result, allocator, fd, net, thread};
use crate::transport::{Endpoints, Folder};
use crate::wire::Reason;
use crate::{service, setup, transport};

pub(super) fn may_follow() -> bool {
    !setup::is_confined() && !vforked::is_child() && allocator::has_reserve()
}

/// Starts to follow a new descriptor.
pub(super) fn track(fd: Fd, options: impl FnOnce() -> Options) -> Option<Locked> {
    evict(fd);
    service::install();
    (table::can_track(fd) && may_follow()).then(|| table::insert(fd, options()))
}

/// `real` takes the family to use.
pub fn socket(domain: i32, kind: i32, protocol: i32, real: impl Fn(i32) -> Result<usize>) -> Result<usize> {
    if Thread::current().is_inside() {
        return if Thread::current().refuses_sockets.get() { Err(Errno(libc::EACCES)) } else { real(domain) };
    }
    let is_stream = kind & !(SOCK_CLOEXEC | SOCK_NONBLOCK) == libc::SOCK_STREAM;
    let family = if is_stream { family::to_ip(domain) } else { domain };
    let fd = Fd::returned(with_room(|| real(family))?);
    if !(is_stream && matches!(family, AF_INET | AF_INET6) && matches!(protocol, 0 | IPPROTO_TCP)) {
        evict(fd);
    } else if track(fd, || Options::new(fd, family != domain, kind & SOCK_NONBLOCK != 0)).is_some() {
        log::trace!("socket({domain}) = {fd}");
    }
    Ok(fd.index())
}

pub fn epoll_create(real: impl Real) -> Result<usize> {
    let fd = open(real)?;
    if !Thread::current().is_inside() && !setup::is_interposed() && may_follow() {
        Set::create(Fd::returned(fd));
    }
    Ok(fd)
}

/// A call that takes an address.
pub trait WithAddress: FnOnce(*const sockaddr, socklen_t) -> Result<usize> {}

impl<F: FnOnce(*const sockaddr, socklen_t) -> Result<usize>> WithAddress for F {}

/// # Safety
/// `address` is null, or readable for `len` bytes.
pub unsafe fn bind(fd: Fd, address: *const sockaddr, len: socklen_t, real: impl WithAddress) -> Result<usize> {
    if !table::lock(fd).is_some_and(|locked| locked.io.options.is_sdp_family()) || !Address::is_readable(address, len) {
        return real(address, len);
    }
    // SAFETY: `address` has just been found readable for `len` bytes.
    let address = family::adapt(fd, unsafe { Address::read(address, len) })?;
    real(address.as_ptr(), address.len)
}

pub fn listen(fd: Fd, mut real: impl Real) -> Result<usize> {
    real()?;
    // Workers that are forked later inherit the verdict.
    let fresh = table::lock(fd).filter(|locked| locked.state.is_fresh()).map(|locked| locked.io.options);
    if let Some(options) = fresh
        && net::local_address(fd).is_some_and(|address| setup::get().wants_lanes_at(address))
    {
        let _ = admit(Stage::Commitment(&options));
    }
    if table::lock(fd).is_some_and(|locked| locked.update(Connection::listen))
        && log::log_enabled!(Level::Info)
        && let Some(address) = net::local_address(fd)
    {
        log::info!("listening on {address}");
    }
    Ok(0)
}

/// Whether this host has any lane towards `peer`. It sends nothing, and says nothing of what is at the other end.
fn could_reach(peer: SocketAddr) -> Result<(), Reason> {
    let _section = Section::enter();
    let settings = &setup::get().settings;
    thread::without_cancellation(|| {
        let reached =
            transport::choose(settings.lane, peer).and_then(|transport| transport.could_reach(peer, settings));
        reached.or_else(|reason| Folder::find(settings).map(drop).ok_or(reason))
    })
}

/// Loads the RDMA libraries, if a lane to `peer` needs them. The caller may be a constructor that holds the loader's
/// lock and waits for its first bytes to go, and the background thread could then neither load them nor give up.
fn load_libraries(peer: SocketAddr) {
    let _section = Section::enter();
    thread::without_cancellation(|| transport::load(setup::get().settings.lane, peer));
}

/// Prepares for a connection whose first bytes wait for a lane. Refuses one that requires a lane and can have none.
fn prepare_start(verdict: Result<Start, Reason>, options: &Options, peer: SocketAddr) -> Result<()> {
    if !verdict.is_ok_and(Start::holds_first_bytes) {
        return Ok(());
    }
    let admission = admit(Stage::Commitment(options));
    if verdict == Ok(Start::Eager) && admission.is_ok() {
        load_libraries(peer);
    }
    if verdict != Ok(Start::Required) || admission == Err(Reason::Drained) {
        return Ok(());
    }
    admission.and_then(|()| could_reach(peer)).map_err(|reason| {
        log::error!("{peer}: refused, as sdp requires a lane: {}", reason.name());
        Errno(libc::ENETUNREACH)
    })
}

/// # Safety
/// `address` is null, or readable for `len` bytes.
pub unsafe fn connect(fd: Fd, address: *const sockaddr, len: socklen_t, real: impl WithAddress) -> Result<usize> {
    let known = table::lock(fd)
        .filter(|_| Address::is_readable(address, len))
        .map(|locked| (locked.handle(), locked.state.is_fresh(), locked.io.options));
    let Some((handle, is_fresh, options)) = known else {
        return real(address, len);
    };
    // SAFETY: `address` has just been found readable for `len` bytes.
    let mut target = unsafe { Address::read(address, len) };
    if options.is_sdp_family() {
        target = family::adapt(fd, target)?;
    }
    let real = || if options.is_sdp_family() { real(target.as_ptr(), target.len) } else { real(address, len) };
    let Some(peer) = target.to_ip().filter(|_| is_fresh) else {
        return connect_again(fd, handle, target.family() == libc::AF_UNSPEC, real);
    };
    log::trace!("connect({fd}, {peer})");
    let verdict = setup::get().judge(Role::Client, peer, options.is_sdp_family());
    prepare_start(verdict, &options, peer)?;
    if options.has_stamp() {
        // An earlier connect has failed.
        handle.update(|connection| connection.io.options.remove_stamp(fd));
    }
    let may_seek = verdict.is_ok() && admit(Stage::Start(&options)).is_ok();
    let stamp = (may_seek && !options.has_hop_limit(peer.is_ipv6()))
        .then(|| transport::stamp_for(fd, peer, &setup::get().settings))
        .flatten();
    if let Some(stamp) = stamp {
        handle.update(|connection| connection.io.options.put_stamp(fd, stamp));
    }
    let result = real();
    if let Ok(_) | Err(Errno(libc::EINPROGRESS | libc::EINTR)) = result
        && let Some(local) = net::local_address(fd)
    {
        // The kernel takes "any address" to mean this host.
        let peer = if peer.ip().is_unspecified() { net::peer_address(fd, local).unwrap_or(peer) } else { peer };
        handle.update(|connection| {
            connection.io.options.note_connecting();
            if result.is_ok() {
                connection.journal.note_established();
            }
            if result.is_ok() && options.may_fast_open && connection.io.tcp.is_connecting() {
                // The first send makes the handshake, and blocks or fails in ways of its own.
                connection.io.options.note_kernel_only("TCP_FASTOPEN_CONNECT");
                connection.veto(Reason::SocketOption);
            }
            connection.begin(Endpoints { role: Role::Client, local, peer }, verdict);
        });
    }
    result
}

/// connect on a socket that has been connected before: to learn the outcome, or to disconnect.
fn connect_again(fd: Fd, handle: Handle, disconnects: bool, real: impl FnOnce() -> Result<usize>) -> Result<usize> {
    if disconnects && handle.lock().is_some_and(|locked| locked.state.is_connected()) {
        handle.update(|connection| connection.io.options.note_kernel_only("a disconnect by AF_UNSPEC"));
        escape::escape(fd, Reason::SocketOption);
    }
    let result = real();
    handle.claim(|connection| match result {
        _ if !connection.state.is_connected() => {}
        Ok(_) if !disconnects => connection.journal.note_established(),
        Err(Errno(libc::EISCONN | libc::EALREADY | libc::EINTR)) => {}
        _ => connection.note_disconnection(),
    });
    result
}

/// A listener's options. One that came by exec or by a unix socket is met here first.
fn options_of(listener: Fd) -> Option<Options> {
    if let Some(locked) = table::lock(listener) {
        return Some(locked.io.options);
    } else if setup::is_confined() || net::option(listener, SOL_SOCKET, libc::SO_PROTOCOL) != Ok(IPPROTO_TCP) {
        return None;
    }
    let locked = track(listener, || Options::new(listener, false, fd::is_nonblocking(listener)))?;
    Some(locked.update(|connection| {
        connection.listen();
        connection.io.options.reread(listener);
        connection.io.options
    }))
}

pub fn accept(listener: Fd, flags: i32, mut real: impl Real) -> Result<usize> {
    loop {
        let fd = Fd::returned(with_room_among(&BLOCKING_CALLS, &mut real)?);
        if Thread::current().is_inside() || begin_accepted(listener, fd, flags).is_ok() {
            return Ok(fd.index());
        }
        let _ = net::reset_on_close(fd);
        let _ = fd::close(fd);
    }
}

fn begin_accepted(listener: Fd, fd: Fd, flags: i32) -> Result<()> {
    let known = options_of(listener).and_then(|options| {
        let local = net::local_address(fd)?;
        Some((options.for_accepted(fd, flags & SOCK_NONBLOCK != 0), local, net::peer_address(fd, local)?))
    });
    let Some((options, local, peer)) = known else {
        evict(fd);
        return Ok(());
    };
    log::trace!("accept({listener}) = {fd}");
    let verdict = setup::get().judge(Role::Server, local, options.is_sdp_family());
    prepare_start(verdict, &options, peer)?;
    if let Some(locked) = track(fd, || options) {
        locked.update(|connection| {
            connection.journal.note_established();
            connection.begin(Endpoints { role: Role::Server, local, peer }, verdict);
        });
    }
    Ok(())
}
