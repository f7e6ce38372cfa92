//! The library's own passing of descriptors over unix sockets. No call blocks.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::cmsg_space;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
};

use super::Result;
use super::fd::{Fd, TransientFd};
use super::net::AT_ONCE;
use super::transient::TransientNumbers;

/// The most descriptors in one message.
const MOST: usize = 2;

pub fn send<const N: usize>(socket: Fd, bytes: &[u8], fds: [Fd; N]) -> Result<usize> {
    const { assert!(N <= MOST) };
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MOST))];
    let fds = fds.each_ref().map(Fd::as_fd);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    Ok(net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, AT_ONCE)?)
}

/// Receives what [`send`] sent. A message that does not fill `bytes` or has other descriptors, and the end of the stream,
/// give `None`.
pub fn receive<const N: usize>(socket: Fd, bytes: &mut [u8]) -> Result<Option<[TransientFd; N]>> {
    let _numbers = TransientNumbers::begin();
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MOST))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let len = bytes.len();
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let count = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?.bytes;
    let mut found = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(fds) = message {
            found.extend(fds.map(|fd| TransientFd::new(fd, TransientNumbers::begin())));
        }
    }
    Ok(found.try_into().ok().filter(|_| count == len))
}
