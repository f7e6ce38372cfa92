//! Sends that fit the room, for splice and sendfile. Bytes that splice has taken out of a pipe cannot be given back.

#![allow(unsafe_code, reason = "sends from a buffer that is not lent")]

use libc::{IPPROTO_TCP, SOL_SOCKET, TCP_NOTSENT_LOWAT};

use super::Connection;
use crate::lane::{Caller, ShortWrite};
use crate::stream::Sender;
use crate::sys::buffers::Source;
use crate::sys::poll::Events;
use crate::sys::{Result, net};

impl Connection {
    /// What [`Connection::send_into_room`] takes, if the lock is kept until then. Zero if the socket is not writable.
    pub fn sure_room(&mut self) -> usize {
        if !self.poll(Events::OUT).contains(Events::OUT) {
            return 0;
        }
        match self.stream.sure_room() {
            0 => self.room_in_kernel().max(1),
            room => room,
        }
    }

    /// See [`crate::stream::Stream::room_on_lane`].
    pub fn room_on_lane(&mut self) -> Option<usize> {
        self.stream.room_on_lane()
    }

    /// Sends all of a short message in the fewest steps, or does nothing. Returns whether it has.
    pub fn send_if_short(&mut self, bytes: &[u8]) -> bool {
        let write = self.send_short(&Source::new(bytes));
        if write == ShortWrite::Last {
            self.advance();
        }
        write != ShortWrite::NotTried
    }

    /// Half of the free send buffer. The kernel charges its own overhead to that too.
    fn room_in_kernel(&self) -> usize {
        let Ok(memory) = net::option::<[u8; 36]>(self.tcp.fd(), SOL_SOCKET, libc::SO_MEMINFO) else { return 0 };
        let field = |index: i32| u32::from_ne_bytes(memory.as_chunks().0[index as usize]) as usize;
        field(libc::SK_MEMINFO_SNDBUF).saturating_sub(field(libc::SK_MEMINFO_WMEM_QUEUED)) / 2
    }

    /// Copies `bytes` into the stream. It falls short of the sure room only if memory is short.
    pub fn send_into_room(&mut self, bytes: &[u8]) -> Result<usize> {
        let sent = self.copy(bytes)?;
        if sent == bytes.len() || !self.stream.delegated().contains(Events::OUT) {
            return Ok(sent);
        }
        // The limit on unsent bytes may come from a sysctl, so the room could not allow for it.
        let socket = self.tcp.fd();
        let limit: i32 = net::option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT)?;
        let _ = net::set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, i32::MAX);
        let more = self.copy(&bytes[sent..]);
        let _ = net::set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, limit);
        Ok(sent + more?)
    }

    fn copy(&mut self, bytes: &[u8]) -> Result<usize> {
        let mut sender = Sender::default();
        sender.cut_short();
        // SAFETY: a sender that is cut short lends nothing.
        Ok(unsafe { self.try_send(&mut sender, &Source::new(bytes), 0, Caller::NonBlocking) }?.count)
    }
}
