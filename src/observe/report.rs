//! A connection's line in the report file.

use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::time::Duration;

use super::Counts;
use super::text::Json;
use super::time::Utc;
use crate::wire::Reason;

/// Displays as one JSON object, with the time of that moment.
pub struct Line<'a> {
    pub pid: i32,
    pub program: &'a [u8],
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub lane: &'static str,
    /// The kind of network under an rdma lane.
    pub fabric: Option<&'static str>,
    pub reason: Option<Reason>,
    /// What the reason is about, such as which option or which limit.
    pub detail: Option<String>,
    pub sent: Counts,
    pub received: Counts,
    /// The registration cache's hits and misses.
    pub cache: (u64, u64),
    pub duration: Duration,
}

impl Display for Line<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pid, local, peer, lane, sent, received, cache: (hits, misses), duration, .. } = self;
        let (program, reason) = (String::from_utf8_lossy(self.program), Json(self.reason.map(Reason::name)));
        write!(out, r#"{{"pid":{pid},"program":{},"local":"{local}","peer":"{peer}""#, Json(Some(&program)))?;
        write!(out, r#","lane":"{lane}","reason":{reason},"sent":{sent},"received":{received}"#)?;
        write!(out, r#","cache":{{"hits":{hits},"misses":{misses}}}"#)?;
        self.fabric.map_or(Ok(()), |fabric| write!(out, r#","fabric":"{fabric}""#))?;
        write!(out, r#","detail":{},"time":"{}""#, Json(self.detail.as_deref()), Utc::now())?;
        write!(out, r#","duration":{}.{:06}}}"#, duration.as_secs(), duration.subsec_micros())
    }
}
