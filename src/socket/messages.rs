//! The calls that take lists of buffers: the vectored and the message forms.

#![allow(unsafe_code, reason = "reads the program's message headers")]

use libc::{iovec, mmsghdr, msghdr};

use super::blocking::keep_error;
use super::gifts::Gifts;
use super::{Real, escape, inheritance, receive_from, send};
use crate::connection::moved::Way;
use crate::connection::{Connection, table};
use crate::readiness::{self, Limit};
use crate::setup;
use crate::sys::buffers::{Cursor, Source};
use crate::sys::clock::{self, Instant};
use crate::sys::fd::Fd;
use crate::sys::{Errno, Result, net};
use crate::wire::Reason;

const MOST_PARTS: usize = libc::UIO_MAXIOV as usize;

/// # Safety
/// `parts` is null, or lists `count` buffers that stay valid for the call.
unsafe fn buffers<'a, Access: Clone>(parts: *const iovec, count: usize, too_many: i32) -> Result<Cursor<'a, Access>> {
    match count {
        // SAFETY: there is no part.
        0 => unsafe { Cursor::from_parts(&[]) },
        _ if count > MOST_PARTS => Err(Errno(too_many)),
        _ if parts.is_null() => Err(Errno::FAULT),
        // SAFETY: the caller's promise.
        _ => unsafe { Cursor::from_parts(std::slice::from_raw_parts(parts, count)) },
    }
}

/// readv or writev, as `transfer` says.
///
/// # Safety
/// `parts` is null, or lists `count` buffers that stay valid for the call.
#[inline]
pub unsafe fn vectored<Access: Clone>(
    parts: *const iovec,
    count: i32,
    transfer: impl FnOnce(&mut Cursor<Access>) -> Result<usize>,
) -> Result<usize> {
    // SAFETY: the caller's promise.
    let mut buffers = unsafe { buffers(parts, count as usize, libc::EINVAL) }?;
    if buffers.remaining() == 0 { Ok(0) } else { transfer(&mut buffers) }
}

/// Lets the sockets in a message's SCM_RIGHTS escape.
///
/// # Safety
/// The message's control data is readable.
pub(super) unsafe fn let_descriptors_escape(message: &msghdr) {
    // SAFETY: the caller's promise.
    unsafe { each_descriptor(message, |fd| escape::escape(fd, Reason::Passed)) }
}

/// # Safety
/// The message's control data is readable.
unsafe fn each_descriptor(message: &msghdr, mut visit: impl FnMut(Fd)) {
    if message.msg_control.is_null() {
        return;
    }
    // SAFETY: the caller's promise. The kernel refuses a header whose length passes the end, and so does this.
    unsafe {
        let end = message.msg_control as usize + message.msg_controllen;
        let mut header = libc::CMSG_FIRSTHDR(message);
        while let Some(control) = header.as_ref().filter(|control| control.cmsg_len <= end - header as usize) {
            if (control.cmsg_level, control.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let count = control.cmsg_len.saturating_sub(size_of::<libc::cmsghdr>()) / size_of::<Fd>();
                for index in 0..count {
                    visit(libc::CMSG_DATA(header).cast::<Fd>().add(index).read_unaligned());
                }
            }
            header = libc::CMSG_NXTHDR(message, header);
        }
    }
}

/// # Safety
/// All that the message points to is readable.
pub unsafe fn send_message(fd: Fd, message: &msghdr, flags: i32, mut real: impl Real) -> Result<usize> {
    if !table::is_tracked(fd) {
        let mut gifts = Gifts::new(Way::Pass);
        // SAFETY: the caller's promise.
        unsafe { each_descriptor(message, |fd| gifts.add_descriptor(fd)) };
        return real().inspect_err(|_| gifts.take_back());
    } else if message.msg_controllen != 0 {
        escape::pin_for(fd, "a control message in sendmsg");
    }
    // SAFETY: the caller's promise.
    send(fd, &unsafe { buffers(message.msg_iov, message.msg_iovlen, libc::EMSGSIZE) }?, flags, real)
}

/// # Safety
/// The message, and all that it points to, is writable.
pub unsafe fn receive_message(fd: Fd, message: *mut msghdr, flags: i32, mut real: impl Real) -> Result<usize> {
    if !super::concerns(fd) {
        // SAFETY: the kernel has just filled the message in.
        return real()
            .inspect(|_| unsafe { each_descriptor(&*message, |passed| inheritance::receive(fd, passed, flags)) });
    }
    // SAFETY: the caller's promise.
    let mut into = unsafe { buffers((*message).msg_iov, (*message).msg_iovlen, libc::EMSGSIZE) }?;
    receive_from(fd, &mut into, flags, real, || {
        // SAFETY: the caller's promise.
        let message = unsafe { &mut *message };
        let room = std::mem::take(&mut message.msg_controllen);
        message.msg_flags = flags & libc::MSG_CMSG_CLOEXEC;
        if let Some(unread) = table::lock(fd).and_then(|locked| locked.update(Connection::unread_to_tell)) {
            // SAFETY: the caller's promise.
            unsafe { tell_unread(message, room, unread) };
        }
        if !message.msg_name.is_null() {
            message.msg_namelen = 0;
        }
    })
}

