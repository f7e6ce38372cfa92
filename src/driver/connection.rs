//! One TCP socket of the program, under all its descriptors.

use std::os::fd::RawFd;

use smallvec::SmallVec;

use super::blocking::Blocking;
use super::idle::Idleness;
use super::interest::Interests;
use super::requests::Requests;
use super::share::Share;
use super::tapped::Tapped;
use super::waker::Sleepers;
use super::watched::Watched;
use super::{Handle, Tcp, setup};
use crate::observe::log::{self, Level};
use crate::observe::{Counts, report};
use crate::stream::{Needs, Start, Stream};
use crate::sys::clock::Instant;
use crate::sys::fd;
use crate::sys::private::PrivateFd;
use crate::transport::Endpoints;
use crate::wire::Reason;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Fresh,
    Listening,
    Connected,
    /// The program is done with it. It lives on until its stream has settled.
    Closed,
}

pub struct Connection {
    pub stream: Stream,
    pub tcp: Tcp,
    pub stage: Stage,
    pub endpoints: Option<Endpoints>,
    /// The program's descriptors.
    pub fds: SmallVec<[RawFd; 2]>,
    /// Keeps the socket open while it is `Closed`.
    pub keeper: Option<PrivateFd>,
    /// Whether it was made with AF_INET_SDP or AF_INET6_SDP.
    pub by_family: bool,
    /// Why it will stay on TCP once it is connected. A listener passes this on.
    pub veto: Option<Reason>,
    /// Whether the TCP handshake is known to have succeeded.
    pub established: bool,
    pub has_escaped: bool,
    /// `None` follows measured costs.
    pub zcopy_threshold: Option<usize>,
    pub requests: Option<Box<Requests>>,
    /// The program's SO_SNDBUF, if it has set one.
    pub send_limit: usize,
    /// The program's SO_RCVLOWAT, and the kernel's, which is 1 while a record may come.
    pub low_water: usize,
    pub(super) kernel_low_water: usize,
    /// Calls that are in the kernel by themselves. One that began before connect could swallow a record.
    pub direct_calls: u32,
    pub interests: Interests,
    pub sleepers: Sleepers,
    /// A woken call leaves the bell to the next sleep, so that its answer goes out one system call sooner.
    pub bell_has_rung: bool,
    pub(super) start: Start,
    pub(super) share: Option<Share>,
    pub(super) watched: Watched,
    pub(super) idleness: Option<Idleness>,
    pub(super) tapped: Tapped,
    pub blocking: Blocking,
    /// The stream's revision that watchers know of.
    published: u32,
    /// Whether unlocking has work to do whatever the revision.
    pub(super) dirty: bool,
    /// Whether calls go straight to the kernel.
    direct: bool,
    logged: (bool, Option<Reason>),
    reported: bool,
}

impl Connection {
    pub fn new(fd: RawFd, nonblocking: bool) -> Self {
        let setup = setup::get();
        let stream = Stream::new(setup.policy(Start::Lazy, None), Instant::default());
        Self {
            published: stream.revision(),
            stream,
            tcp: Tcp { fd, saved_linger: None },
            stage: Stage::Fresh,
            endpoints: None,
            fds: [fd].into_iter().collect(),
            keeper: None,
            by_family: false,
            veto: (fd <= 2).then_some(Reason::Stdio),
            established: false,
            has_escaped: false,
            zcopy_threshold: setup.settings.zcopy_threshold,
            requests: None,
            send_limit: usize::MAX,
            bell_has_rung: false,
            low_water: 1,
            kernel_low_water: 1,
            direct_calls: 0,
            idleness: None,
            tapped: Tapped::default(),
            interests: Interests::default(),
            sleepers: Sleepers::default(),
            start: Start::Lazy,
            share: None,
            watched: Watched::default(),
            blocking: Blocking::new(nonblocking),
            dirty: false,
            direct: true,
            logged: (false, None),
            reported: false,
        }
    }

