//! A process's configuration: its rule file and its variables.

mod error;
mod file;
mod load;
mod misspelling;
mod networks;
mod settings;
#[cfg(test)]
mod tests;
pub mod units;

use std::ffi::CString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

pub use error::{Error, Problem};
pub use file::{DEFAULT_FILES, MAX_FILE_SIZE};
use load::Loader;
pub use load::Variables;
pub use misspelling::Misspelling;
pub use networks::Networks;
pub use settings::{LaneChoice, Settings, SharedDir};

use crate::observe::logger;
use crate::rules::{Hosts, Resolver, Role, Rule, Verdict, allows_a_lane};

/// The default is that of a process with no file and no variables: `both` for everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub settings: Settings,
    /// The absolute path of the report file.
    pub report: Option<PathBuf>,
    pub log: logger::Options,
    file: Option<PathBuf>,
    rules: Vec<Rule>,
    /// The libsdp variable that makes every connection `sdp`.
    forced_by: Option<&'static str>,
}

/// What decides a connection's verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision<'a> {
    /// This variable is set, and overrides the rules.
    Forced(&'static str),
    NoFile,
    Rule(&'a Rule),
    NoMatch,
}

impl Decision<'_> {
    /// `None` when no rule matches.
    pub fn verdict(self) -> Option<Verdict> {
        match self {
            Decision::Forced(_) => Some(Verdict::Sdp),
            Decision::NoFile => Some(Verdict::Both),
            Decision::Rule(rule) => Some(rule.verdict),
            Decision::NoMatch => None,
        }
    }
}

impl Config {
    /// What a process with these variables would get.
    pub fn from_variables(variables: &Variables) -> Result<Config, Error> {
        Loader::default().environment(variables, &DEFAULT_FILES).finish()
    }

    /// Reads one file, which may be a pipe, and no variables.
    pub fn from_file(path: &Path) -> Result<Config, Error> {
        Loader::default().file(path, file::read(path), &mut file::resolve).finish()
    }

    /// Parses the content of a rule file. `name` only labels it.
    pub fn from_bytes(name: &Path, bytes: &[u8], resolve: &mut Resolver) -> Result<Config, Error> {
        Loader::default().file(name, Ok(bytes), resolve).finish()
    }

    /// Drops the rules for other programs. Until this is called, every rule applies.
    pub fn for_program(mut self, base_name: &[u8]) -> Config {
        // A name with a NUL cannot come from argv, and then only `*` matches.
        let base_name = CString::new(base_name).unwrap_or_default();
        self.rules.retain(|rule| rule.program.matches(&base_name));
        self.rules.shrink_to_fit();
        self
    }

    /// The verdict on a client's destination or a server's local address, or `None` when no rule matches.
    pub fn verdict(&self, role: Role, addr: SocketAddr) -> Option<Verdict> {
        self.decide(role, addr).verdict()
    }

    /// Like [`Config::verdict`], and says why. Neither allocates.
    pub fn decide(&self, role: Role, addr: SocketAddr) -> Decision<'_> {
        match (self.forced_by, &self.file) {
            (Some(variable), _) => Decision::Forced(variable),
            (None, None) => Decision::NoFile,
            _ => self.rules.iter().find(|rule| rule.matches(role, addr)).map_or(Decision::NoMatch, Decision::Rule),
        }
    }

    /// Whether a connection that is accepted on `port` may wait for its lane, at any local address. It assumes that the
    /// client has the same rules.
    pub fn may_wait_on(&self, port: u16) -> bool {
        let on_port = |role| self.rules.iter().filter(move |rule| rule.role == role && rule.ports.contains(port));
        let holds_first_bytes = |verdict| matches!(verdict, Verdict::Eager | Verdict::Sdp);
        let both_waits = self.settings.eager || on_port(Role::Client).any(|rule| holds_first_bytes(rule.verdict));
        let waits = |verdict| holds_first_bytes(verdict) || (verdict == Verdict::Both && both_waits);
        let mut rules = on_port(Role::Server);
        match (self.forced_by, &self.file) {
            (Some(_), _) => true,
            (None, None) => waits(Verdict::Both),
            _ => rules
                .find(|rule| waits(rule.verdict) || rule.hosts == Hosts::Any)
                .is_some_and(|rule| waits(rule.verdict)),
        }
    }

    /// The rule file, and the line of the rule if one has decided.
    pub fn place_of(&self, decision: Decision) -> Option<String> {
        let file = self.file()?.display();
        Some(if let Decision::Rule(rule) = decision { format!("{file}:{}", rule.line) } else { file.to_string() })
    }

    /// Whether the rules let any connection leave TCP.
    pub fn allows_a_lane(&self) -> bool {
        self.forced_by.is_some() || self.file.is_none() || allows_a_lane(&self.rules)
    }

    /// The rule file, as it was named.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// The rules, in the file's order.
    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }
}
