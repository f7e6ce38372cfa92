//! Takes a connection off its lane: for a while, for good, or for code that knows nothing of the library.

use super::Connection;
use crate::stream::Handover;
use crate::sys::fd::TransientFd;
use crate::sys::{Errno, Result, allocator, fd, net};
use crate::wire::Reason;

impl Connection {
    /// Starts to move the stream to TCP.
    pub fn hand_back(&mut self, reason: Reason) {
        if self.is_managed() && self.is_ours() {
            self.stream.hand_back(&mut self.tcp, reason);
        }
    }

    /// Lets the lane go now, as if it had failed. The stream goes on by TCP.
    pub fn drop_lane(&mut self) {
        self.stream.handle_lane_down(&mut self.tcp);
    }

    /// Hands back. Gives the stream's handover once the kernel socket has all that the library owes it, and that must
    /// then go to [`Connection::resume`], [`Connection::pin`] or [`Connection::escape`].
    pub fn try_release(&mut self, reason: Reason) -> Option<Handover> {
        if self.stream.lacks_required_lane() && reason != Reason::Quiesced {
            self.engage();
        }
        self.stream.release(&mut self.tcp, reason);
        self.stream.is_settled().then(|| {
            self.news.force();
            self.stream.pack(&mut self.tcp)
        })
    }

    /// Goes on as before the release, and may get another lane.
    pub fn resume(&mut self, handover: Handover) {
        self.stream.unpack(handover);
    }

    /// Stays on TCP for good. The program goes on using the socket through the hooks.
    pub fn pin(&mut self, handover: Handover, reason: Reason) {
        let reason = handover.pinned.unwrap_or(reason);
        self.stream.unpack(handover);
        self.stream.pin(reason);
    }

    /// Makes the descriptors work without the hooks.
    pub fn escape(&mut self, mut handover: Handover, reason: Reason) {
        self.stream.pin(handover.pinned.unwrap_or(reason));
        self.descriptors.note_escape();
        if handover.is_only_counts() {
            return;
        }
        let mut block = [0; 4096];
        while !handover.ended
            && let Ok(count @ 1..) = net::receive(self.tcp.fd(), &mut block)
        {
            match allocator::make_room(&mut handover.leftover, count) {
                true => handover.leftover.extend_from_slice(&block[..count]),
                false => handover.note_loss(),
            }
        }
        match stand_in(&handover, fd::is_nonblocking(self.tcp.fd())) {
            Ok(socket) => self.replace_socket(socket.get()),
            // The new user must not take a stream that lacks bytes for a whole one.
            Err(_) => net::disconnect(self.tcp.fd()),
        }
    }
}

/// A socket that gives the handover's bytes, and then its end or a reset. The peer is gone, so nothing else could.
fn stand_in(handover: &Handover, is_nonblocking: bool) -> Result<TransientFd> {
    let ([reader, writer], bytes) = (net::unix_pair()?, &handover.leftover);
    let wanted = (bytes.len() + (64 << 10)) as i32;
    if net::set_option(writer.get(), libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, wanted).is_err() {
        let _ = net::set_option(writer.get(), libc::SOL_SOCKET, libc::SO_SNDBUF, wanted);
    }
    let is_whole = bytes.is_empty() || net::send(writer.get(), bytes) == Ok(bytes.len());
    if !is_whole || handover.error.is_some_and(|error| error != Errno::PIPE) {
        // A unix socket that closes with bytes unread resets its peer.
        let _ = net::send(reader.get(), &[0]);
    }
    let _ = fd::set_nonblocking(reader.get(), is_nonblocking);
    Ok(reader)
}
