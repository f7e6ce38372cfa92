//! What the log, the report and the totals say of a connection.

use log::Level;

use super::Connection;
use super::tapped::Tapped;
use crate::observe::totals::{self, Tally};
use crate::observe::{report, report_file};
use crate::setup;
use crate::stream::Start;
use crate::sys::clock::Instant;
use crate::sys::shortage::Shortage;
use crate::transport::Endpoints;
use crate::wire::Reason;

#[derive(Default)]
pub(super) struct Journal {
    pub tapped: Tapped,
    pub shortage: Option<Shortage>,
    /// The detail that a search has given for its reason.
    pub explanation: Option<Box<(Reason, String)>>,
    /// When this process got the connection.
    since: Instant,
    /// What the process's totals have of it.
    counted: Tally,
    logged: Path,
    report: Report,
}

/// Which way the bytes go, as far as that is settled.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Path {
    #[default]
    Unknown,
    Lane,
    Tcp(Reason),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Report {
    /// The connection may never have been made, or this process may only hold it for another.
    #[default]
    OnlyIfUsed,
    Owed,
    Written,
}

impl Journal {
    /// The stream's counts start from nothing.
    pub fn start(&mut self, now: Instant) {
        self.since = now;
        self.counted = Tally::default();
    }

    pub fn leave_report_to_relative(&mut self) {
        if self.report == Report::Owed {
            self.report = Report::OnlyIfUsed;
        }
    }
}

impl Connection {
    /// The TCP handshake has succeeded.
    pub fn note_established(&mut self) {
        if self.journal.report == Report::OnlyIfUsed {
            self.journal.report = Report::Owed;
        }
    }

    #[inline]
    pub fn log(&self, level: Level, what: std::fmt::Arguments) {
        if level <= log::max_level()
            && let Some(Endpoints { local, peer, .. }) = self.endpoints()
        {
            log::log!(level, "{local} to {peer}: {what}");
        }
    }

    fn path(&self) -> Path {
        match self.reason() {
            _ if self.stream.is_live() => Path::Lane,
            // No answer is no news while a lane is sought or being set up.
            Some(_) if self.stream.needs().seeking => Path::Unknown,
            Some(Reason::NoAnswer) if self.stream.lane_number().is_some() => Path::Unknown,
            None | Some(Reason::ShortLived) => Path::Unknown,
            Some(reason) => Path::Tcp(reason),
        }
    }

    pub(super) fn log_changes(&mut self) {
        let path = self.path();
        let before = std::mem::replace(&mut self.journal.logged, path);
        let is_required = self.origin().is_some_and(|origin| origin.start == Start::Required);
        match path {
            _ if path == before => {}
            Path::Unknown => {}
            Path::Lane => self.log(Level::Info, format_args!("on the {} lane", self.lane_name())),
            Path::Tcp(reason) => {
                let (level, what) = match self.stream.best_lane() {
                    _ if reason == Reason::BadPeer => (Level::Error, "reset"),
                    None if self.stream.lacks_required_lane() && self.stream.is_off_lane() => {
                        (Level::Error, "reset, as sdp requires a lane")
                    }
                    best if is_required && (before == Path::Lane || best.is_none()) => {
                        (Level::Warn, "handed back to TCP")
                    }
                    _ => (Level::Info, "on TCP"),
                };
                if level <= log::max_level() {
                    let detail = self.detail(reason).map(|detail| format!(" ({detail})")).unwrap_or_default();
                    self.log(level, format_args!("{what}: {}{detail}", reason.name()));
                }
            }
        }
    }

    fn lane_name(&self) -> &'static str {
        self.stream.best_lane().map_or("tcp", |kind| kind.name)
    }

    /// With the best lane that it has had.
    pub fn report_line(&mut self) -> Option<report::Line<'static>> {
        self.line((self.lane_name(), self.reason()))
    }

    /// With the lane that it is on now.
    pub fn present_line(&mut self) -> Option<report::Line<'static>> {
        self.line(self.present_path())
    }

    /// The lane that this process has it on now, or why it has none.
    pub fn present_path(&self) -> (&'static str, Option<Reason>) {
        match self.is_ours() {
            true if self.stream.is_live() => (self.lane_name(), None),
            is_ours => ("tcp", self.reason().or((!is_ours).then_some(Reason::Forked))),
        }
    }

    /// A lane that has carried nothing does not count.
    fn final_path(&self) -> (&'static str, Option<Reason>) {
        let (sent, received) = self.stream.counts();
        match self.stream.best_lane() {
            Some(_) if sent.on_lane() + received.on_lane() == 0 => ("tcp", self.reason().or(Some(Reason::Unused))),
            _ => (self.lane_name(), self.reason()),
        }
    }

    fn line(&mut self, (lane, reason): (&'static str, Option<Reason>)) -> Option<report::Line<'static>> {
        let (Endpoints { local, peer, .. }, (sent, received)) = (self.endpoints()?, self.stream.counts());
        Some(report::Line {
            pid: setup::pid(),
            program: String::from_utf8_lossy(setup::program()),
            local,
            peer,
            lane: lane.into(),
            fabric: self
                .stream
                .best_lane()
                .filter(|kind| kind.name == lane)
                .and_then(|kind| kind.fabric)
                .map(Into::into),
            reason: reason.map(|reason| reason.name().into()),
            detail: reason.and_then(|reason| self.detail(reason)),
            sent,
            received,
            cache: self.stream.cache_counts().into(),
            time: crate::observe::time::Utc::now(),
            duration: Instant::now().since(self.journal.since),
        })
    }

    /// Brings the process's totals up to date with a connection that goes on.
    pub fn add_to_totals(&mut self) {
        self.journal.counted.raise_to(self.stream.settled_tally());
    }

    /// Counts the connection as closed, and writes its report line, once.
    pub(super) fn report(&mut self) {
        self.journal.counted.raise_to(self.stream.tally());
        let is_due = match std::mem::replace(&mut self.journal.report, Report::Written) {
            Report::OnlyIfUsed => {
                self.traffic() != 0 || self.stream.best_lane().is_some() || self.descriptors.has_escaped()
            }
            Report::Owed => true,
            Report::Written => false,
        };
        if !is_due || self.origin().is_none() {
            return;
        }
        self.note_shortage();
        let (lane, reason) = self.final_path();
        totals::count_closed(lane, reason);
        if let Some(path) = &setup::get().report
            && let Some(line) = self.line((lane, reason))
            && let Err(error) = report_file::append(path, &format!("{line}\n"))
        {
            let error = std::io::Error::from_raw_os_error(error.0);
            self.log(Level::Error, format_args!("cannot write the report: {error}"));
        }
    }
}
