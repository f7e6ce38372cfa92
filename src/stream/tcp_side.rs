//! The kernel socket as a stream knows it: how far it has been written and read, and its error. The program must see that
//! error when and as often as on TCP.

use super::{Accounts, Kernel, Session};
use crate::sys::buffers::{Sink, Source};
use crate::sys::poll::Events;
use crate::sys::{Errno, Result};
use crate::wire::Flags;

/// Bytes through the kernel socket, records included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpOffsets {
    pub written: u64,
    pub read: u64,
}

#[derive(Default)]
pub struct TcpSide {
    pub(super) offsets: TcpOffsets,
    /// An error that the program has yet to see.
    pub(super) error: Option<Errno>,
    /// Whether the program has seen ECONNRESET, which a connection gives once.
    pub(super) has_shown_reset: bool,
    /// The offset at which this end's seal ends, while the peer may die before it has read that.
    pub(super) unread_seal: Option<u64>,
    /// The offset at which the peer must resend bytes that another holder has left unread on a lane.
    pub awaits_resend_at: Option<u64>,
    /// There was no memory for bytes from the lane. The connection is reset before TCP gets any more.
    pub(super) lacks_memory: bool,
}

/// With one of these flags, the peer has read this end's seal, or another process can.
const PAST_SEAL: Flags = Flags::LIVE.union(Flags::LEFT).union(Flags::SHARED);

impl TcpSide {
    pub(super) fn at(offsets: TcpOffsets) -> Self {
        Self { offsets, ..Self::default() }
    }

    pub fn offsets(&self) -> TcpOffsets {
        self.offsets
    }

    /// Takes the kernel's word for what all holders together have written and read.
    pub fn recount(&mut self, offsets: TcpOffsets, accounts: &mut Accounts) {
        accounts.edges.arrivals += offsets.read.saturating_sub(self.offsets.read);
        self.offsets = offsets;
    }

    /// Counts payload that the kernel has taken.
    pub fn count_sent(&mut self, count: usize, accounts: &mut Accounts) {
        self.offsets.written += count as u64;
        accounts.sent.tcp += count as u64;
        accounts.calls_on_tcp += u64::from(count != 0);
    }

    /// Counts payload that the kernel has given.
    pub fn count_received(&mut self, count: usize, accounts: &mut Accounts) {
        self.offsets.read += count as u64;
        accounts.received.tcp += count as u64;
        accounts.calls_on_tcp += u64::from(count != 0);
    }

    /// Writes bytes of the library's own.
    pub(super) fn write(&mut self, kernel: &mut dyn Kernel, bytes: &[u8]) -> Result<usize> {
        kernel.send(&mut Source::new(bytes), 0).inspect(|&count| self.offsets.written += count as u64)
    }

    /// Reads bytes that are not for the program.
    pub(super) fn read(&mut self, kernel: &mut dyn Kernel, into: &mut Sink) -> Result<usize> {
        kernel.receive(into, 0).inspect(|&count| self.offsets.read += count as u64)
    }

    /// As [`Kernel::receive`], but a reset that only the seal has caused is a clean end.
    pub(super) fn receive(
        &self,
        kernel: &mut dyn Kernel,
        session: &mut Session,
        into: &mut Sink,
        flags: i32,
    ) -> Result<usize> {
        match kernel.receive(into, flags) {
            Err(Errno::CONNRESET) if self.has_seal_caused_reset(kernel, session) => Ok(0),
            received => received,
        }
    }

    /// A peer that dies with a seal unread sends a reset, where TCP alone would have sent a FIN.
    pub(super) fn follow_unread_seal(&mut self, kernel: &mut dyn Kernel, session: &mut Session) {
        let Some(end) = self.unread_seal else { return };
        let flags = session.refresh();
        let is_waiting = session.lane.is_some() || flags.contains(Flags::DOWN);
        let is_moot = end != self.offsets.written || flags.intersects(PAST_SEAL);
        if is_moot || !is_waiting || kernel.has(Events::RDHUP) {
            if !is_moot && self.has_seal_caused_reset(kernel, session) {
                kernel.clear_error();
            }
            self.unread_seal = None;
        }
    }

    /// Whether a reset now would come of the seal alone, and has cost no byte.
    fn has_seal_caused_reset(&self, kernel: &mut dyn Kernel, session: &mut Session) -> bool {
        !session.refresh().intersects(PAST_SEAL)
            && self.unread_seal == Some(self.offsets.written)
            && kernel.arrived() >= session.theirs.tcp_written
    }

    /// Whether the stream's end, if it came now, might mean that bytes are lost.
    pub(super) fn awaits_resend(&self) -> bool {
        self.awaits_resend_at.is_some_and(|offset| self.offsets.read <= offset)
    }

    /// Whether the FIN, which counts as a byte, has come in place of the resend. Only the kernel knows what other holders
    /// have read since.
    pub(super) fn has_lost_resend(&self, kernel: &mut dyn Kernel) -> bool {
        self.awaits_resend() && self.awaits_resend_at >= Some(kernel.arrived().saturating_sub(1))
    }

    /// Keeps an error for the program: the kernel reports each only once. EPIPE comes again by itself.
    pub(super) fn latch(&mut self, error: Errno) {
        if error != Errno::PIPE && !self.has_shown_reset {
            self.error.get_or_insert(error);
        }
    }

    /// The error that the library's own calls took from the kernel, or that a lane's end caused.
    pub fn take_error(&mut self) -> Option<Errno> {
        self.error.take().map(|error| self.show(error))
    }

    /// Takes back an error that a call could not report, since it had moved bytes already.
    pub fn keep_error(&mut self, error: Errno) {
        // EPIPE comes again by itself, and the others are about the call, not the connection.
        if !matches!(error, Errno::PIPE | Errno::AGAIN | Errno::INTR | Errno::FAULT | Errno::BADF) {
            self.has_shown_reset &= error != Errno::CONNRESET;
            self.error = Some(error);
        }
    }

    /// The program is about to get this error.
    pub(super) fn show(&mut self, error: Errno) -> Errno {
        self.has_shown_reset |= error == Errno::CONNRESET;
        error
    }
}
