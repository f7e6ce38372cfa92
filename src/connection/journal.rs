//! What the log, the report and the totals say of a connection.

use log::Level;

use super::Io;
use super::ownership::Ownership;
use super::state::Origin;
use crate::config::units::Time;
use crate::durations;
use crate::observe::time::Utc;
use crate::observe::totals::{self, Tally};
use crate::observe::{report, report_file};
use crate::setup;
use crate::stream::{Start, Stream};
use crate::sys::clock::Instant;
use crate::sys::shortage::Shortage;
use crate::transport::Endpoints;
use crate::wire::Reason;

/// A detail can hold a path or a line of a rule file, and programs read a report line into a fixed buffer.
const LONGEST_DETAIL: usize = 200;

/// The name of a lane or "tcp", and why bytes go by TCP if any do.
pub type Path = (&'static str, Option<Reason>);

#[derive(Default)]
pub struct Journal {
    origin: Option<Origin>,
    shortage: Option<Shortage>,
    /// The detail that a search has given for its reason.
    explanation: Option<Box<(Reason, String)>>,
    /// The device of its latest rdma lane.
    device: Option<Box<str>>,
    /// When this process got the connection.
    since: Instant,
    /// What the process's totals have of it.
    counted: Tally,
    logged: Logged,
    report: Report,
}

/// Which way the bytes go, as far as that is settled.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Logged {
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

fn lane_name(stream: &Stream) -> &'static str {
    stream.accounts.best_lane().map_or("tcp", |kind| kind.name)
}

/// Why a connection is on TCP, as a person should be told.
impl Journal {
    pub(super) fn reason(&self, io: &Io, ownership: &Ownership) -> Option<Reason> {
        let accounts = &io.stream.accounts;
        let has_earned_lane =
            || accounts.latest_lane().is_some() || accounts.traffic() > setup::get().settings.switch_bytes;
        Some(match accounts.reason()? {
            Reason::LinkDown if accounts.latest_lane().is_some_and(|kind| kind.is_immediate) => Reason::PeerLeft,
            // An end that closes during the switch says this.
            Reason::ShortLived if accounts.has_peers_reason() => Reason::HalfClosed,
            Reason::ShortLived if io.stream.search.is_reluctant() => match &io.tcp.port {
                Some(port) if port.is_unanswered() => Reason::NoAnswer,
                _ => Reason::ShortLived,
            },
            // The stream has started anew, after another process has used the socket.
            Reason::ShortLived if has_earned_lane() => ownership.way_of_sharing().unwrap_or(Reason::NoAnswer),
            reason => reason,
        })
    }

    fn detail(&self, io: &Io, reason: Reason) -> Option<String> {
        use Reason::*;
        let setup = setup::get();
        let text = |text: &str| Some(text.to_owned());
        let folder = || setup.settings.shared_dir.path().map(|folder| folder.display().to_string());
        let detail = match reason {
            _ if let Some((_, detail)) = self.explanation.as_deref().filter(|it| it.0 == reason) => text(detail),
            ShortLived if io.stream.search.is_reluctant() => text("lanes have not paid on this port"),
            ShortLived | NotDrained | HalfClosed | Unproven | LinkDown | PeerLeft | BadPeer | Idle | Unused => None,
            Stalled => Some(format!("stall-time is {}", Time(io.stream.policy.timeouts.stall))),
            NoAnswer if io.stream.search.is_reluctant() => text("to earlier searches on this port"),
            NoAnswer => {
                let time = Instant::now().since(io.stream.search.since()?);
                (time < durations::BRIEF_SEARCH)
                    .then(|| format!("only {} ms into the search, so the peer may have it", time.as_millis()))
            }
            _ if io.stream.accounts.has_peers_reason() => text("at the other end"),
            SocketOption | ProtectedPath => text(io.options.kernel_only()?),
            NoResources => text(self.shortage?.describe()),
            IoUring if setup::vetoed() == Some(IoUring) => text("a ring whose requests cannot be seen"),
            IoUring => text("the socket was given to a ring"),
            SharedDir => folder(),
            NoSharedDir => folder().map(|folder| folder + " does not exist").or_else(|| text("shared-dir is off")),
            _ => setup.detail(reason, self.origin?.endpoints),
        };
        detail.map(|detail| detail.chars().take(LONGEST_DETAIL).collect())
    }

    /// The detail holds until the connection gets a lane.
    pub fn explain(&mut self, reason: Reason, detail: String) {
        self.explanation = Some(Box::new((reason, detail)));
    }

    pub fn name_device(&mut self, name: String) {
        self.device = Some(name.into());
    }

    pub(super) fn forget_explanation(&mut self) {
        self.explanation = None;
    }

    /// Keeps the limit that is behind the stream's reason, before the process meets another.
    pub(super) fn note_shortage(&mut self, io: &Io) {
        let is_short = io.stream.accounts.reason() == Some(Reason::NoResources);
        self.shortage = is_short.then(|| self.shortage.or_else(Shortage::last)).flatten();
    }

    /// The best lane that it has had.
    pub fn best_path(&self, io: &Io, ownership: &Ownership) -> Path {
        (lane_name(&io.stream), self.reason(io, ownership))
    }

