//! Finds the connections in /proc, and asks each process's library for its account of them.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sidelane_core::config::{self, Config};
use sidelane_core::observe::text::Printable;
use sidelane_core::rules::{Role, Verdict};
use sidelane_core::wire::Reason;

use crate::account::{Account, Bytes, Cache};
use crate::process::{self, Network, Process, TcpSocket};
use crate::reasons::{NO_LIBRARY, UNTRACKED};

/// One end of a connection. What only the library can know is `None` where it gives no account.
#[derive(Serialize)]
pub struct Row {
    pub pid: i32,
    pub program: String,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub lane: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fabric: Option<String>,
    pub reason: Option<String>,
    pub sent: Option<Bytes>,
    pub received: Option<Bytes>,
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

#[derive(Deserialize)]
struct Answer {
    report: Account,
    is_owner: bool,
    unread: u64,
    unsent: u64,
}

type Answers = HashMap<(SocketAddr, SocketAddr), Answer>;

/// The connections of these processes, or with none named, of all that this user may see.
pub fn rows(pids: &[i32]) -> Result<Vec<Row>> {
    let processes: Vec<_> = match pids {
        [] => process::all_pids().context("cannot read /proc")?.into_iter().flat_map(Process::open).collect(),
        _ => (pids.iter())
            .map(|&pid| Process::open(pid).with_context(|| format!("cannot look into process {pid}")))
            .collect::<Result<_>>()?,
    };
    let (mut networks, mut by_inode) = (HashMap::new(), BTreeMap::<u64, Row>::new());
    for process in processes.iter().filter(|process| !process.sockets.is_empty()) {
        let network = networks.entry(&process.network).or_insert_with(|| process.read_network());
        for row in rows_of(process, network) {
            if by_inode.get(&row.inode).is_none_or(|known| known.rank < row.rank) {
                by_inode.insert(row.inode, row);
            }
        }
    }
    let mut rows: Vec<_> = by_inode.into_values().collect();
    rows.sort_by_key(|row| (row.pid, row.local, row.peer));
    Ok(rows)
}

fn rows_of(process: &Process, network: &Network) -> Vec<Row> {
    let sockets: Vec<_> = process.sockets.iter().filter_map(|inode| network.connections.get_key_value(inode)).collect();
    if sockets.is_empty() {
        return Vec::new();
    }
    let mut answers = ask(process, network).unwrap_or_else(|error| {
        eprintln!("sidelane: process {} does not answer: {}", process.pid, Printable(error));
        Answers::new()
    });
    let (program, rules) = (process.program(), std::cell::LazyCell::new(|| rules_of(process)));
    let row = |(&inode, socket): (&u64, &TcpSocket)| {
        let mut row = Row::of_kernel(process.pid, &program, inode, socket);
        match answers.remove(&(socket.local, socket.peer)) {
            Some(answer) => row.take_over(answer),
            None => row.reason = Some(infer_reason(rules.as_ref(), socket, network).to_owned()),
        }
        row
    };
    sockets.into_iter().map(row).collect()
}

fn ask(process: &Process, network: &Network) -> io::Result<Answers> {
    let mut answers = Answers::new();
    let Some(mut stream) = process.call(network)? else { return Ok(answers) };
    stream.write_all(&[0])?;
    // /proc knows neither scopes nor mapped addresses.
    let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    // The process is not trusted to stop.
    let most = (process.sockets.len() as u64 + 1024) * 4096;
    for line in BufReader::new(io::Read::take(stream, most)).lines() {
        let line = line?;
        if line.is_empty() {
            return Ok(answers);
        }
        let answer: Answer = serde_json::from_str(&line)?;
        answers.insert((plain(answer.report.local), plain(answer.report.peer)), answer);
    }
    Err(io::ErrorKind::UnexpectedEof.into())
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

/// A process whose rules keep every connection on TCP has no thread to ask, so the rules are read here.
fn infer_reason(rules: Option<&Result<Config, config::Error>>, socket: &TcpSocket, network: &Network) -> &'static str {
    let is_server = network.listening_ports.contains(&socket.local.port());
    let (role, address) = if is_server { (Role::Server, socket.local) } else { (Role::Client, socket.peer) };
    match rules.map(|rules| rules.as_ref().map(|config| config.verdict(role, address))) {
        None => NO_LIBRARY,
        Some(Err(_)) => Reason::BadConfig.name(),
        Some(Ok(None)) => Reason::NoRule.name(),
        Some(Ok(Some(Verdict::Tcp))) => Reason::Rule.name(),
        Some(Ok(Some(_))) => UNTRACKED,
    }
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
            reason: None,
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

    fn take_over(&mut self, answer: Answer) {
        let Account { program, lane, fabric, reason, sent, received, cache, .. } = answer.report;
        self.program = program;
        self.lane = lane;
        self.fabric = fabric;
        self.reason = reason;
        self.sent = Some(sent);
        self.received = Some(received);
        self.unread = answer.unread;
        self.unsent = answer.unsent;
        self.cache = Some(cache);
        self.rank = (answer.is_owner, Some(sent.total().saturating_add(received.total())));
    }
}

/// Gives rates to the rows that were there `elapsed` ago.
pub fn add_rates(rows: &mut [Row], earlier: &[Row], elapsed: Duration) {
    let earlier: HashMap<_, _> = earlier.iter().map(|row| ((row.pid, row.inode), row)).collect();
    let rate = |now: Option<Bytes>, then: Option<Bytes>| {
        Some((now?.total().saturating_sub(then?.total()) as f64 / elapsed.as_secs_f64()) as u64)
    };
    for row in rows {
        if let Some(then) = earlier.get(&(row.pid, row.inode)) {
            row.sent_per_second = rate(row.sent, then.sent);
            row.received_per_second = rate(row.received, then.received);
        }
    }
}
