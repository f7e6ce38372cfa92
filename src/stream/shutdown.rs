//! Shutdown. On a lane the kernel hears of it late, so the stream gives the states and errors that the kernel would.

use super::{Fin, Kernel, Receiving, Stream};
use crate::sys::buffers::Source;
use crate::sys::{Errno, Result};
use crate::wire::{Flags, Reason};

/// The directions that have ended on the lane, whether or not the kernel has heard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ends {
    pub sending: bool,
    pub receiving: bool,
}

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
        if self.is_off_lane() {
            kernel.shutdown(how).or_else(|error| if self.errors.hides_reset { Ok(()) } else { Err(error) })?;
            self.fin = if writing { Fin::Sent } else { self.fin };
            self.read_fin = if reading { Fin::Sent } else { self.read_fin };
            self.give_up(kernel, Reason::HalfClosed);
        } else {
            let is_over = self.ends() == Ends { sending: true, receiving: true };
            // The kernel must not know yet: it would report an end of stream where a record is still to come.
            if reading && self.read_fin == Fin::Open {
                self.read_fin = Fin::Owed;
            }
            if writing && self.fin == Fin::Open {
                self.fin = Fin::Owed;
            }
            if self.is_live() && !self.our_flags().contains(self.shutdown_flags()) {
                self.end_offer();
                self.publish(self.shutdown_flags());
                self.start_link_check(kernel);
            }
            self.advance(kernel);
            if is_over {
                self.note_wake();
                return Err(Errno(libc::ENOTCONN));
            }
        }
        self.note_wake();
        Ok(())
    }

    /// What the peer must know of this end's shutdowns.
    pub(super) fn shutdown_flags(&self) -> Flags {
        match (self.fin, self.read_fin) {
            (Fin::Open, _) => Flags::empty(),
            (_, Fin::Open) => Flags::ENDED,
            _ => Flags::ENDED | Flags::DEAF,
        }
    }

    /// Call this on a stream that is up to date.
    pub fn ends(&self) -> Ends {
        let receiving = match self.receiving {
            Receiving::Tcp | Receiving::Expecting => false,
            Receiving::Lane | Receiving::Skipping(_) => self.peer_flags().contains(Flags::ENDED),
            Receiving::Ended => true,
        };
        Ends { sending: self.fin != Fin::Open, receiving }
    }

    /// As on TCP, the first send to a peer that has shut both directions down succeeds, and resets the connection.
    /// This end does the resetting, so that the peer need not be running.
    pub(super) fn send_to_deaf(&mut self, kernel: &mut dyn Kernel, from: &mut Source) -> usize {
        let count = from.remaining();
        from.advance(count);
        self.publish(Flags::CLOSED | Flags::RESET);
        self.drop_lane();
        self.end_with(kernel, Some(Errno::PIPE));
        count
    }

    /// Tells the kernel of a SHUT_RD, once no record can come.
    pub(super) fn shut_reading(&mut self, kernel: &mut dyn Kernel) {
        if self.read_fin == Fin::Owed && self.is_off_lane() {
            // A peer that has closed may still write a marker, which would reset a socket that is shut both ways.
            if !self.has_ended() {
                let _ = kernel.shutdown(libc::SHUT_RD);
            }
            self.read_fin = Fin::Sent;
            self.give_up(kernel, Reason::HalfClosed);
        }
    }
}
