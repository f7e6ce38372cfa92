//! The settings of one stream.

use std::time::Duration;

use crate::durations::Timeouts;

/// When a stream seeks a lane, and how long it waits for one.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub start: Start,
    /// How long the first bytes wait for the lane, when they do.
    pub first_wait: Duration,
    pub timeouts: Timeouts,
    /// They replace `timeouts` once a lane has shown that the peer is on this host.
    pub timeouts_on_host: Timeouts,
    pub handshake_timeout: Duration,
    pub ring_size: usize,
    pub switch_bytes: u64,
    pub switch_calls: u32,
    pub switch_age: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// On TCP, until there is some traffic or age.
    Lazy,
    /// As `Lazy`, but it seeks sooner if the peer sends nothing, since the peer's first bytes may be waiting for a lane.
    Alert,
    /// The first bytes wait for a lane, and then go by TCP.
    Eager,
    /// The first bytes wait for a lane, and without one the connection is reset.
    Required,
}

impl Start {
    pub fn holds_first_bytes(self) -> bool {
        matches!(self, Self::Eager | Self::Required)
    }
}
