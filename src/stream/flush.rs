//! Gives the kernel what the library has accepted, and keeps a death from hiding it where the kernel has not got that yet.

use super::{Fin, Kernel, Receiving, Sending, Stream};
use crate::sys::buffers::Source;
use crate::sys::poll::Events;
use crate::sys::{Errno, Result};
use crate::wire::Reason;

impl Stream {
    /// Gives the kernel what the spool holds, and then any FIN that is owed.
    pub(super) fn flush(&mut self, kernel: &mut dyn Kernel) {
        if std::mem::take(&mut self.errors.lacks_memory) {
            self.abort(kernel, Reason::NoResources);
        }
        self.spool.withheld = self.withheld_answer();
        if self.spool.withheld.is_some() || self.sending != Sending::Tcp {
            return;
        }
        if !self.spool.is_empty() {
            self.write_spool(kernel, |kernel, from| kernel.send(from, 0));
            if !self.spool.is_empty() && !std::mem::replace(&mut self.spool.has_overfilled, true) {
                self.guard(kernel);
                let keeps_size = self.spool.has_programs_limit();
                self.write_spool(kernel, |kernel, from| kernel.overfill(from, keeps_size));
            }
            kernel.push();
        }
        if self.spool.is_empty() {
            self.spool.has_overfilled = false;
            if self.fin == Fin::Owed {
                self.guard(kernel);
                let _ = kernel.shutdown(libc::SHUT_WR);
                self.fin = Fin::Sent;
                self.revise();
            }
            if self.spool.owes_room && kernel.has(Events::OUT) {
                self.owe_no_room();
            }
        }
    }

    fn write_spool(&mut self, kernel: &mut dyn Kernel, send: impl Fn(&mut dyn Kernel, &mut Source) -> Result<usize>) {
        match send(kernel, &mut Source::new(self.spool.bytes.as_slice())) {
            Ok(count) => {
                self.tcp.written += count as u64;
                self.spool.bytes.pop(count);
            }
            Err(Errno::AGAIN) => {}
            Err(error) => {
                self.latch(error);
                self.discard_spool();
            }
        }
        if self.spool.is_empty() {
            self.revise();
        }
    }

    /// Recalled bytes that never reach TCP count for the lane again.
    pub(super) fn discard_spool(&mut self) {
        let recalled = self.exchange.as_ref().map_or(0, |exchange| exchange.recalled.end - exchange.recalled.start);
        self.totals.sent.shift_to_lane(self.spool.bytes.len().min(recalled as usize));
        self.spool.bytes.clear();
    }

    /// Tells the kernel what this process's death would mean now.
    pub(super) fn guard(&mut self, kernel: &mut dyn Kernel) {
        // Accepted bytes may exist only here, so the peer must get a reset and no clean end.
        let holds_bytes =
            !self.spool.is_empty() || (self.is_live() && self.needs_markers() && self.stall.is_link_in_doubt());
        if std::mem::replace(&mut self.spool.is_guarded, holds_bytes) != holds_bytes {
            kernel.set_abortive(holds_bytes);
        }
        kernel.set_indispensable(self.is_indispensable());
    }

    /// Whether another holder of the socket could not go on if this process died now. On an immediate lane it mostly
    /// could, since the peer keeps what it has been sent, and resends what was not read.
    pub(super) fn is_indispensable(&self) -> bool {
        let is_proven = self.exchange.as_ref().is_some_and(|exchange| exchange.is_proven);
        let owes_reading = match self.receiving {
            Receiving::Tcp => !self.leftover.is_empty(),
            Receiving::Expecting => !is_proven,
            Receiving::Lane => self.needs_markers() || self.lane.as_ref().is_none_or(|lane| lane.has_both_ends()),
            Receiving::Skipping(count) => count != 0,
        };
        owes_reading
            || !self.spool.is_empty()
            || self.fin == Fin::Owed
            || self.is_parting()
            || self.errors.pending.is_some()
    }
}
