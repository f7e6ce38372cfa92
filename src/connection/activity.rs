//! The fields of TCP_INFO that the kernel cannot know while a lane carries the bytes.
//!
//! The data path reads no clock. So a transfer is dated when the library next looks at the counts: at a change of state,
//! at the background thread's checks, and when the program asks. A connection may look fresher than it is, never staler.

use std::mem::offset_of;

use libc::tcp_info;

use super::Io;
use crate::sys::clock::Instant;

#[derive(Default)]
pub struct Activity {
    sent: LastChange,
    arrived: LastChange,
}

#[derive(Default)]
struct LastChange {
    count: u64,
    time: Option<Instant>,
}

impl LastChange {
    fn note(&mut self, count: u64) {
        if std::mem::replace(&mut self.count, count) != count {
            self.time = Some(Instant::now());
        }
    }
}

/// Changes one field, if the program has asked for that much.
fn change_field(info: &mut [u8], offset: usize, change: impl FnOnce(u32) -> u32) {
    if let Some(field) = info.get_mut(offset..).and_then(<[u8]>::first_chunk_mut) {
        *field = change(u32::from_ne_bytes(*field)).to_ne_bytes();
    }
}

impl Activity {
    pub(super) fn date_transfers(&mut self, io: &mut Io) {
        let unread = io.stream.session.unread() as u64;
        self.sent.note(io.stream.accounts.sent.on_lane());
        self.arrived.note(io.stream.accounts.received.on_lane() + unread);
    }

    /// Makes the kernel's answer to TCP_INFO what it would be on TCP. `info` may be cut short anywhere.
    pub fn correct_tcp_info(&mut self, io: &mut Io, info: &mut [u8]) {
        self.date_transfers(io);
        let sent = self.sent.time;
        let arrived = self.arrived.time;
        let now = Instant::now();
        for (offset, time) in [
            (offset_of!(tcp_info, tcpi_last_data_sent), sent),
            (offset_of!(tcp_info, tcpi_last_data_recv), arrived),
            (offset_of!(tcp_info, tcpi_last_ack_recv), sent.max(arrived)),
        ] {
            let age = time.and_then(|time| u32::try_from(now.since(time).as_millis()).ok());
            change_field(info, offset, |on_tcp| age.map_or(on_tcp, |age| age.min(on_tcp)));
        }
        let unsent = io.send_queue().in_library as u32;
        change_field(info, offset_of!(tcp_info, tcpi_notsent_bytes), |in_kernel| in_kernel.saturating_add(unsent));
    }
}
