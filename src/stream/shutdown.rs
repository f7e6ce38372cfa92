//! Shutdown. Nothing can be written after a FIN, so the kernel hears of it once it has this end's unread bytes.

use super::switch::Step;
use super::{Fin, Kernel, Receiving, Stream};
use crate::sys::poll::Events;
use crate::sys::{Errno, Result};
use crate::wire::{Flags, Reason};

impl Stream {
    pub fn shutdown(&mut self, kernel: &mut dyn Kernel, how: i32) -> Result<()> {
        let (reading, writing) = match how {
            libc::SHUT_RD => (true, false),
            libc::SHUT_WR => (false, true),
            libc::SHUT_RDWR => (true, true),
            _ => return Err(Errno::INVAL),
        };
        if !self.is_off_lane() {
            self.reject_stray_bytes(kernel);
            self.advance(kernel);
        }
        self.note_wake();
        if self.is_off_lane() {
            kernel.shutdown(how)?;
            self.fin = if writing { Fin::Sent } else { self.fin };
            self.read_fin = if reading { Fin::Sent } else { self.read_fin };
            self.give_up(kernel, Reason::HalfClosed);
            return Ok(());
        }
        let is_over = self.fin != Fin::Open && self.receiving == Receiving::Tcp && kernel.has(Events::RDHUP);
        // The kernel must not know yet: it would report an end of stream where a record is still to come.
        if reading && self.read_fin == Fin::Open {
            self.read_fin = Fin::Owed;
        }
        if writing && self.fin == Fin::Open {
            self.fin = Fin::Owed;
        }
        self.advance(kernel);
        if is_over { Err(Errno(libc::ENOTCONN)) } else { Ok(()) }
    }

    /// Whether the program has shut its sending down, and the kernel has yet to hear.
    pub fn owes_fin(&self) -> bool {
        self.fin == Fin::Owed
    }

    pub(super) fn step_shutdown(&mut self, kernel: &mut dyn Kernel) {
        let has_use_for_lane = !self.is_read_shut() && !self.peer_flags().contains(Flags::HALF_CLOSED);
        if self.fin == Fin::Open || (self.step == Step::Off && !self.is_holding()) {
        } else if self.step == Step::HalfClosed {
            if !has_use_for_lane {
                self.give_up(kernel, Reason::HalfClosed);
            }
        } else {
            self.end_offer();
            match self.await_reader(kernel) {
                Some(_) => {}
                // Across a network, an end that can write no marker could never leave the lane.
                None if self.step == Step::Live && has_use_for_lane && !self.needs_markers() => self.half_close(kernel),
                None => self.give_up(kernel, Reason::HalfClosed),
            }
        }
    }

    /// Tells the kernel of a SHUT_RD, once no record can come.
    pub(super) fn shut_reading(&mut self, kernel: &mut dyn Kernel) {
        if self.read_fin == Fin::Owed && self.is_off_lane() {
            let _ = kernel.shutdown(libc::SHUT_RD);
            self.read_fin = Fin::Sent;
            self.give_up(kernel, Reason::HalfClosed);
        }
    }
}
