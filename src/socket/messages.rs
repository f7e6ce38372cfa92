//! The calls that take lists of buffers: the vectored and the message forms.

#![allow(unsafe_code, reason = "reads the program's message headers")]

use libc::{iovec, mmsghdr, msghdr};

use super::blocking::keep_error;
use super::descriptors::make_room;
use super::gifts::Gifts;
use super::{Real, escape, inheritance, receive_from, send};
use crate::connection::Way;
use crate::connection::table;
use crate::readiness::{self, Limit};
use crate::setup;
use crate::sys::buffers::{Cursor, Source};
use crate::sys::clock::{self, Instant};
use crate::sys::fd::Fd;
use crate::sys::{Errno, Result, fault, net};
use crate::wire::Reason;

const MOST_PARTS: usize = libc::UIO_MAXIOV as usize;

/// # Safety
/// The list of `count` buffers, and the buffers, are lent for the call. Any address may be bad.
unsafe fn buffers<'a, Access>(parts: *const iovec, count: usize, too_many: i32) -> Result<Cursor<'a, Access>> {
    match count {
        // SAFETY: there is no part.
        0 => unsafe { Cursor::from_parts(&[]) },
        _ if count > MOST_PARTS => Err(Errno(too_many)),
        _ if fault::check_readable(parts, count).is_err() => Err(Errno::FAULT),
        // SAFETY: the list has just been found readable.
        _ => unsafe { Cursor::from_parts(std::slice::from_raw_parts(parts, count)) },
    }
}

/// readv or writev, as `transfer` says.
///
/// # Safety
/// The list of `count` buffers, and the buffers, are lent for the call. Any address may be bad.
#[inline]
pub unsafe fn vectored<Access>(
    parts: *const iovec,
    count: i32,
    transfer: impl FnOnce(&mut Cursor<Access>) -> Result<usize>,
) -> Result<usize> {
    // SAFETY: the list and its buffers are lent for as long as `transfer` runs, and the cursor does not outlive that.
    let mut buffers = unsafe { buffers(parts, count as usize, libc::EINVAL) }?;
    if buffers.remaining() == 0 { Ok(0) } else { transfer(&mut buffers) }
}

/// A connected socket ignores the address in a send, but the kernel reads it all the same.
#[inline]
pub fn check_name(name: *const libc::sockaddr, len: libc::socklen_t) -> Result<()> {
    let len = (len as usize).min(size_of::<libc::sockaddr_storage>());
    if name.is_null() { Ok(()) } else { fault::check_readable(name.cast::<u8>(), len) }
}

/// Lets the sockets in a message's SCM_RIGHTS escape.
///
/// # Safety
/// Nothing changes the message's control data meanwhile.
pub(super) unsafe fn let_descriptors_escape(message: &msghdr) {
    // SAFETY: the control data stays as it is while it is walked.
    unsafe { each_descriptor(message, |fd| escape::escape(fd, Reason::Passed)) }
}

