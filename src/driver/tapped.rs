//! Sending and receiving while a tap is on.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use super::Connection;
use crate::observe::tap;
use crate::rules::Role;
use crate::sys::Result;
use crate::sys::buffers::{Sink, Source};
use crate::transport::Endpoints;
use crate::wire::inspect::Packet;

/// What a tap has seen of one connection. The stream's own counts will not do, since a hand-back revises them.
#[derive(Default)]
pub(super) struct Tapped {
    /// Zero until a tap first sees the connection.
    number: u64,
    sent: u64,
    received: u64,
}

impl Connection {
    #[cold]
    pub(super) fn send_tapped(&mut self, from: &mut Source, flags: i32) -> Result<usize> {
        let payload = from.clone();
        self.stream.send(&mut self.tcp, from, flags).inspect(|&count| self.tap(true, payload, count))
    }

    #[cold]
    pub(super) fn receive_tapped(&mut self, into: &mut Sink, flags: i32) -> Result<usize> {
        let payload = into.as_source();
        let count = self.stream.receive(&mut self.tcp, into, flags)?;
        if flags & libc::MSG_PEEK == 0 {
            self.tap(false, payload, count);
        }
        Ok(count)
    }

    /// The program has sent the first `count` bytes of `payload` by zero copy.
    #[inline]
    pub fn tap_sent(&mut self, payload: &Source, count: usize) {
        if tap::is_on() {
            self.tap(true, payload.clone(), count);
        }
    }

    /// The peer has written the first `count` bytes of `payload` by zero copy.
    pub(super) fn tap_received(&mut self, payload: &Source, count: usize) {
        if tap::is_on() {
            self.tap(false, payload.clone(), count);
        }
    }

    #[cold]
    fn tap(&mut self, is_sent: bool, payload: Source, count: usize) {
        /// It guards no other memory.
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
        let Some(Endpoints { role, local, peer }) = self.endpoints else { return };
        let Tapped { number, sent, received } = &mut self.tapped;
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
