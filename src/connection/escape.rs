//! Takes a connection off its lane: for a while, for good, or for code that knows nothing of the library.

use super::Connection;
use crate::stream::Successor;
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

    /// Hands back. Returns whether the kernel socket has all that the library owes it.
    pub fn try_release(&mut self, successor: Successor, reason: Reason) -> bool {
        self.stream.release(&mut self.tcp, successor, reason);
        self.stream.is_settled()
    }

    /// Stays on TCP for good. The program goes on using the socket through the hooks.
    pub fn pin(&mut self, reason: Reason) {
        self.stream.pin(reason);
    }

    /// As [`Connection::pin`], for descriptors that must work without the hooks.
    pub fn escape(&mut self, reason: Reason) {
        self.stream.pin(reason);
        self.descriptors.note_escape();
    }
}
