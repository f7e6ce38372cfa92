//! Connections and totals as tables. A process chooses its own strings, so all are escaped.

use sidelane_core::observe::report::Cache;
use sidelane_core::observe::text::Printable;
use sidelane_core::observe::totals::Connections;

use crate::survey::Row;
use crate::totals::ProcessTotals;

const UNKNOWN: &str = "-";

/// The columns before `first_number`, and DETAIL, are aligned to the left.
fn table<const N: usize>(
    headings: [&str; N],
    first_number: usize,
    is_shown: impl Fn(&str) -> bool,
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let lines: Vec<_> = [headings.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let columns: Vec<_> =
        (0..N).filter(|&column| is_shown(headings[column])).map(|column| (column, width(column))).collect();
    let pad = |cell: &str, column: usize, width| match column < first_number || headings[column] == "DETAIL" {
        true => format!("{cell:<width$}"),
        false => format!("{cell:>width$}"),
    };
    let join = |line: &[String; N]| {
        let cells: Vec<_> = columns.iter().map(|&(column, width)| pad(&line[column], column, width)).collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    lines.iter().map(join).collect()
}

/// Truncates the text, since one very long program name would widen every line.
fn text(text: &str) -> String {
    const LONGEST: usize = 40;
    Printable(text.chars().take(LONGEST).collect::<String>()).to_string()
}

fn text_or_dash(known: &Option<String>) -> String {
    text(known.as_deref().unwrap_or(UNKNOWN))
}

fn short_size(bytes: u64) -> String {
    match bytes.max(1).ilog(1024) {
        0 => bytes.to_string(),
        power => format!("{:.1}{}", bytes as f64 / 1024f64.powi(power as i32), char::from(b" KMGTPE"[power as usize])),
    }
}

pub fn connections(rows: &[&Row], with_rates: bool) -> String {
    const HEADINGS: [&str; 17] = [
        "PID", "PROGRAM", "LOCAL", "PEER", "LANE", "REASON", "TCP", "BCOPY", "ZCOPY", "RECV-Q", "SEND-Q", "CACHE",
        "SENT/S", "RECV/S", "FABRIC", "DEVICE", "DETAIL",
    ];
    let is_shown = |heading: &str| match heading {
        "SENT/S" | "RECV/S" => with_rates,
        "FABRIC" | "DEVICE" => rows.iter().any(|row| row.fabric.is_some()),
        "DETAIL" => rows.iter().any(|row| row.detail.is_some()),
        _ => true,
    };
    table(HEADINGS, 6, is_shown, rows.iter().map(|row| connection_cells(row)))
}

fn connection_cells(row: &Row) -> [String; 17] {
    let size = |bytes: Option<u64>| bytes.map_or(UNKNOWN.to_owned(), short_size);
    let both = row.sent.zip(row.received).map(|(sent, received)| sent.saturating_add(received));
    let cache = row.cache.filter(|cache| (cache.hits, cache.misses) != (0, 0));
    [
        row.pid.to_string(),
        text(&row.program),
        row.local.to_string(),
        row.peer.to_string(),
        text(&row.lane),
        text_or_dash(&row.reason),
        size(both.map(|bytes| bytes.tcp)),
        size(both.map(|bytes| bytes.bcopy)),
        size(both.map(|bytes| bytes.zcopy)),
        short_size(row.unread),
        short_size(row.unsent),
        cache.map_or(UNKNOWN.to_owned(), |Cache { hits, misses }| format!("{hits}/{}", hits.saturating_add(misses))),
        size(row.sent_per_second),
        size(row.received_per_second),
        text_or_dash(&row.fabric),
        text_or_dash(&row.device),
        Printable(row.detail.as_deref().unwrap_or(UNKNOWN)).to_string(),
    ]
}

/// A table of the processes, and one of their connections.
pub fn totals(all: &[ProcessTotals]) -> String {
    let process_cells = |ProcessTotals { pid, totals }: &ProcessTotals| {
        let both = totals.sent.saturating_add(totals.received);
        [
            pid.to_string(),
            text(&totals.program),
            if totals.drained { "drained" } else { "on" }.to_owned(),
            short_size(both.tcp),
            short_size(both.bcopy),
            short_size(both.zcopy),
            totals.switches.to_string(),
            totals.hand_backs.to_string(),
            short_size(totals.memory.shared),
            short_size(totals.memory.locked),
        ]
    };
    let group_cells = |ProcessTotals { pid, totals }: &ProcessTotals,
                       Connections { lane, reason, open, closed }: &Connections| {
        [pid.to_string(), text(&totals.program), text(lane), text_or_dash(reason), open.to_string(), closed.to_string()]
    };
    let groups =
        all.iter().flat_map(|process| process.totals.connections.iter().map(|group| group_cells(process, group)));
    let headings = ["PID", "PROGRAM", "STATE", "TCP", "BCOPY", "ZCOPY", "SWITCHES", "HAND-BACKS", "SHARED", "LOCKED"];
    let processes = table(headings, 3, |_| true, all.iter().map(process_cells));
    processes + "\n" + &table(["PID", "PROGRAM", "LANE", "REASON", "OPEN", "CLOSED"], 4, |_| true, groups)
}
