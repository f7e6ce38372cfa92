//! A process that keeps changing its credentials, as smbd does for each request, seeks no lanes meanwhile. Each change
//! would stop the background thread, which must not keep the old ones, and would cost every lane.

use super::Connection;
use crate::durations;
use crate::sys::clock::Instant;
use crate::sys::rate::Bucket;
use crate::wire::Reason;

/// How many changes may come at once, as when a server drops its privileges.
const BURST: u32 = 16;

static INTERRUPTIONS: Bucket = Bucket::new();

fn is_restless() -> bool {
    INTERRUPTIONS.is_used() && INTERRUPTIONS.is_empty(durations::INTERRUPTION_INTERVAL * BURST, Instant::now())
}

/// The program is making a call for which the background thread must be gone.
pub fn note_interruption(stops_thread: bool) {
    if stops_thread || is_restless() {
        let most = durations::INTERRUPTION_INTERVAL * BURST * 2;
        INTERRUPTIONS.take(durations::INTERRUPTION_INTERVAL, most, Instant::now());
    }
}

impl Connection {
    /// Returns whether it does without the background thread for now. Its traffic ends that, once the process is calm.
    pub(super) fn sits_out(&mut self) -> bool {
        let stream = &self.io.stream;
        // A peer that has sent nothing may be waiting for a lane.
        let sits_out = is_restless() && self.state.is_managed() && stream.is_on_tcp() && stream.tcp.offsets().read != 0;
        if sits_out {
            // With no timer, only traffic can start its next search.
            self.io.stream.search.end_reluctance();
            self.io.end_search(Err(Reason::Quiesced));
        }
        sits_out && self.io.stream.is_on_tcp()
    }
}
