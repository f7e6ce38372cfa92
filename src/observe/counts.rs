//! How many bytes went which way.

use std::fmt::{self, Display};

/// One direction of a connection. The three add up to what the program sent, or received.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub tcp: u64,
    pub bcopy: u64,
    pub zcopy: u64,
}

/// As a JSON object.
impl Display for Counts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, r#"{{"tcp":{},"bcopy":{},"zcopy":{}}}"#, self.tcp, self.bcopy, self.zcopy)
    }
}

impl Counts {
    pub fn on_lane(&self) -> u64 {
        self.bcopy + self.zcopy
    }

    pub fn total(&self) -> u64 {
        self.tcp + self.on_lane()
    }

    /// Bytes that were held for TCP have gone on a lane.
    pub fn shift_to_lane(&mut self, bytes: usize) {
        let bytes = self.tcp.min(bytes as u64);
        self.tcp -= bytes;
        self.bcopy += bytes;
    }

    /// Bytes that were on a lane go again by TCP.
    pub fn shift_to_tcp(&mut self, bytes: usize) {
        let copied = self.bcopy.min(bytes as u64);
        let direct = self.zcopy.min(bytes as u64 - copied);
        self.bcopy -= copied;
        self.zcopy -= direct;
        self.tcp += copied + direct;
    }
}
