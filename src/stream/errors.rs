//! The connection's error, which the program must see when and as often as on TCP.

use super::{Receiving, Stream};
use crate::sys::Errno;

#[derive(Default)]
pub(super) struct Errors {
    /// An error that the program has yet to see.
    pub pending: Option<Errno>,
    /// Whether the program has seen ECONNRESET, which a connection gives once.
    pub has_shown_reset: bool,
    /// The peer has closed, and any reset from it may be our own doing. The program sees none until it sends.
    pub hides_reset: bool,
    /// There was no memory for bytes from the lane. The connection is reset before TCP gets any more.
    pub lacks_memory: bool,
}

impl Stream {
    /// Keeps an error for the program: the kernel reports each only once. EPIPE comes again by itself.
    pub(super) fn latch(&mut self, error: Errno) {
        if error != Errno::PIPE && !self.errors.has_shown_reset && self.receiving != Receiving::Ended {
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

    /// Whether the peer's close came by the lane, so that the kernel may not have heard of it.
    pub fn has_ended(&self) -> bool {
        self.receiving == Receiving::Ended
    }

    /// Whether an error that the kernel socket has may be the library's own doing.
    pub fn hides_reset(&self) -> bool {
        self.errors.hides_reset
    }

    /// The peer's FIN follows its close on the lane, and our bytes may draw a reset first. After a FIN that is EPIPE.
    pub fn show_from_kernel(&mut self, error: Errno) -> Errno {
        self.show(if self.has_ended() && error == Errno::CONNRESET { Errno::PIPE } else { error })
    }

    pub(super) fn show(&mut self, error: Errno) -> Errno {
        self.errors.has_shown_reset |= error == Errno::CONNRESET;
        error
    }
}
