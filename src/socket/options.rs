//! Socket options. Nearly all are the kernel's, even while a lane carries the bytes.

#![allow(unsafe_code, reason = "reads and writes the program's option values")]

use std::ffi::c_void;

use libc::{IPPROTO_TCP, SO_LINGER, SO_RCVLOWAT, SOL_SOCKET, socklen_t};

use super::{Real, escape};
use crate::connection::{Connection, Direction, Locked, is_routing_option, kernel_only_option, table};
use crate::lane::Caller;
use crate::setup;
use crate::sys::fd::Fd;
use crate::sys::{Errno, Result, fault, net};
use crate::wire::Reason;

/// At level SOL_TCP: the smallest write that goes by zcopy. Zero turns zcopy off, and -1 is the default.
const SDP_ZCOPY_THRESH: i32 = 80;
/// A level of the library's own, and its one option: the connection's report line so far.
const SOL_SIDELANE: i32 = 0x534c;
const SIDELANE_REPORT: i32 = 1;
/// Reads payload, though it looks like an option.
const TCP_ZEROCOPY_RECEIVE: i32 = 35;

fn read_integer(value: *const c_void, len: socklen_t) -> Result<i32> {
    if (len as usize) < size_of::<i32>() {
        return Err(Errno::INVAL);
    }
    // SAFETY: any bytes make an integer.
    unsafe { fault::read(value.cast()) }
}

/// # Safety
/// `real` makes the program's call with this value.
pub unsafe fn set_option(
    fd: Fd,
    (level, name): (i32, i32),
    value: *const c_void,
    len: socklen_t,
    mut real: impl Real,
) -> Result<usize> {
    let integer = || read_integer(value, len);
    if let Some((reason, option)) = kernel_only_option(level, name, integer().ok()) {
        escape::pin_with_detail(fd, reason, option);
    }
    // The process that has the stream keeps values of its own in these two, and would put its old ones back. Nor may
    // its lane outlast the route.
    let needs_stream =
        (level == SOL_SOCKET && matches!(name, SO_RCVLOWAT | SO_LINGER)) || is_routing_option(level, name);
    let mut set = |connection: &mut Connection| {
        if (level, name) == (IPPROTO_TCP, SDP_ZCOPY_THRESH) {
            connection.io.options.zcopy_threshold = match integer()? {
                -1 => setup::get().settings.zcopy_threshold,
                bytes => Some(usize::try_from(bytes).map_err(|_| Errno::INVAL)?),
            };
            return Ok(0);
        }
        connection.io.options.restore(fd, level, name);
        let routing = || net::option::<[u8; 64]>(fd, level, name);
        let before = (is_routing_option(level, name) && connection.state.is_managed()).then(routing);
        real()?;
        if before.is_some_and(|before| before != routing()) {
            // The next lane across a network is judged anew.
            connection.io.options.is_path_judged = false;
            if connection.io.stream.session.lane_number().is_some() && connection.io.stream.session.needs_markers() {
                connection.hand_back(Reason::Quiesced);
            }
        }
        let granted = || net::option::<i32>(fd, level, name).map(|bytes| bytes as usize);
        let io = &mut connection.io;
        match (level, name, Direction::of_timeout(name)) {
            (SOL_SOCKET, SO_RCVLOWAT, _) => {
                io.options.note_low_water(granted()?);
                io.stream.accounts.note_wake();
            }
            (SOL_SOCKET, libc::SO_SNDBUF, _) => {
                io.options.note_send_buffer(granted()?);
                io.apply_send_limit();
            }
            (SOL_SOCKET, SO_LINGER, _) => {
                io.options.may_linger = true;
                io.tcp.note_program_linger();
            }
            (IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, _) => {
                io.options.note_unsent_limit(granted()?);
                io.apply_send_limit();
            }
            (IPPROTO_TCP, libc::TCP_INQ, _) => io.options.tells_unread = granted()? != 0,
            (IPPROTO_TCP, libc::TCP_FASTOPEN_CONNECT, _) => io.options.may_fast_open = true,
            (IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, _) if connection.state.is_listening() => io.options.hide_deferral(fd),
            (libc::IPPROTO_IP, libc::IP_TTL, _) | (libc::IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS, _) => {
                io.options.note_hop_limit(level == libc::IPPROTO_IPV6, integer() != Ok(-1))
            }
            (SOL_SOCKET, _, Some(direction)) => {
                // SAFETY: the kernel has just read a time from there, which starts with its seconds.
                io.options.blocking.note_timeout(fd, direction, unsafe { value.cast::<i64>().read_unaligned() } < 0)
            }
            _ => {}
        }
        Ok(0)
    };
    let result = table::lock(fd)
        .and_then(|locked| if needs_stream { locked.claim(&mut set) } else { Some(locked.update(&mut set)) });
    result.unwrap_or_else(real)
}

