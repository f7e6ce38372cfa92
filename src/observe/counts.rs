//! Byte counts for each path: TCP, bcopy and zcopy.

use serde::{Deserialize, Serialize};

/// One direction of a connection. The three add up to what the program sent, or received.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Counts {
    pub tcp: u64,
    pub bcopy: u64,
    pub zcopy: u64,
}

impl Counts {
    pub fn on_lane(&self) -> u64 {
        self.bcopy + self.zcopy
    }

    pub fn total(&self) -> u64 {
        self.tcp + self.on_lane()
    }

    /// For counts that another process has reported, which may be anything.
    pub fn saturating_total(self) -> u64 {
        self.tcp.saturating_add(self.bcopy).saturating_add(self.zcopy)
    }

    pub fn saturating_add(self, more: Self) -> Self {
        Self {
            tcp: self.tcp.saturating_add(more.tcp),
            bcopy: self.bcopy.saturating_add(more.bcopy),
            zcopy: self.zcopy.saturating_add(more.zcopy),
        }
    }

    pub fn by_path(self) -> [(&'static str, u64); 3] {
        [("tcp", self.tcp), ("bcopy", self.bcopy), ("zcopy", self.zcopy)]
    }

    /// Recounts bytes that were buffered and counted as TCP, and then went on a lane.
    pub fn shift_to_lane(&mut self, bytes: usize) {
        let bytes = self.tcp.min(bytes as u64);
        self.tcp -= bytes;
        self.bcopy += bytes;
    }

    /// Recounts bytes that were sent on a lane, and are now sent again by TCP.
    pub fn shift_to_tcp(&mut self, bytes: usize) {
        let copied = self.bcopy.min(bytes as u64);
        let direct = self.zcopy.min(bytes as u64 - copied);
        self.bcopy -= copied;
        self.zcopy -= direct;
        self.tcp += copied + direct;
    }
}