/// # Safety
/// Nothing changes the message's control data meanwhile.
unsafe fn each_descriptor(message: &msghdr, mut visit: impl FnMut(Fd)) {
    if fault::check_readable(message.msg_control.cast::<u8>(), message.msg_controllen).is_err() {
        return;
    }
    // SAFETY: the data is readable. The kernel refuses a header whose length passes the end, and so does this.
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
/// All that the message points to is lent for the call. Any address may be bad.
pub unsafe fn send_message(fd: Fd, message: &msghdr, flags: i32, mut real: impl Real) -> Result<usize> {
    if !table::is_tracked(fd) {
        let mut gifts = Gifts::new(Way::Pass);
        // SAFETY: the control data is lent for the call, so it stays as it is while it is walked.
        unsafe { each_descriptor(message, |fd| gifts.add_descriptor(fd)) };
        return real().inspect_err(|_| gifts.take_back());
    }
    check_name(message.msg_name.cast(), message.msg_namelen)?;
    if message.msg_controllen != 0 {
        escape::pin_for(fd, "a control message in sendmsg");
    }
    // SAFETY: the message's buffers are lent for the call, and the cursor does not outlive it.
    send(fd, &unsafe { buffers(message.msg_iov, message.msg_iovlen, libc::EMSGSIZE) }?, flags, real)
}

/// # Safety
/// The message is readable. It, and all that it points to, is given for the call to write to.
pub unsafe fn receive_message(fd: Fd, message: *mut msghdr, flags: i32, mut real: impl Real) -> Result<usize> {
    if !super::concerns(fd) {
        // SAFETY: the caller has checked the header.
        make_room(unsafe { (*message).msg_controllen } / size_of::<Fd>());
        // SAFETY: the kernel has just filled the message in.
        return real()
            .inspect(|_| unsafe { each_descriptor(&*message, |passed| inheritance::receive(fd, passed, flags)) });
    }
    // SAFETY: the header is readable, and its buffers are the call's to write to.
    let mut into = unsafe { buffers((*message).msg_iov, (*message).msg_iovlen, libc::EMSGSIZE) }?;
    receive_from(fd, &mut into, flags, real, || {
        // SAFETY: it is the call's own, and is used only once it has been found writable.
        let message = unsafe { fault::check_writable(message, 1).map(|()| &mut *message) }?;
        let room = std::mem::take(&mut message.msg_controllen);
        message.msg_flags = flags & libc::MSG_CMSG_CLOEXEC;
        if let Some(unread) = table::lock(fd).and_then(|locked| {
            let is_active = locked.is_active();
            locked.update(|connection| connection.io.unread_to_tell(is_active))
        }) {
            // SAFETY: the control buffer is the call's to write to, and had `room` bytes.
            unsafe { tell_unread(message, room, unread) };
        }
        if !message.msg_name.is_null() {
            message.msg_namelen = 0;
        }
        Ok(())
    })
}

/// Adds the control message of TCP_INQ, and cuts it short as the kernel would.
///
/// # Safety
/// The control buffer is null, or has `room` bytes for the call to write to.
unsafe fn tell_unread(message: &mut msghdr, room: usize, unread: i32) {
    #[repr(C)]
    struct Control(libc::cmsghdr, i32);
    const LEN: usize = size_of::<libc::cmsghdr>() + size_of::<i32>();
    let room = if message.msg_control.is_null() || room < size_of::<libc::cmsghdr>() { 0 } else { room };
    let header = libc::cmsghdr { cmsg_len: LEN.min(room), cmsg_level: libc::SOL_TCP, cmsg_type: libc::TCP_CM_INQ };
    message.msg_flags |= if room < LEN { libc::MSG_CTRUNC } else { 0 };
    // As in the kernel, a bad buffer only goes without the message.
    // SAFETY: the bytes are within the room.
    if room != 0 && unsafe { fault::check_writable(message.msg_control.cast::<u8>(), LEN.min(room)) }.is_ok() {
        message.msg_controllen = size_of::<Control>().min(room);
        // SAFETY: they have just been found writable.
        unsafe { message.msg_control.copy_from(std::ptr::from_ref(&Control(header, unread)).cast(), LEN.min(room)) };
    }
}

/// The result of a call on several messages: an error counts only if it came first.
fn conclude(done: usize, error: Errno) -> Result<usize> {
    if done == 0 { Err(error) } else { Ok(done) }
}

/// # Safety
/// As for [`send_message`], for each message.
pub unsafe fn send_messages(
    fd: Fd,
    (messages, count): (*mut mmsghdr, u32),
    flags: i32,
    mut real: impl Real,
) -> Result<usize> {
    let count = MOST_PARTS.min(count as usize);
    // SAFETY: a header is all integers and raw pointers.
    let header = |index| unsafe { fault::read(messages.wrapping_add(index).cast::<msghdr>()) };
    if !readiness::concerns(fd) {
        // SAFETY: the control data is lent for the call.
        (0..count)
            .map_while(|index| header(index).ok())
            .for_each(|message| unsafe { let_descriptors_escape(&message) });
        return real();
    }
    for done in 0..count {
        // SAFETY: the buffers are lent for the call, and `msg_len` is given for the result.
        let is_whole = header(done).and_then(|message| unsafe {
            let sent = send_message(fd, &message, flags, || net::send_message(fd, &message, flags))?;
            fault::write(&raw mut (*messages.add(done)).msg_len, sent as u32)?;
            Ok(buffers(message.msg_iov, message.msg_iovlen, 0).is_ok_and(|from: Source| from.remaining() == sent))
        });
        match is_whole {
            Ok(true) => {}
            Ok(false) => return Ok(done + 1),
            Err(error) => return conclude(done, error),
        }
    }
    Ok(count)
}

/// As in the kernel, the time-out is looked at only after each message.
///
/// # Safety
/// As for [`receive_message`], for each message.
pub unsafe fn receive_messages(
    fd: Fd,
    (messages, count): (*mut mmsghdr, u32),
    flags: i32,
    timeout: *mut libc::timespec,
    mut real: impl Real,
) -> Result<usize> {
    if !readiness::concerns(fd) {
        return real();
    }
    // SAFETY: a time is two integers.
    let limit = (!timeout.is_null()).then(|| unsafe { fault::read(timeout) }).transpose()?;
    let deadline = Limit::from_timespec(limit.as_ref())?.0.map(|limit| Instant::now() + limit);
    for done in 0..count as usize {
        let hurried = done != 0 && flags & libc::MSG_WAITFORONE != 0;
        let flags = flags & !libc::MSG_WAITFORONE | if hurried { libc::MSG_DONTWAIT } else { 0 };
        let entry = messages.wrapping_add(done);
        // SAFETY: the entry is readable, and it and its buffers are given for the call to write to.
        let received = fault::check_readable(entry, 1).and_then(|()| unsafe {
            let message = &raw mut (*entry).msg_hdr;
            let len = receive_message(fd, message, flags, || net::receive_message(fd, message, flags))?;
            fault::write(&raw mut (*entry).msg_len, len as u32)
        });
        if let Err(error) = received {
            if done != 0 {
                keep_error(fd, error);
            }
            return conclude(done, error);
        }
        if let Some(left) = deadline.map(Instant::remaining) {
            // SAFETY: the call leaves the time that is left there.
            unsafe { fault::write(timeout, clock::timespec(left)) }?;
            if left.is_zero() {
                return Ok(done + 1);
            }
        }
    }
    Ok(count as usize)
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
