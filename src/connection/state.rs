//! A connection's states, and the changes between them.
//!
//! ```text
//! Fresh -> Listening ---------------------------------+
//!   |                                                 v
//!   +-> Managed -> (no lane ever again) Direct ---> Closed
//!          |                                          ^
//!          +-> Closing -> (the stream has settled) ---+
//! ```

use log::Level;

use super::admission::{Stage, admit};
use super::descriptors::Descriptors;
use super::journal::Journal;
use super::news::News;
use super::ownership::Ownership;
use super::peers::Peer;
use super::subscription::Subscription;
use super::tcp::Tcp;
use super::waker::Sleepers;
use super::{Connection, Handle, Options};
use crate::setup;
use crate::stream::{Kernel, Policy, Start, Stream, TcpState};
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::transport::Endpoints;
use crate::wire::Reason;

#[derive(Clone, Copy)]
pub(super) enum State {
    Fresh,
    Listening,
    /// Connected or connecting. The program's calls go through the stream.
    Managed(Origin),
    /// Connected or connecting. The kernel alone serves it, and the stream only counts.
    Direct(Origin),
    /// The program is done with it, and its stream still needs the socket.
    Closing(Origin),
    /// Nothing is left to do but to write the report, if it was ever connected.
    Closed(Option<Origin>),
}

/// What is fixed when a socket connects.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub endpoints: Endpoints,
    pub start: Start,
    /// Whether the rules want its first bytes held, though `start` may have spared it that.
    is_eager: bool,
}

fn policy_for(origin: Option<Origin>) -> Policy {
    setup::get().policy(origin.map_or(Start::Lazy, |origin| origin.start), origin.map(|origin| origin.endpoints))
}

fn new_stream(origin: Option<Origin>, now: Instant) -> Stream {
    Stream::new(policy_for(origin), now)
}

impl Connection {
    pub(super) fn new(handle: Handle, fd: Fd, options: Options) -> Self {
        let stream = new_stream(None, Instant::default());
        Self {
            handle,
            state: State::Fresh,
            news: News::after(stream.revision()),
            stream,
            tcp: Tcp::new(fd),
            descriptors: Descriptors::new(fd),
            options,
            requests: None,
            registrations: Default::default(),
            sleepers: Sleepers::default(),
            ownership: Ownership::Sole,
            sharing: Default::default(),
            subscription: Subscription::default(),
            idleness: None,
            busy: Default::default(),
            activity: Default::default(),
            journal: Journal::default(),
        }
    }

    #[inline]
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// For questions. Changes go through the connection's own methods.
    #[inline]
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn is_fresh(&self) -> bool {
        matches!(self.state, State::Fresh)
    }

    pub(super) fn is_listening(&self) -> bool {
        matches!(self.state, State::Listening)
    }

    #[inline]
    pub fn is_managed(&self) -> bool {
        matches!(self.state, State::Managed(_))
    }

    /// Whether the program has it connected, or connecting.
    #[inline]
    pub fn is_connected(&self) -> bool {
        matches!(self.state, State::Managed(_) | State::Direct(_))
    }

    /// Whether the kernel's handshake is not over.
    pub fn is_connecting(&mut self) -> bool {
        self.tcp.state() == TcpState::Connecting
    }

    pub fn is_closing(&self) -> bool {
        matches!(self.state, State::Closing(_))
    }