/// A look at the state is no use of the socket, and must not take it from another process.
fn lock_to_look(fd: Fd) -> Option<Locked> {
    table::lock(fd).filter(|locked| locked.is_ours())
}

/// The library's own answer, if it has one.
fn own_value(locked: Locked, level: i32, name: i32) -> Option<Vec<u8>> {
    let integer = |value: usize| Some((value.min(i32::MAX as usize) as i32).to_ne_bytes().to_vec());
    match (level, name) {
        (SOL_SIDELANE, SIDELANE_REPORT) => {
            let path = locked.journal.best_path(&locked.io, &locked.ownership);
            Some(
                locked.update(|connection| connection.journal.line(&mut connection.io, path))?.to_string().into_bytes(),
            )
        }
        (IPPROTO_TCP, SDP_ZCOPY_THRESH) => integer(locked.io.options.send_terms(0, Caller::Blocking).smallest_offer()),
        (IPPROTO_TCP, libc::TCP_DEFER_ACCEPT) => integer(locked.io.options.hidden_deferral()?),
        (SOL_SOCKET, SO_RCVLOWAT) if locked.state.is_managed() => integer(
            locked
                .claim(|connection| (!connection.io.stream.is_on_tcp()).then(|| connection.io.options.low_water()))??,
        ),
        (SOL_SOCKET, SO_LINGER) => {
            let linger = locked.claim(|connection| connection.io.tcp.hidden_linger())??;
            Some([linger.l_onoff.to_ne_bytes(), linger.l_linger.to_ne_bytes()].concat())
        }
        (SOL_SOCKET, libc::SO_ERROR) if locked.state.is_managed() => {
            integer(locked.claim(|connection| connection.io.take_socket_error())??.0 as usize)
        }
        _ => None,
    }
}

/// # Safety
/// The program has given `len`, and that many bytes at `value`, for the call to write to.
pub unsafe fn get_option(
    fd: Fd,
    (level, name): (i32, i32),
    value: *mut c_void,
    len: *mut socklen_t,
    mut real: impl Real,
) -> Result<usize> {
    if (level, name) == (IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE) {
        escape::pin_for(fd, "TCP_ZEROCOPY_RECEIVE");
    } else if matches!(level, libc::IPPROTO_IP | libc::IPPROTO_IPV6)
        && let Some(locked) = table::lock(fd)
    {
        locked.update(|connection| connection.io.options.restore(fd, level, name));
    }
    // SAFETY: any bytes make a length.
    let room = unsafe { fault::read(len) }.ok().map(|room| room as i32).filter(|&room| room >= 0 && !value.is_null());
    let Some((room, bytes)) = room.and_then(|room| Some((room, own_value(table::lock(fd)?, level, name)?))) else {
        real()?;
        if (level, name) == (IPPROTO_TCP, libc::TCP_INFO)
            && room.is_some_and(|room| room != 0)
            && let Some(locked) = lock_to_look(fd)
        {
            // SAFETY: the kernel has just stored the length, and that many bytes.
            let info = unsafe { std::slice::from_raw_parts_mut(value.cast(), len.read_unaligned() as usize) };
            locked.update(|connection| connection.activity.correct_tcp_info(&mut connection.io, info));
        }
        return Ok(0);
    };
    let count = bytes.len().min(room as usize);
    // SAFETY: the program has given both, and the value is written only once it has been found writable.
    unsafe {
        fault::check_writable(value.cast::<u8>(), count)?;
        std::ptr::copy_nonoverlapping(bytes.as_ptr(), value.cast(), count);
        fault::write(len, count as socklen_t)?;
    }
    Ok(0)
}
