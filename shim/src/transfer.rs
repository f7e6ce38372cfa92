//! The read, write, send and recv families.

use std::ffi::c_void;

use libc::{SYS_read, SYS_write, iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t, timespec};
use sidelane_core::process::cancel;
use sidelane_core::socket::{self, Real, concerns, message_flags, on_private, vectored};
use sidelane_core::sys::buffers::{Cursor, Sink};
use sidelane_core::sys::fd::Fd;
use sidelane_core::sys::{Result, fault};

use crate::hook::{Argument, Returned};

#[inline]
unsafe fn bytes<'a, Access>(start: *const c_void, len: usize) -> Cursor<'a, Access> {
    Cursor::from_raw(start.cast_mut().cast(), len)
}

#[inline]
unsafe fn read_into(fd: Fd, start: *mut c_void, len: usize, real: impl Real) -> Result<usize> {
    on_private(SYS_read, [fd.index(), start as usize, len])
        .unwrap_or_else(|| socket::receive(fd, &mut bytes(start, len), 0, real))
}

/// A connected TCP socket gives no address.
#[inline]
unsafe fn receive_from(
    fd: Fd,
    mut into: Sink,
    flags: i32,
    (address, address_len): (*mut sockaddr, *mut socklen_t),
    real: impl Real,
) -> Result<usize> {
    let no_address = || if address.is_null() { Ok(()) } else { fault::write(address_len, 0) };
    socket::receive_from(fd, &mut into, flags, real, no_address)
}

/// On other descriptors only control data matters. The kernel refuses a header that cannot be read.
#[inline]
unsafe fn message_concerns(fd: Fd, message: *const msghdr) -> bool {
    fault::check_readable(message, 1).is_ok() && (concerns(fd) || (*message).msg_controllen != 0)
}

/// libc's sendfile is no cancellation point, so only asynchronous cancellation can end it.
unsafe fn cancellable_sendfile(to: Fd, from: Fd, offset: *mut off_t, count: usize) -> Result<usize> {
    let sendfile = sidelane_core::next!(sendfile(Fd, Fd, *mut off_t, usize) -> isize);
    let [to, from] = [to, from].map(Argument::vetted);
    cancel::as_asked(move || sendfile(to, from, offset, count)).to_result()
}

hooks! {
    fn read | __read(fd: Fd, start: *mut c_void, len: usize) -> isize, if concerns(fd) && len != 0
        => |real| read_into(fd, start, len, real);
    fn __read_chk(fd: Fd, start: *mut c_void, len: usize, room: usize) -> isize, if concerns(fd) && (1..=room).contains(&len)
        => |real| read_into(fd, start, len, real);
    fn recv(fd: Fd, start: *mut c_void, len: usize, flags: i32) -> isize, if concerns(fd)
        => |real| socket::receive(fd, &mut bytes(start, len), flags, real);
    fn __recv_chk(fd: Fd, start: *mut c_void, len: usize, room: usize, flags: i32) -> isize, if concerns(fd) && len <= room
        => |real| socket::receive(fd, &mut bytes(start, len), flags, real);
    fn recvfrom(fd: Fd, start: *mut c_void, len: usize, flags: i32, from: *mut sockaddr, from_len: *mut socklen_t)
        -> isize, if concerns(fd)
        => |real| receive_from(fd, bytes(start, len), flags, (from, from_len), real);
    fn __recvfrom_chk(
        fd: Fd, start: *mut c_void, len: usize, room: usize, flags: i32, from: *mut sockaddr, from_len: *mut socklen_t,
    ) -> isize, if concerns(fd) && len <= room
        => |real| receive_from(fd, bytes(start, len), flags, (from, from_len), real);
    fn readv(fd: Fd, parts: *const iovec, count: i32) -> isize, if concerns(fd)
        => |real| vectored(parts, count, |into| socket::receive(fd, into, 0, real));
    fn preadv2 | preadv64v2(fd: Fd, parts: *const iovec, count: i32, offset: off_t, flags: i32)
        -> isize, if concerns(fd) && offset == -1 && socket::serves_flags(flags)
        => |real| vectored(parts, count, |into| socket::receive(fd, into, message_flags(flags), real));
    fn recvmsg(fd: Fd, message: *mut msghdr, flags: i32)
        -> isize, if message_concerns(fd, message)
        => |real| socket::receive_message(fd, message, flags, real);
    fn recvmmsg(fd: Fd, messages: *mut mmsghdr, count: u32, flags: i32, timeout: *mut timespec)
        -> i32, if concerns(fd) && !messages.is_null()
        => |real| socket::receive_messages(fd, (messages, count), flags, timeout, real);

    fn write | __write(fd: Fd, start: *const c_void, len: usize) -> isize, if concerns(fd)
        => |real| on_private(SYS_write, [fd.index(), start as usize, len])
            .unwrap_or_else(|| socket::send(fd, &bytes(start, len), 0, real));
    fn send | __send(fd: Fd, start: *const c_void, len: usize, flags: i32) -> isize, if concerns(fd)
        => |real| socket::send(fd, &bytes(start, len), flags, real);
    fn sendto(fd: Fd, start: *const c_void, len: usize, flags: i32, to: *const sockaddr, to_len: socklen_t)
        -> isize, if concerns(fd) && socket::check_name(to, to_len).is_ok()
        => |real| socket::send(fd, &bytes(start, len), flags, real);
    fn writev(fd: Fd, parts: *const iovec, count: i32) -> isize, if concerns(fd)
        => |real| vectored(parts, count, |from| socket::send(fd, from, 0, real));
    fn pwritev2 | pwritev64v2(fd: Fd, parts: *const iovec, count: i32, offset: off_t, flags: i32)
        -> isize, if concerns(fd) && offset == -1 && socket::serves_flags(flags)
        => |real| vectored(parts, count, |from| socket::send(fd, from, message_flags(flags), real));
    fn sendmsg(fd: Fd, message: *const msghdr, flags: i32)
        -> isize, if message_concerns(fd, message)
        => |real| socket::send_message(fd, &*message, flags, real);
    fn sendmmsg | __sendmmsg(fd: Fd, messages: *mut mmsghdr, count: u32, flags: i32) -> i32, if !messages.is_null()
        => |real| socket::send_messages(fd, (messages, count), flags, real);
    fn sendfile | sendfile64(to: Fd, from: Fd, offset: *mut off_t, count: usize)
        -> isize, if concerns(to) || concerns(from)
        => |mut real| socket::sendfile(to, from, offset, count, || match cancel::may_be_asynchronous() {
            true => cancellable_sendfile(to, from, offset, count),
            false => real(),
        });
    fn splice(from: Fd, from_offset: *mut i64, to: Fd, to_offset: *mut i64, len: usize, flags: u32)
        -> isize, if (concerns(from) || concerns(to)) && from_offset.is_null() && to_offset.is_null()
        => |real| socket::splice(from, to, len, flags, real);
}