    /// Starts the stream of a socket that is connected, or connecting.
    pub fn begin(&mut self, endpoints: Endpoints, verdict: Result<Start, Reason>) {
        let veto = self.veto.or_else(setup::vetoed).or((self.direct_calls != 0).then_some(Reason::UntrackedIo));
        let verdict = verdict.and_then(|start| veto.map_or(Ok(start), Err));
        self.start = verdict.unwrap_or(Start::Lazy);
        self.stream = Stream::new(setup::get().policy(self.start, Some(&endpoints)), Instant::now());
        self.stream.limit_sending(self.send_limit);
        if let Err(reason) = verdict {
            self.stream.pin(reason);
        }
        (self.stage, self.endpoints, self.direct, self.dirty) =
            (Stage::Connected, Some(endpoints), verdict.is_err(), true);
        self.interests.forget_reports();
        self.log(Level::Connection, format_args!("opened"));
    }

    /// Makes it fresh again, after a connect that failed.
    pub fn abandon(&mut self) {
        self.stream = Stream::new(setup::get().policy(Start::Lazy, None), Instant::default());
        self.stream.pin(Reason::ShortLived);
        (self.stage, self.endpoints, self.direct, self.dirty) = (Stage::Fresh, None, true, true);
    }

    /// Whether the kernel alone serves it.
    #[inline]
    pub fn is_direct(&self) -> bool {
        self.direct
    }

