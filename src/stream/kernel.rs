//! What a stream asks of its TCP socket and its host.

use crate::lane::Leftover;
use crate::sys::Result;
use crate::sys::buffers::{Sink, Source};
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::wire::Nonce;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcpState {
    Connecting,
    Open,
    /// A FIN or a reset has passed, in either direction.
    Ending,
}

/// No method blocks.
pub trait Kernel {
    fn now(&mut self) -> Instant;
    fn nonce(&mut self) -> Option<Nonce>;
    /// How many times the usual traffic the first search needs. Above 1 it also needs more age, unless the peer is silent.
    fn reluctance(&mut self) -> u32;

    fn send(&mut self, from: &mut Source, flags: i32) -> Result<usize>;
    fn receive(&mut self, into: &mut Sink, flags: i32) -> Result<usize>;
    fn shutdown(&mut self, how: i32) -> Result<()>;
    /// The poll events that the socket has now.
    fn poll(&mut self, wanted: Events) -> Events;
    /// Whether it has one of these, or an error or a hang-up.
    fn has(&mut self, wanted: Events) -> bool {
        !self.poll(wanted).is_empty()
    }
    fn state(&mut self) -> TcpState;

    /// How many bytes have ever arrived on the socket, read or not. A FIN counts as one.
    fn arrived(&mut self) -> u64;
    /// How many can be read now.
    fn unread(&mut self) -> usize;
    /// How many bytes have ever been written to the socket, by any route.
    fn written(&mut self) -> Option<u64>;
    /// Whether it is sure that more than `count` have been.
    fn has_written_beyond(&mut self, count: u64) -> bool {
        self.written().is_some_and(|written| written > count)
    }
    /// How many of them the peer's kernel has yet to acknowledge.
    fn unacknowledged(&mut self) -> usize;
    /// Sends what Nagle's algorithm or a cork holds back.
    fn push(&mut self);
    /// Sends past the limit of the send buffer, as far as the kernel allows. `keeps_size` puts that limit back afterwards.
    fn overfill(&mut self, from: &mut Source, keeps_size: bool) -> Result<usize>;
    /// Ends the connection, and makes the socket give `leftover` and what it holds already, to anyone who reads it.
    /// Then comes a clean end if that `is_whole`, and otherwise a reset. The kernel's counts start again.
    fn refill(&mut self, leftover: &Leftover, is_whole: bool);

    /// While set, closing the socket resets the connection. Clearing it restores the program's own SO_LINGER.
    fn set_abortive(&mut self, abortive: bool);
    /// While set, another holder of the socket must not go on if this process dies.
    fn set_indispensable(&mut self, is_so: bool);
    /// As [`Kernel::set_indispensable`], for as long as fewer than `written` bytes have ever been written.
    fn set_owed(&mut self, written: Option<u64>);
    /// Whether the program's own SO_LINGER asks for a reset on close.
    fn program_aborts(&mut self) -> bool;
    fn clear_error(&mut self);
    /// Resets the connection now, and leaves no error pending.
    fn reset(&mut self);
}
