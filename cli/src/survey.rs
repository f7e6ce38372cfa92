//! Finds the connections in /proc, and asks each process's library to describe them.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use serde::Serialize;
use sidelane_core::config::{self, Config};
use sidelane_core::observe::Counts;
use sidelane_core::observe::report::{Cache, Line, OpenConnection};
use sidelane_core::observe::text::Printable;
use sidelane_core::rules::{Role, Verdict};
use sidelane_core::wire::Reason;
use sidelane_core::wire::inspect::ASK_CONNECTIONS;

use crate::process::{Network, Networks, Process, TcpSocket, canonical};
use crate::reasons::{NO_LIBRARY, UNTRACKED};

/// One end of a connection. What only the library can know is `None` if it does not answer.
#[derive(Serialize)]
pub struct Row {
    pub pid: i32,
    pub program: String,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub lane: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fabric: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    pub reason: Option<String>,
    pub detail: Option<String>,
    pub sent: Option<Counts>,
    pub received: Option<Counts>,
    pub unread: u64,
    pub unsent: u64,
    pub cache: Option<Cache>,
    pub sent_per_second: Option<u64>,
    pub received_per_second: Option<u64>,
    #[serde(skip)]
    inode: u64,
    /// Of the processes that hold one socket, the one that ranks highest is shown.
    #[serde(skip)]
    rank: (bool, Option<u64>),
}

type Answers = HashMap<(SocketAddr, SocketAddr), OpenConnection<'static>>;

/// The connections of these processes. One that several of them hold is there once.
pub fn rows(processes: &[Process], networks: &mut Networks) -> Vec<Row> {
    let mut by_inode = BTreeMap::<u64, Row>::new();
    for process in processes.iter().filter(|process| !process.sockets.is_empty()) {
        for row in rows_of(process, networks.of(process)) {
            if by_inode.get(&row.inode).is_none_or(|known| known.rank < row.rank) {
                by_inode.insert(row.inode, row);
            }
        }
    }
    let mut rows: Vec<_> = by_inode.into_values().collect();
    rows.sort_by_key(|row| (row.pid, row.local, row.peer));
    rows
}

pub fn rows_of(process: &Process, network: &Network) -> Vec<Row> {
    let sockets: Vec<_> = process.sockets.iter().filter_map(|inode| network.connections.get_key_value(inode)).collect();
    if sockets.is_empty() {
        return Vec::new();
    }
    let mut answers = ask(process, network).unwrap_or_else(|error| {
        eprintln!("sidelane: process {} does not answer: {}", process.pid, Printable(error));
        Answers::new()
    });
    let program = process.program();
    let rules = LazyCell::new(|| rules_of(process));
    let veto = LazyCell::new(|| process.veto());
    let row = |(&inode, socket): (&u64, &TcpSocket)| {
        let mut row = Row::of_kernel(process.pid, &program, inode, socket);
        match answers.remove(&(socket.local, socket.peer)) {
            Some(answer) => row.take_over(answer),
            None => row.infer_reason(rules.as_ref(), veto.as_deref(), network),
        }
        row
    };
    sockets.into_iter().map(row).collect()
}

fn ask(process: &Process, network: &Network) -> io::Result<Answers> {
    let mut answers = Answers::new();
    process.ask(network, ASK_CONNECTIONS, |line| {
        let answer: OpenConnection = serde_json::from_str(line)?;
        answers.insert((canonical(answer.report.local), canonical(answer.report.peer)), answer);
        Ok(())
    })?;
    Ok(answers)
}

/// The configuration that the process would read now, if it has the library.
fn rules_of(process: &Process) -> Option<Result<Config, config::Error>> {
    process.has_library().then(|| {
        let variables = process.variables();
        let variable = |name: &str| {
            let value = variables.get(std::ffi::OsStr::new(name))?;
            let is_path = matches!(name, "SIDELANE_CONFIG" | "LIBSDP_CONFIG_FILE") && !value.is_empty();
            Some(if is_path { process.path("cwd").join(value).into() } else { value.clone() })
        };
        Ok(Config::from_variables(&variable)?.for_program(&process.program()))
    })
}

impl Row {
    fn of_kernel(pid: i32, program: &[u8], inode: u64, socket: &TcpSocket) -> Self {
        Self {
            pid,
            program: String::from_utf8_lossy(program).into_owned(),
            local: socket.local,
            peer: socket.peer,
            lane: "tcp".to_owned(),
            fabric: None,
            device: None,
            reason: None,
            detail: None,
            sent: None,
            received: None,
            unread: socket.unread,
            unsent: socket.unsent,
            cache: None,
            sent_per_second: None,
            received_per_second: None,
            inode,
            rank: (false, None),
        }
    }

    /// A process that keeps every connection on TCP has no thread to ask, so its rules are read here.
    fn infer_reason(&mut self, rules: Option<&Result<Config, config::Error>>, veto: Option<&str>, network: &Network) {
        let is_server = network.listening_ports.contains(&self.local.port());
        let (role, address) = if is_server { (Role::Server, self.local) } else { (Role::Client, self.peer) };
        let (reason, detail) =
            match rules.map(|rules| rules.as_ref().map(|config| (config, config.decide(role, address)))) {
                None => (NO_LIBRARY, None),
                Some(Err(error)) => (Reason::BadConfig.name(), Some(error.to_string())),
                Some(Ok((config, decision))) => match decision.verdict() {
                    None => (Reason::NoRule.name(), config.place_of(decision)),
                    Some(Verdict::Tcp) => (Reason::Rule.name(), config.place_of(decision)),
                    Some(_) => (veto.unwrap_or(UNTRACKED), None),
                },
            };
        self.reason = Some(reason.to_owned());
        self.detail = detail;
    }

    fn take_over(&mut self, answer: OpenConnection) {
        let Line { program, lane, fabric, device, reason, detail, sent, received, cache, .. } = answer.report;
        self.program = program.into();
        self.lane = lane.into();
        self.fabric = fabric.map(Into::into);
        self.device = device;
        self.reason = reason.map(Into::into);
        self.detail = detail;
        self.sent = Some(sent);
        self.received = Some(received);
        self.unread = answer.unread;
        self.unsent = answer.unsent;
        self.cache = Some(cache);
        self.rank = (answer.is_owner, Some(sent.saturating_total().saturating_add(received.saturating_total())));
    }
}

/// Gives rates to the rows that were there `elapsed` ago.
pub fn add_rates(rows: &mut [Row], earlier: &[Row], elapsed: Duration) {
    let earlier: HashMap<_, _> = earlier.iter().map(|row| ((row.pid, row.inode), row)).collect();
    let rate = |now: Option<Counts>, then: Option<Counts>| {
        Some((now?.saturating_total().saturating_sub(then?.saturating_total()) as f64 / elapsed.as_secs_f64()) as u64)
    };
    for row in rows {
        if let Some(then) = earlier.get(&(row.pid, row.inode)) {
            row.sent_per_second = rate(row.sent, then.sent);
            row.received_per_second = rate(row.received, then.received);
        }
    }
}
