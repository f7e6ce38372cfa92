//! What the library says about one connection. The command reads it into the same types.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};

use super::time::Utc;
use super::{Counts, json};

/// A line of the report file. The names and the order of the fields are format version 1.
///
/// The command does not read `pid`, `time` and `duration`. It has no use for them, and older libraries lack some.
#[derive(Deserialize, Serialize)]
pub struct Line<'a> {
    #[serde(skip_deserializing)]
    pub pid: i32,
    pub program: Cow<'a, str>,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub lane: Cow<'a, str>,
    /// A name, since the library may be newer than the command and have more reasons.
    pub reason: Option<Cow<'a, str>>,
    pub sent: Counts,
    pub received: Counts,
    pub cache: Cache,
    /// The kind of network under an rdma lane.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fabric: Option<Cow<'a, str>>,
    /// The RDMA device that has had its latest lane.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// What the reason is about, such as which option or which limit.
    pub detail: Option<String>,
    #[serde(skip_deserializing, default = "Utc::now")]
    pub time: Utc,
    #[serde(skip_deserializing, serialize_with = "as_seconds")]
    pub duration: Duration,
}

/// Cut to whole microseconds first, so that printing six decimals never rounds up.
fn as_seconds<S: Serializer>(duration: &Duration, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_f64(duration.as_micros() as f64 / 1e6)
}

/// As one JSON object.
impl Display for Line<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&json::to_string(self))
    }
}

/// How many zero-copy buffers were found in the registration cache, and how many had to be registered.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Cache {
    pub hits: u64,
    pub misses: u64,
}

impl From<(u64, u64)> for Cache {
    fn from((hits, misses): (u64, u64)) -> Self {
        Self { hits, misses }
    }
}

/// An open connection, as the background thread describes it to `sidelane stat`.
#[derive(Deserialize, Serialize)]
pub struct OpenConnection<'a> {
    pub report: Line<'a>,
    /// Whether this process owns it, among those that hold its socket.
    pub is_owner: bool,
    pub unread: u64,
    pub unsent: u64,
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    fn line() -> Line<'static> {
        Line {
            pid: 7,
            program: "a\"\\/\n\t\x08\x0c\r\x1b\x7f\u{9b}\u{202e}\u{e9}".into(),
            local: "192.0.2.1:80".parse().unwrap(),
            peer: "[fe80::1%2]:81".parse().unwrap(),
            lane: "rdma".into(),
            reason: None,
            sent: Counts { tcp: 1, bcopy: 2, zcopy: 3 },
            received: Counts { tcp: 4, bcopy: 5, zcopy: u64::MAX },
            cache: Cache { hits: 8, misses: 9 },
            fabric: Some("roce".into()),
            device: None,
            detail: None,
            time: Utc(UNIX_EPOCH),
            duration: Duration::from_nanos(1_999),
        }
    }

    #[test]
    fn a_line_is_spelled_as_in_format_version_1() {
        let expected = concat!(
            r#"{"pid":7,"program":"a\"\\/\u000a\u0009\u0008\u000c\u000d\u001b\u007f\u009b\u202eé","#,
            r#""local":"192.0.2.1:80","peer":"[fe80::1%2]:81","lane":"rdma","reason":null,"#,
            r#""sent":{"tcp":1,"bcopy":2,"zcopy":3},"received":{"tcp":4,"bcopy":5,"zcopy":18446744073709551615},"#,
            r#""cache":{"hits":8,"misses":9},"fabric":"roce","detail":null,"#,
            r#""time":"1970-01-01T00:00:00.000000Z","duration":0.000001}"#,
        );
        assert_eq!(line().to_string(), expected);
    }

    #[test]
    fn a_line_with_no_fabric_leaves_the_field_out_and_reads_back() {
        let text = Line { fabric: None, ..line() }.to_string();
        assert!(!text.contains("fabric"));
        let read: Line = serde_json::from_str(&text).unwrap();
        assert_eq!((read.program, read.peer, read.fabric), (line().program, line().peer, None));
    }
}
