//! Copies what a connection sends and receives to the tap.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use crate::observe::tap;
use crate::rules::Role;
use crate::stream::Writes;
use crate::sys::buffers::Source;
use crate::transport::Endpoints;
use crate::wire::inspect::Packet;

/// What a tap has seen of one connection. The stream's own counts will not do, since a hand-back revises them.
#[derive(Default)]
pub(super) struct Tapped {
    pub endpoints: Option<Endpoints>,
    /// Zero until a tap first sees the connection.
    number: u64,
    sent: u64,
    received: u64,
}

impl Tapped {
    /// The program has sent the first `count` bytes of `writes`.
    #[cold]
    pub(super) fn record_sent<'a>(&mut self, writes: impl Writes<'a>, mut count: usize) {
        for write in writes {
            let step = count.min(write.remaining());
            self.record(true, write, step);
            count -= step;
        }
    }

    #[cold]
    pub(super) fn record(&mut self, is_sent: bool, payload: Source, count: usize) {
        /// It guards no other memory.
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
        let Some(Endpoints { role, local, peer }) = self.endpoints.filter(|_| count != 0) else {
            return;
        };
        let Self { number, sent, received, .. } = self;
        if *number == 0 {
            *number = NEXT_NUMBER.fetch_add(1, Relaxed);
        }
        let (offset, other_offset) = if is_sent { (sent, *received) } else { (received, *sent) };
        let packet = Packet {
            time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
            connection: *number,
            offset: *offset,
            other_offset,
            len: 0,
            is_sent,
            is_client: role == Role::Client,
            local,
            peer,
        };
        *offset += count as u64;
        tap::record(packet, payload, count);
    }
}
