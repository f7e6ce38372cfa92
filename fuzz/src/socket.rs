//! A TCP socket in memory.

use sidelane_core::lane::Leftover;
use sidelane_core::stream::{Kernel, TcpState};
use sidelane_core::sys::buffers::{Sink, Source};
use sidelane_core::sys::clock::Instant;
use sidelane_core::sys::poll::Events;
use sidelane_core::sys::{Errno, Result};
use sidelane_core::wire::Nonce;

use crate::PAYLOAD;

#[derive(Default)]
pub struct Socket {
    pub now: Instant,
    /// How many more bytes a send may take.
    pub room: usize,
    pub has_fin: bool,
    /// All that the peer has sent.
    pub arrived: u64,
    /// What the stream has read since it last threw a seal away.
    pub read_since_seal: usize,
    pub is_reset_by_us: bool,
    unread: Vec<u8>,
    pub written: u64,
    error: Option<Errno>,
    is_reset: bool,
    is_shut: bool,
}

impl Socket {
    pub fn deliver(&mut self, bytes: &[u8]) {
        if !self.has_fin && !self.is_reset {
            self.unread.extend_from_slice(bytes);
            self.arrived += bytes.len() as u64;
        }
    }

    pub fn deliver_reset(&mut self) {
        if !std::mem::replace(&mut self.is_reset, true) {
            self.error = Some(if self.has_fin { Errno::PIPE } else { Errno::CONNRESET });
        }
    }
}

impl Kernel for Socket {
    fn now(&mut self) -> Instant {
        self.now
    }

    fn reluctance(&mut self) -> u32 {
        1
    }

    fn nonce(&mut self) -> Option<Nonce> {
        Some([0xaa; 16])
    }

    fn send(&mut self, from: &mut Source, _: i32) -> Result<usize> {
        if self.is_reset || self.is_shut {
            return Err(self.error.take().unwrap_or(Errno::PIPE));
        } else if self.room == 0 && from.remaining() != 0 {
            return Err(Errno::AGAIN);
        }
        let count = from.append_to(&mut Vec::new(), self.room);
        self.room -= count;
        self.written += count as u64;
        Ok(count)
    }

    fn receive(&mut self, into: &mut Sink, flags: i32) -> Result<usize> {
        if self.unread.is_empty() {
            return match self.error.take_if(|_| !self.has_fin) {
                Some(error) => Err(error),
                None if self.has_fin || self.is_reset => Ok(0),
                None => Err(Errno::AGAIN),
            };
        }
        let discards = into.piece().is_empty();
        let count = into.fill(&self.unread);
        if flags & libc::MSG_PEEK == 0 {
            self.unread.drain(..count);
            self.read_since_seal = if discards { 0 } else { self.read_since_seal + count };
        }
        Ok(count)
    }

    fn shutdown(&mut self, how: i32) -> Result<()> {
        self.is_shut |= how != libc::SHUT_RD;
        if self.is_reset { Err(Errno(libc::ENOTCONN)) } else { Ok(()) }
    }

    fn poll(&mut self, events: Events) -> Events {
        let when = |is_so: bool, events: Events| events.when(is_so);
        let ready = when(!self.unread.is_empty(), Events::IN)
            | when(self.has_fin, Events::IN | Events::RDHUP)
            | when(self.room != 0 || self.is_shut, Events::OUT)
            | when(self.is_reset, Events::IN | Events::RDHUP | Events::OUT | Events::HUP)
            | when(self.error.is_some(), Events::ERR);
        ready & (events | Events::ERR | Events::HUP)
    }

    fn state(&mut self) -> TcpState {
        if self.has_fin || self.is_reset || self.is_shut { TcpState::Ending } else { TcpState::Open }
    }

    fn arrived(&mut self) -> u64 {
        self.arrived + u64::from(self.has_fin)
    }

    fn unread(&mut self) -> usize {
        self.unread.len()
    }

    fn written(&mut self) -> Option<u64> {
        Some(self.written)
    }

    fn unacknowledged(&mut self) -> usize {
        0
    }

    fn push(&mut self) {}

    fn overfill(&mut self, from: &mut Source, _: bool) -> Result<usize> {
        self.send(from, 0)
    }

    fn refill(&mut self, leftover: &Leftover, is_whole: bool) {
        let mut bytes = vec![0; leftover.len()];
        leftover.peek(&mut Sink::new(&mut bytes));
        assert!(bytes.iter().all(|&byte| byte == PAYLOAD));
        self.unread.splice(..0, bytes);
        if !is_whole {
            self.deliver_reset();
        }
    }

    fn set_indispensable(&mut self, _: bool) {}

    fn set_owed(&mut self, _: Option<u64>) {}

    fn set_abortive(&mut self, _: bool) {}

    fn program_aborts(&mut self) -> bool {
        false
    }

    fn clear_error(&mut self) {
        self.error = None;
    }

    fn reset(&mut self) {
        self.is_reset = true;
        self.is_reset_by_us = true;
        self.error = None;
        self.unread.clear();
    }
}
