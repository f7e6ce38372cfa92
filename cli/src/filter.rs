//! The options by which `stat`, `drain` and `resume` pick connections and processes.

use std::collections::BTreeSet;
use std::net::IpAddr;

use sidelane_core::rules::nearest;

use crate::process::{Network, Process};
use crate::reasons::{self, NO_LIBRARY};
use crate::survey::{self, Row};
use crate::warn;

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Filters")]
pub struct Filter {
    /// Only this process; may be repeated
    #[arg(short, long)]
    pub pid: Vec<i32>,
    /// Only programs of this name
    #[arg(long, value_name = "NAME")]
    program: Option<String>,
    /// Only connections with this port at either end
    #[arg(long)]
    port: Option<u16>,
    /// Only connections with this IP address at either end
    #[arg(long)]
    address: Option<IpAddr>,
    /// Only connections that are on this lane now
    #[arg(long, value_parser = ["rdma", "shm", "tcp"])]
    lane: Option<String>,
    /// Only connections that are on TCP for this reason
    #[arg(long)]
    reason: Option<String>,
    /// Only processes that have the library loaded
    #[arg(long)]
    preloaded: bool,
}

/// A filter matches either name, since a server may have rewritten its argv, and `comm` may be truncated.
fn names_of(process: &Process) -> [String; 2] {
    [String::from_utf8_lossy(&process.program()).into_owned(), process.short_name()]
}

impl Filter {
    pub fn admits(&self, row: &Row) -> bool {
        self.program.as_ref().is_none_or(|program| *program == row.program)
            && self.admits_connection(row)
            && !(self.preloaded && row.reason.as_deref() == Some(NO_LIBRARY))
    }

    fn admits_connection(&self, row: &Row) -> bool {
        let ends = [row.local, row.peer];
        self.port.is_none_or(|port| ends.iter().any(|end| end.port() == port))
            && self.address.is_none_or(|address| ends.iter().any(|end| end.ip() == address.to_canonical()))
            && self.lane.as_ref().is_none_or(|lane| *lane == row.lane)
            && (self.reason.is_none() || self.reason == row.reason)
    }

    /// Whether it picks a whole process: by its name, by one of its connections, or by a port that it listens on.
    pub fn picks(&self, process: &Process, network: &Network) -> bool {
        let is_named = self.program.as_ref().is_none_or(|program| names_of(process).contains(program));
        let listens = |port| process.sockets.iter().any(|inode| network.listeners.get(inode) == Some(&port));
        let needs_no_connection = self.address.is_none() && self.lane.is_none() && self.reason.is_none();
        let admits = |row: &Row| if is_named { self.admits_connection(row) } else { self.admits(row) };
        (is_named && needs_no_connection && self.port.is_none_or(listens))
            || survey::rows_of(process, network).iter().any(admits)
    }

    /// A later library may give a reason that this command does not know, so that is no error.
    pub fn warn_of_reason(&self) {
        if let Some(reason) = self.reason.as_deref().filter(|&reason| reasons::all().all(|known| known != reason)) {
            let meant = nearest(reason, reasons::all()).unwrap_or_default();
            warn(format_args!("`{reason}` is not a reason; did you mean `{meant}`?"));
        }
    }

    /// Explains an empty result. Call it only when nothing has matched.
    pub fn warn_of_program(&self, processes: &[Process], rows: &[Row]) {
        let Some(program) = &self.program else { return };
        let with_sockets = processes.iter().filter(|process| !process.sockets.is_empty());
        let names: BTreeSet<_> =
            with_sockets.flat_map(names_of).chain(rows.iter().map(|row| row.program.clone())).collect();
        if !names.contains(program) {
            let hint =
                nearest(program, names.iter().map(String::as_str)).map(|name| format!("; did you mean `{name}`?"));
            warn(format_args!("no program with a socket is named `{program}`{}", hint.unwrap_or_default()));
        }
    }
}