    /// Whether the program is done with it.
    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closing(_) | State::Closed(_))
    }

    /// Whether the stream has, or may get, work that the kernel knows nothing of.
    #[inline]
    pub fn needs_stream(&self) -> bool {
        matches!(self.state, State::Managed(_) | State::Closing(_))
    }

    pub(super) fn origin(&self) -> Option<Origin> {
        match self.state {
            State::Fresh | State::Listening => None,
            State::Managed(origin) | State::Direct(origin) | State::Closing(origin) => Some(origin),
            State::Closed(origin) => origin,
        }
    }

    pub(super) fn endpoints(&self) -> Option<Endpoints> {
        self.origin().map(|origin| origin.endpoints)
    }

    /// What is remembered of the peer of an eager connection.
    pub(super) fn eager_peer(&self) -> Option<Peer> {
        Peer::of(&self.origin().filter(|origin| origin.is_eager)?.endpoints)
    }

    fn enter(&mut self, state: State) {
        self.state = state;
        self.news.force();
    }

    /// Returns whether it was not listening before.
    pub fn listen(&mut self) -> bool {
        let is_new = self.is_fresh();
        if is_new {
            self.options.forget_other_holders();
            self.enter(State::Listening);
            self.hide_deferral();
        }
        is_new
    }

    /// Keeps a socket that is not connected yet on TCP, and so a listener's connections if the cause is an option.
    pub fn veto(&mut self, reason: Reason) {
        if matches!(
            (self.state, reason),
            (State::Fresh, _) | (State::Listening, Reason::SocketOption | Reason::ProtectedPath)
        ) {
            self.options.add_veto(reason);
        }
    }

    /// Starts the stream of a socket that is connected, or connecting.
    pub fn begin(&mut self, endpoints: Endpoints, verdict: Result<Start, Reason>) {
        let unseen = self.descriptors.has_direct_calls().then_some(Reason::UntrackedIo);
        let veto = admit(Stage::Start(&self.options)).err().filter(|&reason| reason != Reason::Drained).or(unseen);
        let verdict = verdict.and_then(|start| veto.map_or(Ok(start), Err));
        let (now, is_eager) = (Instant::now(), verdict == Ok(Start::Eager));
        let start = match (verdict, is_eager.then(|| Peer::of(&endpoints)).flatten()) {
            (_, Some(peer)) if peer.is_silent() => Start::Lazy,
            (_, Some(peer)) if peer.is_rushing(now) => Start::Alert,
            (verdict, _) => verdict.unwrap_or(Start::Lazy),
        };
        let origin = Origin { endpoints, start, is_eager };
        self.journal.start(now);
        self.stream = new_stream(Some(origin), now);
        self.stream.limit_sending(self.options.send_limit());
        match verdict {
            Ok(_) => self.enter(State::Managed(origin)),
            Err(reason) => {
                self.stream.pin(reason);
                self.enter(State::Direct(origin));
                self.remove_stamp();
            }
        }
        if setup::is_drained() {
            self.heed_drain();
        }
        self.stay_reachable();
        self.registrations.forget_reports();
        self.log(Level::Info, format_args!("opened"));
    }

    /// A second connect has told of a failure, or has disconnected. After that the kernel lets a socket connect anew.
    pub fn note_disconnection(&mut self) {
        if self.stream.is_plain() && self.tcp.state() == TcpState::Ending {
            self.stream = new_stream(None, Instant::default());
            self.stream.pin(Reason::ShortLived);
            self.enter(State::Fresh);
        }
    }

    /// Leaves the socket to the kernel, if the stream has nothing more to add.
    pub(super) fn go_direct_if_possible(&mut self) {
        if let State::Managed(origin) = self.state
            && self.stream.is_kernel_only()
            && self.requests.is_none()
        {
            self.state = State::Direct(origin);
            self.remove_stamp();
        }
    }

    /// This process is done with the socket.
    pub fn close(&mut self) {
        self.abandon_requests(|_| true);
        if !self.is_ours() {
            self.journal.leave_report_to_relative();
        } else if self.is_managed() && self.is_shared() {
            self.release_for_holders(Reason::Closed);
        } else if self.is_managed() {
            self.stream.close(&mut self.tcp);
            if self.traffic() < setup::get().settings.switch_bytes {
                self.eager_peer().into_iter().for_each(|peer| peer.note_small_connection(self.is_unanswered_client()));
            }
        }
        self.enter(match self.state {
            State::Managed(origin) | State::Closing(origin) => State::Closing(origin),
            _ => State::Closed(self.origin()),
        });
    }

    /// Whether it is closed, and still needs its socket.
    pub fn is_unsettled(&self) -> bool {
        self.is_closing() && self.is_ours() && !self.stream.is_settled()
    }

    /// Lets go of all that a closed connection holds, once it needs its socket no more.
    pub(super) fn finish(&mut self) {
        self.recall_loans();
        self.follow_holders();
        self.subscription.cancel(self.handle);
        self.state = State::Closed(self.origin());
        self.report();
        self.sleepers.wake();
    }

    /// Whether its slot can be used again. At exit the descriptors stay open, and other threads must keep finding the
    /// connection closed.
    pub(super) fn has_ended(&self) -> bool {
        matches!(self.state, State::Closed(_)) && self.descriptors.is_empty() && !self.stream.has_loans()
    }

    /// This process is about to exit or exec, and the kernel will close the socket or pass it on.
    pub fn note_departure(&mut self) {
        if !self.is_ours() {
            self.journal.leave_report_to_relative();
        }
        self.report();
    }

    /// Starts afresh in a forked child. The parent's lane is not mapped here, and must not be destroyed from here.
    pub fn reset_in_child(&mut self, now: Instant) {
        if self.is_closed() || self.descriptors.is_empty() {
            self.ownership = Ownership::Sole;
            self.descriptors.clear();
            self.state = State::Closed(None);
        }
        let fresh = self.stream.for_child(policy_for(self.origin()));
        let parents = std::mem::ManuallyDrop::new(std::mem::replace(&mut self.stream, fresh));
        if let Some(reason) = parents.reason().filter(|_| !self.needs_stream()) {
            self.stream.pin(reason);
        }
        if !parents.is_plain() {
            // The parent's edges have counted bytes that only it has.
            self.registrations.forget_reports();
        }
        self.stream.limit_sending(self.options.send_limit());
        self.news = News::after(self.stream.revision());
        self.news.force();
        self.tcp = Tcp::new(self.tcp.fd());
        self.subscription = Subscription::default();
        self.sleepers = Sleepers::default();
        self.idleness = None;
        self.requests = None;
        self.journal.leave_report_to_relative();
        self.journal.start(now);
        self.descriptors.reset_in_child();
        self.reset_ownership_in_child();
        self.registrations.reset_in_child(self.needs_stream());
    }
}
