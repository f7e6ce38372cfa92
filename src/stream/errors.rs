//! The connection's error, which the program must see when and as often as on TCP.

use super::{Kernel, Stream};
use crate::sys::buffers::Sink;
use crate::sys::poll::Events;
use crate::sys::{Errno, Result};
use crate::wire::Flags;

#[derive(Default)]
pub(super) struct Errors {
    /// An error that the program has yet to see.
    pub pending: Option<Errno>,
    /// Whether the program has seen ECONNRESET, which a connection gives once.
    pub has_shown_reset: bool,
    /// The offset on TCP at which this end's seal ends, while the peer may die before it has read that.
    pub unread_seal: Option<u64>,
    /// There was no memory for bytes from the lane. The connection is reset before TCP gets any more.
    pub lacks_memory: bool,
}

impl Stream {
    /// A peer that dies with a seal unread sends a reset, where TCP alone would have sent a FIN.
    pub(super) fn follow_unread_seal(&mut self, kernel: &mut dyn Kernel) {
        let Some(end) = self.errors.unread_seal else { return };
        self.update_peer_status();
        let is_waiting = self.lane.is_some() || self.peer_flags().contains(Flags::DOWN);
        let is_moot =
            end != self.tcp.written || self.peer_flags().intersects(Flags::LIVE | Flags::LEFT | Flags::SHARED);
        if is_moot || !is_waiting || kernel.has(Events::RDHUP) {
            if !is_moot && self.has_drawn_reset(kernel) {
                kernel.clear_error();
            }
            self.errors.unread_seal = None;
            self.revise();
        }
    }

    /// Whether a reset now would come of the seal alone, and has cost no byte.
    fn has_drawn_reset(&mut self, kernel: &mut dyn Kernel) -> bool {
        self.update_peer_status();
        let Some(exchange) = self.exchange.as_ref().filter(|_| self.errors.unread_seal == Some(self.tcp.written))
        else {
            return false;
        };
        let is_gone_unawares = !exchange.theirs.flags.intersects(Flags::LIVE | Flags::LEFT | Flags::SHARED);
        is_gone_unawares && kernel.arrived() >= exchange.theirs.tcp_written
    }

    pub(super) fn receive_by_tcp(&mut self, kernel: &mut dyn Kernel, into: &mut Sink, flags: i32) -> Result<usize> {
        match kernel.receive(into, flags) {
            Err(Errno::CONNRESET) if self.has_drawn_reset(kernel) => Ok(0),
            received => received,
        }
    }

    /// Keeps an error for the program: the kernel reports each only once. EPIPE comes again by itself.
    pub(super) fn latch(&mut self, error: Errno) {
        if error != Errno::PIPE && !self.errors.has_shown_reset {
            self.errors.pending.get_or_insert(error);
            self.revise();
        }
    }

    /// The error that the library's own calls took from the kernel, or that a lane's end caused.
    pub fn take_error(&mut self) -> Option<Errno> {
        let error = self.errors.pending.take()?;
        self.revise();
        Some(self.show(error))
    }

    /// Takes back an error that a call could not report, since it had moved bytes already.
    pub fn keep_error(&mut self, error: Errno) {
        // EPIPE comes again by itself, and the others are about the call, not the connection.
        if !matches!(error, Errno::PIPE | Errno::AGAIN | Errno::INTR | Errno::FAULT | Errno::BADF) {
            self.errors.has_shown_reset &= error != Errno::CONNRESET;
            self.errors.pending = Some(error);
            self.revise();
        }
    }

    pub(super) fn show(&mut self, error: Errno) -> Errno {
        self.errors.has_shown_reset |= error == Errno::CONNRESET;
        error
    }
}
