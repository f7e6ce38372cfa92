//! The rule language: libsdp's `use` and `log`, the JDK's `bind` and `connect`, and `set`.
//!
//! [`decode`] turns a file's bytes into text, [`parse`] turns the text into [`Statement`]s and [`Mistake`]s, and
//! [`Rule::matches`] judges a connection. Nothing here does I/O: host names go to a resolver that the caller supplies.

mod address;
mod encoding;
mod lint;
mod mistake;
mod parse;
mod program;
mod space;
mod words;

use std::fmt;
use std::net::SocketAddr;

pub use address::{Hosts, Ports, Subnet};
pub use encoding::decode;
pub use lint::{Finding, allows_a_lane, lint};
pub use mistake::{Flaw, Mistake, Place, nearest};
pub(crate) use mistake::{Quoted, keyword};
pub use parse::{Resolver, Statement, parse};
pub use program::Program;
pub(crate) use space::is_space;
pub use words::Word;

/// What becomes of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The kernel alone.
    Tcp,
    /// Start on TCP, and switch to a lane if there is one.
    Both,
    /// As `Both`, and the first bytes wait briefly for the lane.
    Eager,
    /// A lane is required.
    Sdp,
}

/// Which end of a connection is judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The end that connects, judged on its destination.
    Client,
    /// The end that accepts, judged on its local address.
    Server,
}

/// One `use`, `bind` or `connect` statement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub verdict: Verdict,
    pub role: Role,
    pub program: Program,
    pub hosts: Hosts,
    pub ports: Ports,
    /// Where the rule stands in its file, from 1.
    pub line: usize,
}

impl Rule {
    /// Whether the rule covers this connection. The program is the same for every connection of a process, so it is
    /// matched apart, and once.
    pub fn matches(&self, role: Role, addr: SocketAddr) -> bool {
        self.role == role && self.ports.contains(addr.port()) && self.hosts.contains(addr.ip())
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Verdict::Tcp => "tcp",
            Verdict::Both => "both",
            Verdict::Eager => "eager",
            Verdict::Sdp => "sdp",
        })
    }
}

impl fmt::Display for Role {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Role::Client => "client",
            Role::Server => "server",
        })
    }
}

/// The rule in one canonical spelling, which parses back to the same rule.
impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Rule { verdict, role, program, hosts, ports, .. } = self;
        match (hosts, role) {
            (Hosts::Named { .. }, Role::Client) => write!(out, "connect {hosts} {ports}"),
            (Hosts::Named { .. }, Role::Server) => write!(out, "bind {hosts} {ports}"),
            _ => write!(out, "use {verdict} {role} {program} {hosts}:{ports}"),
        }
    }
}
