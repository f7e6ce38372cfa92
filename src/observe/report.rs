//! A connection's line in the report file.

use std::fmt::{self, Display, Write};
use std::net::SocketAddr;

use super::Counts;
use super::text::is_control;
use crate::wire::Reason;

/// Displays as one JSON object.
pub struct Line<'a> {
    pub pid: i32,
    pub program: &'a [u8],
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub lane: &'static str,
    /// The kind of network under an rdma lane.
    pub fabric: Option<&'static str>,
    pub reason: Option<Reason>,
    pub sent: Counts,
    pub received: Counts,
    /// The registration cache's hits and misses.
    pub cache: (u64, u64),
}

impl Display for Line<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, r#"{{"pid":{},"program":""#, self.pid)?;
        for c in String::from_utf8_lossy(self.program).chars() {
            match c {
                '"' | '\\' => write!(out, "\\{c}"),
                _ if is_control(c) => write!(out, "\\u{:04x}", u32::from(c)),
                _ => out.write_char(c),
            }?;
        }
        write!(out, r#"","local":"{}","peer":"{}","lane":"{}","reason":"#, self.local, self.peer, self.lane)?;
        match self.reason {
            Some(reason) => write!(out, r#""{}""#, reason.name()),
            None => out.write_str("null"),
        }?;
        for (name, Counts { tcp, bcopy, zcopy }) in [("sent", self.sent), ("received", self.received)] {
            write!(out, r#","{name}":{{"tcp":{tcp},"bcopy":{bcopy},"zcopy":{zcopy}}}"#)?;
        }
        write!(out, r#","cache":{{"hits":{},"misses":{}}}"#, self.cache.0, self.cache.1)?;
        self.fabric.map_or(Ok(()), |fabric| write!(out, r#","fabric":"{fabric}""#))?;
        out.write_char('}')
    }
}
