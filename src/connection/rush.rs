//! An eager connection's part in a rush of small ones.

use super::Connection;
use super::state::State;
use crate::rules::Role;
use crate::sys::clock::Instant;
use crate::wire::Reason;

impl Connection {
    /// Whether it is a client that has sent, and has read nothing.
    pub(super) fn is_unanswered_client(&self) -> bool {
        let (sent, received) = self.stream.counts();
        self.endpoints().is_some_and(|endpoints| endpoints.role == Role::Client)
            && sent.total() != 0
            && received.total() == 0
    }

    pub fn has_rushing_peer(&self) -> bool {
        self.eager_peer().is_some_and(|peer| peer.is_rushing(Instant::now()))
    }

    /// Whether it is closed and waits for a lane, while later connections pile up behind it in the peer's accept queue.
    pub fn holds_up_a_rush(&self) -> bool {
        self.stream.awaits_eager_answer()
            && matches!(self.state, State::Closing(_))
            && self.is_unanswered_client()
            && self.has_rushing_peer()
    }

    /// Sends its bytes by TCP, if it holds a rush up.
    pub fn make_way_for_rush(&mut self) {
        if self.holds_up_a_rush() && self.is_ours() {
            self.stream.handle_no_lane(&mut self.tcp, Reason::ShortLived);
        }
    }
}
