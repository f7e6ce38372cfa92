//! Rows as a table, as JSON, and as Prometheus text. A process chooses its own strings, so all are escaped.

use std::collections::BTreeMap;

use sidelane_core::observe::text::{Printable, is_control};

use super::survey::Row;
use crate::account::{Bytes, Cache};

const UNKNOWN: &str = "-";
const HEADINGS: [&str; 15] = [
    "PID", "PROGRAM", "LOCAL", "PEER", "LANE", "REASON", "TCP", "BCOPY", "ZCOPY", "RECV-Q", "SEND-Q", "CACHE",
    "SENT/S", "RECV/S", "FABRIC",
];
/// The columns before this one are aligned to the left.
const FIRST_NUMBER: usize = 6;

pub fn table(rows: &[&Row], with_rates: bool) -> String {
    let lines: Vec<_> = [HEADINGS.map(String::from)].into_iter().chain(rows.iter().map(|row| cells(row))).collect();
    let is_shown = |&column: &usize| match HEADINGS[column] {
        "SENT/S" | "RECV/S" => with_rates,
        "FABRIC" => rows.iter().any(|row| row.fabric.is_some()),
        _ => true,
    };
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let columns: Vec<_> = (0..HEADINGS.len()).filter(is_shown).map(|column| (column, width(column))).collect();
    let pad = |cell: &str, column, width| match column < FIRST_NUMBER {
        true => format!("{cell:<width$}"),
        false => format!("{cell:>width$}"),
    };
    let join = |line: &[String; 15]| {
        columns.iter().map(|&(column, width)| pad(&line[column], column, width)).collect::<Vec<_>>().join("  ") + "\n"
    };
    lines.iter().map(join).collect()
}

fn cells(row: &Row) -> [String; 15] {
    /// A program's name can be as long as it likes, and would widen every line.
    const LONGEST_TEXT: usize = 40;
    let text = |text: &str| Printable(text.chars().take(LONGEST_TEXT).collect::<String>()).to_string();
    let size = |bytes: Option<u64>| bytes.map_or(UNKNOWN.to_owned(), short_size);
    let both = row.sent.zip(row.received).map(|(mut both, received)| {
        both += received;
        both
    });
    let cache = row.cache.filter(|cache| (cache.hits, cache.misses) != (0, 0));
    [
        row.pid.to_string(),
        text(&row.program),
        row.local.to_string(),
        row.peer.to_string(),
        text(&row.lane),
        text(row.reason.as_deref().unwrap_or(UNKNOWN)),
        size(both.map(|bytes| bytes.tcp)),
        size(both.map(|bytes| bytes.bcopy)),
        size(both.map(|bytes| bytes.zcopy)),
        short_size(row.unread),
        short_size(row.unsent),
        cache.map_or(UNKNOWN.to_owned(), |Cache { hits, misses }| format!("{hits}/{}", hits.saturating_add(misses))),
        size(row.sent_per_second),
        size(row.received_per_second),
        text(row.fabric.as_deref().unwrap_or(UNKNOWN)),
    ]
}

fn short_size(bytes: u64) -> String {
    match bytes.max(1).ilog(1024) {
        0 => bytes.to_string(),
        power => format!("{:.1}{}", bytes as f64 / 1024f64.powi(power as i32), char::from(b" KMGTPE"[power as usize])),
    }
}

/// JSON itself asks only for the ASCII controls to be escaped.
pub fn json(rows: &[&Row]) -> serde_json::Result<String> {
    let mut text = String::new();
    for c in serde_json::to_string(rows)?.chars() {
        if is_control(c) { text += &format!("\\u{:04x}", u32::from(c)) } else { text.push(c) }
    }
    Ok(text + "\n")
}

/// A hand-back moves bytes from a lane's count to TCP's, so those counts are gauges.
const METRICS: [(&str, &str, &str); 5] = [
    ("info", "gauge", "The lane that a connection is on, or the reason why it is on TCP."),
    ("bytes", "gauge", "Bytes so far, by direction and by the path that they took."),
    ("queue_bytes", "gauge", "Bytes that the program has not read, or the peer has not got."),
    ("cache_hits_total", "counter", "Zero-copy buffers that were registered already."),
    ("cache_misses_total", "counter", "Zero-copy buffers that had to be registered."),
];

pub fn prometheus(rows: &[&Row]) -> String {
    let mut samples = BTreeMap::<&str, String>::new();
    for row in rows {
        let Row { pid, local, peer, .. } = row;
        let connection = format!(r#"pid="{pid}",program="{}",local="{local}",peer="{peer}""#, label(&row.program));
        let mut add = |name, labels: &str, value: u64| {
            *samples.entry(name).or_default() +=
                &format!("sidelane_connection_{name}{{{connection}{labels}}} {value}\n");
        };
        let reason = label(row.reason.as_deref().unwrap_or_default());
        let fabric = row.fabric.as_ref().map(|fabric| format!(r#",fabric="{}""#, label(fabric))).unwrap_or_default();
        add("info", &format!(r#",lane="{}",reason="{reason}"{fabric}"#, label(&row.lane)), 1);
        for (direction, bytes) in [("sent", row.sent), ("received", row.received)] {
            for (path, count) in bytes.into_iter().flat_map(Bytes::by_path) {
                add("bytes", &format!(r#",direction="{direction}",path="{path}""#), count);
            }
        }
        add("queue_bytes", r#",queue="unread""#, row.unread);
        add("queue_bytes", r#",queue="unsent""#, row.unsent);
        if let Some(Cache { hits, misses }) = row.cache {
            add("cache_hits_total", "", hits);
            add("cache_misses_total", "", misses);
        }
    }
    let family = |(name, kind, help)| {
        let samples = samples.remove(name).unwrap_or_default();
        format!("# HELP sidelane_connection_{name} {help}\n# TYPE sidelane_connection_{name} {kind}\n{samples}")
    };
    METRICS.map(family).concat()
}

fn label(text: &str) -> String {
    Printable(text).to_string().replace('\\', r"\\").replace('"', "\\\"")
}
