//! What the log and the report say of a connection.

use log::Level;

use super::Connection;
use super::tapped::Tapped;
use crate::observe::report;
use crate::setup;
use crate::stream::Start;
use crate::sys::fd;
use crate::transport::Endpoints;
use crate::wire::Reason;

#[derive(Default)]
pub(super) struct Journal {
    pub tapped: Tapped,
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
        match self.stream.reason() {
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
                self.log(level, format_args!("{what}: {}", reason.name()));
            }
        }
    }

    fn lane_name(&self) -> &'static str {
        self.stream.best_lane().map_or("tcp", |kind| kind.name)
    }

    pub fn report_line(&mut self) -> Option<report::Line<'static>> {
        let (Endpoints { local, peer, .. }, (sent, received)) = (self.endpoints()?, self.stream.counts());
        let (lane, reason, cache) = (self.lane_name(), self.stream.reason(), self.stream.cache_counts());
        let (pid, program) = (setup::pid(), setup::program());
        let fabric = self.stream.best_lane().and_then(|kind| kind.fabric);
        Some(report::Line { pid, program, local, peer, lane, fabric, reason, sent, received, cache })
    }

    /// Writes the report line, once.
    pub(super) fn report(&mut self) {
        let Some(path) = &setup::get().report else { return };
        let is_due = match std::mem::replace(&mut self.journal.report, Report::Written) {
            Report::OnlyIfUsed => {
                self.traffic() != 0 || self.stream.best_lane().is_some() || self.descriptors.has_escaped()
            }
            Report::Owed => true,
            Report::Written => false,
        };
        if is_due
            && let Some(line) = self.report_line()
            && let Err(error) = fd::append(path, format!("{line}\n").as_bytes())
        {
            let error = std::io::Error::from_raw_os_error(error.0);
            self.log(Level::Error, format_args!("cannot write the report: {error}"));
        }
    }
}