/// Adds the control message of TCP_INQ, and cuts it short as the kernel would.
///
/// # Safety
/// The control buffer is null, or has `room` bytes.
unsafe fn tell_unread(message: &mut msghdr, room: usize, unread: i32) {
    #[repr(C)]
    struct Control(libc::cmsghdr, i32);
    const LEN: usize = size_of::<libc::cmsghdr>() + size_of::<i32>();
    let room = if message.msg_control.is_null() || room < size_of::<libc::cmsghdr>() { 0 } else { room };
    let header = libc::cmsghdr { cmsg_len: LEN.min(room), cmsg_level: libc::SOL_TCP, cmsg_type: libc::TCP_CM_INQ };
    message.msg_flags |= if room < LEN { libc::MSG_CTRUNC } else { 0 };
    message.msg_controllen = size_of::<Control>().min(room);
    if room != 0 {
        // SAFETY: the caller's promise.
        unsafe { message.msg_control.copy_from(std::ptr::from_ref(&Control(header, unread)).cast(), LEN.min(room)) };
    }
}

/// The result of a call on several messages: an error counts only if it came first.
fn conclude(done: usize, error: Errno) -> Result<usize> {
    if done == 0 { Err(error) } else { Ok(done) }
}

/// # Safety
/// As for [`send_message`], for each message.
pub unsafe fn send_messages(fd: Fd, messages: &mut [mmsghdr], flags: i32, mut real: impl Real) -> Result<usize> {
    if !readiness::concerns(fd) {
        // SAFETY: the caller's promise.
        messages.iter().for_each(|message| unsafe { let_descriptors_escape(&message.msg_hdr) });
        return real();
    }
    for (done, mmsghdr { msg_hdr: message, msg_len }) in messages.iter_mut().take(MOST_PARTS).enumerate() {
        // SAFETY: the caller's promise.
        let (sent, whole) = unsafe {
            let sent = send_message(fd, message, flags, || net::send_message(fd, message, flags));
            (sent, buffers(message.msg_iov, message.msg_iovlen, 0).map(|from: Source| from.remaining()))
        };
        match sent {
            Ok(count) => *msg_len = count as u32,
            Err(error) => return conclude(done, error),
        }
        if sent != whole {
            return Ok(done + 1);
        }
    }
    Ok(messages.len().min(MOST_PARTS))
}

/// As in the kernel, the time-out is looked at only after each message.
///
/// # Safety
/// As for [`receive_message`], for each message.
pub unsafe fn receive_messages(
    fd: Fd,
    messages: &mut [mmsghdr],
    flags: i32,
    mut timeout: Option<&mut libc::timespec>,
    mut real: impl Real,
) -> Result<usize> {
    if !readiness::concerns(fd) {
        return real();
    }
    let deadline = Limit::from_timespec(timeout.as_deref())?.0.map(|limit| Instant::now() + limit);
    for (done, entry) in messages.iter_mut().enumerate() {
        let hurried = done != 0 && flags & libc::MSG_WAITFORONE != 0;
        let flags = flags & !libc::MSG_WAITFORONE | if hurried { libc::MSG_DONTWAIT } else { 0 };
        let message = &raw mut entry.msg_hdr;
        // SAFETY: the caller's promise.
        match unsafe { receive_message(fd, message, flags, || net::receive_message(fd, message, flags)) } {
            Ok(count) => entry.msg_len = count as u32,
            Err(error) => {
                if done != 0 {
                    keep_error(fd, error);
                }
                return conclude(done, error);
            }
        }
        if let (Some(timeout), Some(left)) = (&mut timeout, deadline.map(Instant::remaining)) {
            **timeout = clock::timespec(left);
            if left.is_zero() {
                return Ok(done + 1);
            }
        }
    }
    Ok(messages.len())
}

/// Whether the library serves a preadv2 or pwritev2 with these flags. Otherwise the kernel refuses it.
pub fn serves_flags(flags: i32) -> bool {
    setup::is_confined() || net::takes_io_flags(flags)
}

/// What the flags of preadv2 and pwritev2 mean to a socket.
pub fn message_flags(flags: i32) -> i32 {
    const RWF_NOSIGNAL: i32 = 0x100;
    let when = |flag: i32, meaning: i32| if flags & flag != 0 { meaning } else { 0 };
    when(libc::RWF_NOWAIT, libc::MSG_DONTWAIT) | when(RWF_NOSIGNAL, libc::MSG_NOSIGNAL)
}