    /// Whether the program's calls go through the stream.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.stage == Stage::Connected && !self.direct
    }

    /// Whether it is closed, and still needs its socket.
    pub fn is_unsettled(&self) -> bool {
        self.stage == Stage::Closed && !self.direct && self.is_ours() && !self.stream.is_settled()
    }

    /// Whether this process may use the stream without asking another.
    #[inline]
    pub fn is_ours(&self) -> bool {
        self.share.as_ref().is_none_or(|share| share.is_owned() || self.direct)
    }

    /// The lane's bell is readable. Quieting it hides it from all other waiters, so they are woken.
    pub fn answer_bell(&mut self) {
        self.bell_has_rung = false;
        // Until the members are hot, only the bell shows that they may be ready.
        self.heat_interests();
        if self.is_ours() {
            self.stream.handle_bell(&mut self.tcp);
        }
        self.dirty |= self.requests.is_some();
        self.sleepers.wake();
    }

    pub(super) fn notify(&mut self) {
        self.sleepers.wake();
        self.interests.heat();
    }

    /// Makes unlocking look at everything.
    pub fn touch(&mut self) {
        self.dirty = true;
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.dirty || self.stream.revision() != self.published
    }

    /// Tells all who watch the connection what has changed. Returns whether it has ended.
    pub(super) fn publish(&mut self, handle: Handle) -> bool {
        self.dirty = false;
        let is_open = matches!(self.stage, Stage::Connected | Stage::Closed) && !self.direct && self.is_ours();
        if self.stage == Stage::Closed && (!is_open || self.stream.is_settled()) {
            self.watched.clear(handle);
            self.leave_share();
            self.report();
            self.sleepers.wake();
            // At exit the descriptors stay open, and other threads must keep finding the connection closed.
            self.published = self.stream.revision();
            return self.fds.is_empty();
        }
        if is_open {
            let needs = self.serve_requests();
            self.follow_low_water();
            self.direct = self.stream.is_kernel_only() && self.requests.is_none();
            self.follow_watchers(handle, needs);
            self.log_changes();
            self.offer_share();
        } else if self.direct {
            self.follow_watchers(handle, Needs::default());
        }
        if std::mem::replace(&mut self.published, self.stream.revision()) != self.published {
            self.notify();
        }
        false
    }

    /// Brings the epoll sets and the background thread up to date. `needs` are those of the asynchronous requests.
    fn follow_watchers(&mut self, handle: Handle, mut needs: Needs) {
        let of_interests = if self.stage == Stage::Closed { Needs::default() } else { self.update_interests() };
        (needs.tcp, needs.bell) = (needs.tcp | of_interests.tcp, needs.bell || of_interests.bell);
        needs.deadline = Instant::earliest(needs.deadline, self.next_idle_check());
        if self.direct && needs.tcp == 0 {
            self.watched.clear(handle);
        } else if self.watched.follow(handle, &self.stream, self.tcp.fd, needs).is_err() {
            self.go_unserved();
            self.direct = self.stream.is_kernel_only();
            self.update_interests();
        }
    }

    /// There is no background thread to be had, so there can be no lane.
    fn go_unserved(&mut self) {
        self.stream.engage(&mut self.tcp);
        self.stream.handle_no_lane(&mut self.tcp, Reason::NoResources);
        self.stream.hand_back(&mut self.tcp, Reason::NoResources);
        if self.stream.is_plain() {
            self.stream.pin(Reason::NoResources);
        }
        self.abandon_requests(|_| true);
        self.sleepers.wake_caller();
    }

    /// Starts afresh in a forked child. The parent's lane is not mapped here, and must not be destroyed from here.
    pub fn reset_in_child(&mut self) {
        if self.stage == Stage::Closed || self.fds.is_empty() {
            self.share = None;
            self.fds.clear();
            (self.stage, self.direct, self.reported) = (Stage::Closed, true, true);
        }
        let (reason, policy) = (self.stream.reason(), setup::get().policy(self.start, self.endpoints.as_ref()));
        std::mem::forget(std::mem::replace(&mut self.stream, Stream::new(policy, Instant::default())));
        if let Some(reason) = reason.filter(|_| self.direct) {
            self.stream.pin(reason);
        }
        self.stream.limit_sending(self.send_limit);
        self.published = self.stream.revision();
        (self.watched, self.idleness, self.sleepers, self.tcp.saved_linger) = Default::default();
        self.requests = None;
        (self.established, self.has_escaped, self.direct_calls, self.dirty) = (false, false, 0, true);
        if let Some(share) = &mut self.share {
            share.reset_in_child();
        }
        self.interests.reset_in_child(!self.direct);
    }

    pub fn log(&self, level: Level, what: std::fmt::Arguments) {
        if let Some(Endpoints { local, peer, .. }) = self.endpoints.filter(|_| log::enabled(level)) {
            log::write(level, format_args!("{local} to {peer}: {what}"));
        }
    }

    fn log_changes(&mut self) {
        // No answer is no news while a lane is sought or being set up.
        let is_settled = |reason: &Reason| {
            !self.stream.needs().seeking && (*reason != Reason::NoAnswer || self.stream.lane_number().is_none())
        };
        let now = (self.stream.is_live(), self.stream.reason().filter(is_settled));
        let (was_live, old_reason) = std::mem::replace(&mut self.logged, now);
        let required = self.start == Start::Required;
        match now {
            (true, _) if !was_live => self.log(Level::Connection, format_args!("on the {} lane", self.lane_name())),
            (false, Some(reason)) if old_reason != Some(reason) && reason != Reason::ShortLived => {
                let (level, what) = match self.stream.best_lane() {
                    _ if reason == Reason::BadPeer => (Level::Error, "reset"),
                    None if self.stream.lacks_required_lane() && self.stream.is_clear() => {
                        (Level::Error, "reset, as sdp requires a lane")
                    }
                    _ if required && (was_live || self.stream.best_lane().is_none()) => {
                        (Level::Warning, "handed back to TCP")
                    }
                    _ => (Level::Connection, "on TCP"),
                };
                self.log(level, format_args!("{what}: {}", reason.name()));
            }
            _ => {}
        }
    }

    fn lane_name(&self) -> &'static str {
        self.stream.best_lane().map_or("tcp", |kind| kind.name)
    }

    pub fn report_line(&mut self) -> Option<report::Line<'static>> {
        let (Endpoints { local, peer, .. }, (sent, received)) = (self.endpoints?, self.stream.counts());
        let (lane, reason, cache) = (self.lane_name(), self.stream.reason(), self.cache_counts());
        Some(report::Line {
            pid: setup::pid(),
            program: setup::program(),
            local,
            peer,
            lane,
            reason,
            sent,
            received,
            cache,
        })
    }

    /// Writes the report line, once. A process that only held the socket for another writes none.
    pub fn report(&mut self) {
        let Some(path) = &setup::get().report else { return };
        let used = self.stream.counts() != (Counts::default(), Counts::default()) || self.stream.best_lane().is_some();
        if !std::mem::replace(&mut self.reported, true)
            && (used || self.established || self.has_escaped)
            && let Some(line) = self.report_line()
            && let Err(error) = fd::append(path, format!("{line}\n").as_bytes())
        {
            self.log(
                Level::Error,
                format_args!("cannot write the report: {}", std::io::Error::from_raw_os_error(error.0)),
            );
        }
    }
}