    /// The lane that this process has it on now, or why it has none.
    pub fn present_path(&self, io: &Io, ownership: &Ownership) -> Path {
        match io.stream.is_live() {
            true => (lane_name(&io.stream), None),
            false => ("tcp", self.reason(io, ownership).or(ownership.is_dormant().then_some(Reason::Forked))),
        }
    }
}

impl Journal {
    /// The stream's counts start from nothing.
    pub(super) fn start(&mut self, origin: Option<Origin>, now: Instant) {
        self.origin = origin;
        self.since = now;
        self.counted = Tally::default();
    }

    /// The TCP handshake has succeeded.
    pub fn note_established(&mut self) {
        if self.report == Report::OnlyIfUsed {
            self.report = Report::Owed;
        }
    }

    pub(super) fn leave_report_to_relative(&mut self) {
        if self.report == Report::Owed {
            self.report = Report::OnlyIfUsed;
        }
    }

    #[inline]
    pub fn log(&self, level: Level, what: std::fmt::Arguments) {
        if level <= log::max_level()
            && let Some(Origin { endpoints: Endpoints { local, peer, .. }, .. }) = self.origin
        {
            log::log!(level, "{local} to {peer}: {what}");
        }
    }

    pub(super) fn log_changes(&mut self, io: &Io, ownership: &Ownership) {
        let stream = &io.stream;
        let path = match self.reason(io, ownership) {
            _ if stream.is_live() => Logged::Lane,
            // No answer is no news while a lane is sought or being set up.
            Some(_) if stream.search.is_seeking() => Logged::Unknown,
            Some(Reason::NoAnswer) if stream.session.lane_number().is_some() => Logged::Unknown,
            None | Some(Reason::ShortLived) => Logged::Unknown,
            Some(reason) => Logged::Tcp(reason),
        };
        let before = std::mem::replace(&mut self.logged, path);
        let is_required = self.origin.is_some_and(|origin| origin.start == Start::Required);
        match path {
            _ if path == before => {}
            Logged::Unknown => {}
            Logged::Lane => self.log(Level::Info, format_args!("on the {} lane", lane_name(stream))),
            Logged::Tcp(reason) => {
                let (level, what) = match stream.accounts.best_lane() {
                    _ if reason == Reason::BadPeer => (Level::Error, "reset"),
                    None if stream.lacks_required_lane() && stream.is_off_lane() => {
                        (Level::Error, "reset, as sdp requires a lane")
                    }
                    best if is_required && (before == Logged::Lane || best.is_none()) => {
                        (Level::Warn, "handed back to TCP")
                    }
                    _ => (Level::Info, "on TCP"),
                };
                if level <= log::max_level() {
                    let detail = self.detail(io, reason).map(|detail| format!(" ({detail})")).unwrap_or_default();
                    self.log(level, format_args!("{what}: {}{detail}", reason.name()));
                }
            }
        }
    }

    pub fn line(&self, io: &mut Io, (lane, reason): Path) -> Option<report::Line<'static>> {
        let Endpoints { local, peer, .. } = self.origin?.endpoints;
        let detail = reason.and_then(|reason| self.detail(io, reason));
        let Stream { accounts, loans, session, .. } = &mut *io.stream;
        let fabric = accounts.best_lane().filter(|kind| kind.name == lane).and_then(|kind| kind.fabric);
        Some(report::Line {
            pid: setup::pid(),
            program: String::from_utf8_lossy(setup::program()),
            local,
            peer,
            lane: lane.into(),
            fabric: fabric.map(Into::into),
            device: fabric.and(self.device.as_deref()).map(Into::into),
            reason: reason.map(|reason| reason.name().into()),
            detail,
            sent: accounts.sent,
            received: accounts.received,
            cache: loans.cache_counts(session).into(),
            time: Utc::now(),
            duration: Instant::now().since(self.since),
        })
    }

    /// Brings the process's totals up to date with a connection that goes on.
    pub fn add_to_totals(&mut self, io: &mut Io) {
        self.counted.raise_to(io.stream.settled_tally());
    }

    /// Counts the connection as closed, and writes its report line, once.
    pub(super) fn report(&mut self, io: &mut Io, ownership: &Ownership, has_escaped: bool) {
        let accounts = io.stream.accounts;
        self.counted.raise_to(accounts.tally());
        let is_due = match std::mem::replace(&mut self.report, Report::Written) {
            Report::OnlyIfUsed => accounts.traffic() != 0 || accounts.best_lane().is_some() || has_escaped,
            Report::Owed => true,
            Report::Written => false,
        };
        if !is_due || self.origin.is_none() {
            return;
        }
        self.note_shortage(io);
        let (lane, reason) = match self.best_path(io, ownership) {
            // A lane that has carried nothing does not count.
            (_, reason) if accounts.best_lane().is_some() && accounts.traffic_on_lanes() == 0 => {
                ("tcp", reason.or(Some(Reason::Unused)))
            }
            path => path,
        };
        totals::count_closed(lane, reason);
        if let Some(path) = &setup::get().report
            && let Some(line) = self.line(io, (lane, reason))
            && let Err(error) = report_file::append(path, &format!("{line}\n"))
        {
            let error = std::io::Error::from_raw_os_error(error.0);
            self.log(Level::Error, format_args!("cannot write the report: {error}"));
        }
    }
}
