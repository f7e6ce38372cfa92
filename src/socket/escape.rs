//! Takes a connection off its lane before its descriptor is used where the hooks cannot follow.

use std::os::fd::RawFd;

use super::aio;
use crate::driver::interest::Set;
use crate::driver::table::{self, Entry};
use crate::driver::{self, Handle, Held, Stage, setup};
use crate::readiness::{Limit, Stop, Waiter};
use crate::stream::Handover;
use crate::sys::{Errno, Result, fd, net};
use crate::wire::Reason;

fn handle_of(fd: RawFd) -> Option<Handle> {
    match table::entry(fd)? {
        Entry::Socket(handle) => Some(handle),
        Entry::Epoll => None,
    }
}

/// Hands back, and waits until the kernel socket has all that the library owes it. Gives the stream's handover.
pub(super) fn release(handle: Handle, reason: Reason) -> Option<(Held, Handover)> {
    let (mut held, mut waiter) = (aio::finish_writes(handle.claim()?)?.claimed()?, Waiter::new(0, Limit(None)));
    if held.is_open() && held.stream.lacks_required_lane() && reason != Reason::Quiesced {
        held.engage();
    }
    while held.is_open() {
        let connection = &mut *held;
        connection.stream.release(&mut connection.tcp, reason);
        if connection.stream.is_settled() {
            let handover = connection.stream.pack(&mut connection.tcp);
            connection.touch();
            return Some((held, handover));
        }
        held = match waiter.pause(held) {
            Ok(held) => held.claimed()?,
            Err(Stop::Gone) => return None,
            Err(_) => {
                waiter.restart();
                handle.claim()?
            }
        };
    }
    if held.stage == Stage::Fresh || (held.stage == Stage::Listening && reason == Reason::SocketOption) {
        held.veto.get_or_insert(reason);
    }
    None
}

/// Keeps the connection on TCP for good. The program goes on using it through the hooks.
pub fn pin(fd: RawFd, reason: Reason) {
    handle_of(fd).filter(|_| !setup::is_stray_child()).into_iter().for_each(|handle| pin_handle(handle, reason));
}

pub(super) fn pin_handle(handle: Handle, reason: Reason) {
    if let Some((mut held, handover)) = release(handle, reason) {
        let reason = handover.pinned.unwrap_or(reason);
        held.stream.unpack(handover);
        held.stream.pin(reason);
    }
}

/// Makes the descriptor work for code that knows nothing of the library.
#[inline]
pub fn escape(fd: RawFd, reason: Reason) {
    if table::is_tracked(fd) {
        handle_of(fd).filter(|_| !setup::is_stray_child()).into_iter().for_each(|handle| escape_handle(handle, reason));
    }
}

pub(super) fn escape_handle(handle: Handle, reason: Reason) {
    let Some((mut held, mut handover)) = release(handle, reason) else { return };
    held.stream.pin(handover.pinned.unwrap_or(reason));
    held.has_escaped = true;
    if handover.is_only_counts() {
        return;
    }
    let mut block = [0; 4096];
    while !handover.ended
        && let Ok(count @ 1..) = net::receive(held.tcp.fd, &mut block)
    {
        handover.leftover.extend_from_slice(&block[..count]);
    }
    let connection = &mut *held;
    match stand_in(&handover, fd::is_nonblocking(connection.tcp.fd)) {
        Ok(socket) => {
            connection.use_descriptor(connection.tcp.fd);
            let replace = || connection.fds.iter().for_each(|&fd| _ = fd::replace(socket, fd));
            connection.interests.across_replacement(replace);
            fd::close(socket);
        }
        // The new user must not take a stream that lacks bytes for a whole one.
        Err(_) => connection.tcp.leave_reset(),
    }
}

/// A socket that gives the handover's bytes, and then its end or a reset. The peer is gone, so nothing else could.
fn stand_in(handover: &Handover, nonblocking: bool) -> Result<RawFd> {
    let [reader, writer] = net::unix_pair()?;
    let wanted = (handover.leftover.len() + (64 << 10)) as i32;
    if net::set_option(writer, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, wanted).is_err() {
        let _ = net::set_option(writer, libc::SOL_SOCKET, libc::SO_SNDBUF, wanted);
    }
    let is_whole = handover.leftover.is_empty() || net::send(writer, &handover.leftover) == Ok(handover.leftover.len());
    if !is_whole || handover.error.is_some_and(|error| error != Errno::PIPE) {
        // A unix socket that closes with bytes unread resets its peer.
        let _ = net::send(reader, &[0]);
    }
    fd::close(writer);
    let _ = fd::control(reader, libc::F_SETFL, if nonblocking { libc::O_NONBLOCK } else { 0 });
    Ok(reader)
}

/// Lets every connection escape, and keeps all later ones on TCP.
pub fn escape_all(reason: Reason) {
    if !setup::is_stray_child() {
        setup::veto(reason);
        for handle in driver::all() {
            escape_handle(handle, reason);
            leave_sets(handle, |_| true);
        }
    }
}

/// Lets those connections escape that another program is about to inherit.
pub fn escape_inherited() {
    if driver::is_unused() || setup::is_stray_child() {
        return;
    }
    let survives_exec = |held: &Held| held.fds.iter().any(|&fd| fd::survives_exec(fd));
    for handle in driver::all() {
        let is_inherited = |held: Held| (held.is_open() || held.stage == Stage::Fresh) && survives_exec(&held);
        if handle.lock().is_some_and(is_inherited) {
            escape_handle(handle, Reason::Exec);
        }
        if handle.lock().is_some_and(|held| !held.interests.is_empty() && survives_exec(&held)) {
            leave_sets(handle, Set::survives_exec);
        }
    }
}

fn leave_sets(handle: Handle, is_escaping: impl Fn(&Set) -> bool) {
    if let Some(mut held) = handle.lock().filter(|held| held.is_direct() && held.stage != Stage::Fresh) {
        held.interests.leave_sets(is_escaping);
    }
}
