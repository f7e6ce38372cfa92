//! A caller that never sleeps does the background thread's work for its own connection.
//!
//! That thread may never get a core, as beside a pinned real-time thread. Only calls that move no bytes come here.

use std::time::Duration;

use super::Connection;
use crate::sys::clock::Instant;

/// One look in this many reads the clock. It takes more than that to turn an epoll member cold.
const LOOKS: u8 = 64;
/// The least time between two rounds of work, since each takes system calls.
const INTERVAL: Duration = Duration::from_millis(25);

#[derive(Default)]
pub(super) struct Busy {
    looks: u8,
    next_round: Instant,
}

impl Connection {
    /// The program has polled the connection, or is about to get EAGAIN.
    #[inline]
    pub fn note_look(&mut self) {
        self.busy.looks = self.busy.looks.wrapping_add(1);
        if self.busy.looks.is_multiple_of(LOOKS) {
            self.serve_for_thread();
        }
    }

    #[cold]
    fn serve_for_thread(&mut self) {
        if !self.is_managed() || !self.is_ours() || self.stream.is_plain() {
            return;
        }
        let now = Instant::now();
        if now >= self.busy.next_round {
            self.busy.next_round = now + INTERVAL;
            self.stream.handle_overdue(&mut self.tcp, now);
        }
        if self.stream.is_held_up() {
            // epoll does not look at a cold member, and no bell rings for a deadline.
            self.registrations.heat();
        }
    }
}
