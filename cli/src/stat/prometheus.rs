//! Connections and totals in Prometheus's text format.

use std::collections::BTreeMap;

use sidelane_core::observe::Counts;
use sidelane_core::observe::report::Cache;
use sidelane_core::observe::text::Printable;
use sidelane_core::observe::totals::Connections;

use crate::survey::Row;
use crate::totals::ProcessTotals;

/// A name, a type and a line of help.
type Family = (&'static str, &'static str, &'static str);

/// A hand-back moves bytes from a lane's count to TCP's, so those counts are gauges.
const OF_CONNECTIONS: &[Family] = &[
    ("info", "gauge", "The lane that a connection is on, or the reason why it is on TCP."),
    ("bytes", "gauge", "Bytes so far, by direction and by the path that they took."),
    ("queue_bytes", "gauge", "Bytes that the program has not read, or the peer has not got."),
    ("cache_hits_total", "counter", "Zero-copy buffers that were registered already."),
    ("cache_misses_total", "counter", "Zero-copy buffers that had to be registered."),
];

const OF_PROCESSES: &[Family] = &[
    ("bytes_total", "counter", "Bytes of all connections, by direction and by the path that they took."),
    ("closed_connections_total", "counter", "Connections that have ended, by lane and reason as in the report."),
    ("open_connections", "gauge", "Connections by the lane that they are on, or the reason why they are on TCP."),
    ("switches_total", "counter", "Moves of a connection from TCP to a lane."),
    ("hand_backs_total", "counter", "Moves of a connection from a lane back to TCP."),
    ("memory_bytes", "gauge", "Memory that lanes hold: shared for shm, and locked for rdma."),
    ("drained", "gauge", "1 while the process may have no lanes."),
];

/// The format wants each family's samples together.
struct Samples {
    prefix: &'static str,
    by_family: BTreeMap<&'static str, String>,
}

impl Samples {
    fn new(prefix: &'static str) -> Self {
        Self { prefix, by_family: BTreeMap::new() }
    }

    fn add(&mut self, name: &'static str, owner: &str, more: &[(&str, &str)], value: u64) {
        *self.by_family.entry(name).or_default() +=
            &format!("{}{name}{{{owner}{}}} {value}\n", self.prefix, labels(more));
    }

    fn add_bytes(&mut self, name: &'static str, owner: &str, sent: Option<Counts>, received: Option<Counts>) {
        for (direction, bytes) in [("sent", sent), ("received", received)] {
            for (path, count) in bytes.into_iter().flat_map(Counts::by_path) {
                self.add(name, owner, &[("direction", direction), ("path", path)], count);
            }
        }
    }

    fn finish(mut self, families: &[Family]) -> String {
        let text = |&(name, kind, help): &Family| {
            let prefix = self.prefix;
            let samples = self.by_family.remove(name).unwrap_or_default();
            format!("# HELP {prefix}{name} {help}\n# TYPE {prefix}{name} {kind}\n{samples}")
        };
        families.iter().map(text).collect()
    }
}

/// Labels, each with a comma before it. A process chooses its own strings, so all are escaped.
fn labels(pairs: &[(&str, &str)]) -> String {
    let escape = |text| Printable(text).to_string().replace('\\', r"\\").replace('"', "\\\"");
    pairs.iter().map(|(name, value)| format!(r#",{name}="{}""#, escape(value))).collect()
}

fn process_labels(pid: i32, program: &str) -> String {
    format!(r#"pid="{pid}"{}"#, labels(&[("program", program)]))
}

pub fn connections(rows: &[&Row]) -> String {
    let mut samples = Samples::new("sidelane_connection_");
    for row in rows {
        let owner = format!(r#"{},local="{}",peer="{}""#, process_labels(row.pid, &row.program), row.local, row.peer);
        let mut info = vec![("lane", row.lane.as_str()), ("reason", row.reason.as_deref().unwrap_or_default())];
        info.extend(row.fabric.as_deref().map(|fabric| ("fabric", fabric)));
        info.extend(row.device.as_deref().map(|device| ("device", device)));
        samples.add("info", &owner, &info, 1);
        samples.add_bytes("bytes", &owner, row.sent, row.received);
        samples.add("queue_bytes", &owner, &[("queue", "unread")], row.unread);
        samples.add("queue_bytes", &owner, &[("queue", "unsent")], row.unsent);
        if let Some(Cache { hits, misses }) = row.cache {
            samples.add("cache_hits_total", &owner, &[], hits);
            samples.add("cache_misses_total", &owner, &[], misses);
        }
    }
    samples.finish(OF_CONNECTIONS)
}

pub fn totals(all: &[ProcessTotals]) -> String {
    let mut samples = Samples::new("sidelane_process_");
    for ProcessTotals { pid, totals } in all {
        let owner = process_labels(*pid, &totals.program);
        samples.add_bytes("bytes_total", &owner, Some(totals.sent), Some(totals.received));
        for Connections { lane, reason, open, closed } in &totals.connections {
            let group = [("lane", lane.as_str()), ("reason", reason.as_deref().unwrap_or_default())];
            samples.add("closed_connections_total", &owner, &group, *closed);
            samples.add("open_connections", &owner, &group, *open);
        }
        samples.add("switches_total", &owner, &[], totals.switches);
        samples.add("hand_backs_total", &owner, &[], totals.hand_backs);
        samples.add("memory_bytes", &owner, &[("kind", "shared")], totals.memory.shared);
        samples.add("memory_bytes", &owner, &[("kind", "locked")], totals.memory.locked);
        samples.add("drained", &owner, &[], totals.drained.into());
    }
    samples.finish(OF_PROCESSES)
}
