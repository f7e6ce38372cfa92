//! The changes between a connection's states, from `socket` to the last close, and across a fork.

use log::Level;

use super::admission::{Stage, admit};
use super::descriptors::Descriptors;
use super::history::Outcome;
use super::notes::{Note, Way};
use super::peers::{Peer, Port};
use super::reuse::Reuse;
use super::state::{Origin, State};
use super::subscription::Subscription;
use super::{Connection, Handle, Io, Options};
use crate::rules::Role;
use crate::setup;
use crate::stream::{Kernel, Policy, Start, Stream, TcpState, Wait};
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::transport::Endpoints;
use crate::wire::Reason;

fn policy_for(origin: Option<Origin>) -> Policy {
    setup::get().policy(origin.map_or(Start::Lazy, |origin| origin.start), origin.map(|origin| origin.endpoints))
}

impl Connection {
    pub(super) fn new(handle: Handle, fd: Fd, options: Options) -> Self {
        Self {
            handle,
            state: State::Fresh,
            io: Io::new(fd, options, Stream::new(policy_for(None), Instant::default())),
            descriptors: Descriptors::new(fd),
            calls: Default::default(),
            waiters: Default::default(),
            ownership: Default::default(),
            reuse: Default::default(),
            subscription: Default::default(),
            idleness: Default::default(),
            activity: Default::default(),
            journal: Default::default(),
            news: Default::default(),
        }
    }

    /// Returns whether it was not listening before.
    pub fn listen(&mut self) -> bool {
        let is_new = self.state.is_fresh();
        if is_new {
            self.state = State::Listening;
            self.io.options.forget_other_holders();
            self.io.options.hide_deferral(self.io.fd());
        }
        is_new
    }

    /// Keeps a socket that is not connected yet on TCP, and so a listener's connections if the cause is an option.
    pub fn veto(&mut self, reason: Reason) {
        if matches!(
            (self.state, reason),
            (State::Fresh, _) | (State::Listening, Reason::SocketOption | Reason::ProtectedPath)
        ) {
            self.io.options.add_veto(reason);
        }
    }

    /// Starts the stream of a socket that is connected, or connecting.
    pub fn begin(&mut self, endpoints: Endpoints, verdict: Result<Start, Reason>) {
        let unseen = self.descriptors.has_direct_calls().then_some(Reason::UntrackedIo);
        let veto = admit(Stage::Start(&self.io.options)).err().filter(|&reason| reason != Reason::Drained).or(unseen);
        let verdict = verdict.and_then(|start| veto.map_or(Ok(start), Err));
        let is_eager = verdict == Ok(Start::Eager);
        let start = match is_eager.then(|| Peer::of(&endpoints)).flatten() {
            Some(peer) if peer.is_silent() => Start::Lazy,
            Some(peer) if peer.is_rushing() => Start::Alert,
            _ => verdict.unwrap_or(Start::Lazy),
        };
        let learns = verdict == Ok(Start::Lazy) && !setup::get().settings.fixes_switch();
        let now = Instant::now();
        self.io.tcp.port = learns.then(|| Port::of(&endpoints, now)).flatten();
        let origin = Origin { endpoints, start, is_eager };
        self.journal.start(Some(origin), now);
        self.io.begin(Stream::new(policy_for(Some(origin)), now), Some(endpoints));
        self.state = State::Managed(origin);
        if let Err(reason) = verdict {
            self.io.pin(reason);
            self.go_direct_if_possible();
        }
        if setup::is_drained() {
            self.heed_drain();
        }
        self.stay_reachable();
        if !setup::is_drained() {
            self.begin_reuse();
        }
        self.waiters.memberships.forget_reports();
        self.journal.log(Level::Info, format_args!("opened"));
    }

    /// A second connect has told of a failure, or has disconnected. After that the kernel lets a socket connect anew.
    pub fn note_disconnection(&mut self) {
        if self.io.stream.is_on_tcp() && self.io.tcp.state() == TcpState::Ending {
            self.io.begin(Stream::new(policy_for(None), Instant::default()), None);
            self.io.pin(Reason::ShortLived);
            self.journal.start(None, Instant::default());
            self.state = State::Fresh;
        }
    }

    /// Leaves the socket to the kernel, if the stream has nothing more to add.
    pub(super) fn go_direct_if_possible(&mut self) {
        if let State::Managed(origin) = self.state
            && self.io.stream.stays_on_tcp()
            && self.io.requests.is_empty()
        {
            self.state = State::Direct(origin);
            self.io.options.remove_stamp(self.io.fd());
        }
    }

    /// Starts to move the stream to TCP.
    pub fn hand_back(&mut self, reason: Reason) {
        self.reuse.end();
        if self.is_active() {
            self.io.hand_back(reason);
        }
    }

    /// Stays on TCP for good, since code that knows nothing of the library is about to use the socket.
    pub fn escape(&mut self, reason: Reason) {
        self.io.pin(reason);
        self.descriptors.note_escape();
    }

    /// Another program is about to get the socket, which has been released. Returns whether that has a ticket.
    /// Otherwise the socket has escaped.
    pub fn give(&mut self, way: Way) -> bool {
        self.io.options.remove_stamp(self.io.fd());
        let may_be_missed =
            way != Way::Pass && (self.descriptors.may_hide_one() || self.waiters.memberships.survive_exec());
        let has_ticket = !may_be_missed && self.ownership.give(&mut self.io, way, self.waiters.is_in_any_set());
        if !has_ticket {
            if !self.io.stream.is_settled() {
                // What the peer has yet to resend is the heir's too, so a close here must not reset the connection.
                self.ownership.begin_sharing(&mut self.io, way.reason());
            }
            self.escape(way.reason());
        }
        has_ticket
    }

    /// Makes this process a user of the socket. Returns false, and asks the owner to hand back, while that has `awaited`.
    pub fn try_wake(&mut self, awaited: Note) -> bool {
        let Some(origin) = self.state.origin() else { return true };
        let Some(has_restarted) = self.ownership.try_wake(&mut self.io, origin, awaited) else { return false };
        self.waiters.memberships.note_wake(has_restarted);
        true
    }

    /// See [`Stream::await_reader`]. Across a network that wait is left to the background thread, unless other holders
    /// must have the socket as soon as this process has let go of it.
    pub fn await_reader(&mut self) -> Option<Wait> {
        let Io { stream, tcp, .. } = &mut self.io;
        let is_callers_wait = self.ownership.is_shared() || (stream.is_live() && !stream.session.needs_markers());
        is_callers_wait.then(|| stream.await_reader(tcp))?
    }

    /// This process is done with the socket.
    pub fn close(&mut self) {
        self.io.abandon_requests(|_| true);
        self.reuse.end();
        self.note_outcome();
        if !self.is_ours() {
            self.journal.leave_report_to_relative();
        } else if self.state.is_managed() && self.ownership.is_shared() {
            self.ownership.release(&mut self.io, Reason::Closed);
            self.ownership.note_unread(&mut self.io);
        } else if self.state.is_managed() {
            self.io.stream.close(&mut self.io.tcp);
            if self.io.stream.accounts.traffic() < setup::get().settings.switch_bytes
                && let Some(peer) = self.state.eager_peer()
            {
                peer.note_small_connection(self.is_unanswered_client());
            }
        }
        self.state = match self.state {
            State::Managed(origin) | State::Closing(origin) => State::Closing(origin),
            state => State::Closed(state.origin()),
        };
    }

    /// Lets later connections on its port learn from this one.
    fn note_outcome(&self) {
        let Stream { search, session, accounts, .. } = &*self.io.stream;
        let has_used_spare = matches!(self.reuse, Reuse::Done);
        let was_hindered = matches!(accounts.reason(), Some(Reason::NoResources | Reason::Quiesced | Reason::Drained));
        if let (State::Managed(_) | State::Direct(_), Some(port)) = (self.state, &self.io.tcp.port) {
            port.note(&Outcome {
                is_on_host: accounts.latest_lane().map_or(port.is_on_host, |kind| kind.is_immediate),
                new_lanes: session.lane_count().saturating_sub(has_used_spare.into()),
                has_used_spare,
                has_searched: search.since().is_some() && !was_hindered,
                is_trial: port.is_trial,
                accounts: *accounts,
            });
        }
    }

    /// Whether it is a client that has sent, and has read nothing.
    fn is_unanswered_client(&self) -> bool {
        let accounts = &self.io.stream.accounts;
        self.state.endpoints().is_some_and(|endpoints| endpoints.role == Role::Client)
            && accounts.sent.total() != 0
            && accounts.received.total() == 0
    }

    /// Whether it is closed and waits for a lane, while later connections pile up behind it in the peer's accept queue.
    pub fn holds_up_a_rush(&self) -> bool {
        self.state.is_closing()
            && self.io.awaits_eager_answer()
            && self.is_unanswered_client()
            && self.state.has_rushing_peer()
    }

    /// Whether it is closed, and still needs its socket.
    pub fn is_unsettled(&self) -> bool {
        self.state.is_closing() && self.is_ours() && !self.io.stream.is_settled()
    }

    /// Lets go of all that a closed connection holds, once it needs its socket no more.
    pub(super) fn finish(&mut self) {
        self.io.recall_loans();
        self.ownership.follow_stream(&mut self.io, false);
        self.subscription.cancel(self.handle);
        self.state = State::Closed(self.state.origin());
        self.journal.report(&mut self.io, &self.ownership, self.descriptors.has_escaped());
        self.waiters.sleepers.wake();
    }

    /// Whether its slot can be used again. At exit the descriptors stay open, and other threads must keep finding the
    /// connection closed.
    pub(super) fn has_ended(&self) -> bool {
        matches!(self.state, State::Closed(_)) && self.descriptors.is_empty() && !self.io.stream.loans.are_open()
    }

    /// This process is about to exit or exec, and the kernel will close the socket or pass it on.
    pub fn note_departure(&mut self) {
        self.note_outcome();
        if !self.is_ours() {
            self.journal.leave_report_to_relative();
        }
        self.journal.report(&mut self.io, &self.ownership, self.descriptors.has_escaped());
    }

    /// Gets ready for a fork. It can be called again.
    pub fn prepare_fork(&mut self) {
        self.reuse.end();
        self.waiters.memberships.drop_parked();
        // This thread may still be listed from its last sleep.
        self.waiters.sleepers.wake_caller();
        // Whichever process connects a fresh socket, the other would not know.
        self.veto(Reason::Forked);
        if self.state.is_managed() && !self.descriptors.is_empty() {
            let is_awaited = self.waiters.is_in_any_set() || !self.waiters.sleepers.is_empty();
            self.ownership.prepare_fork(&mut self.io, is_awaited);
            if self.has_news() {
                self.spread_news();
            }
        }
    }

    /// Starts afresh in a forked child. The parent's lane is not mapped here, and must not be destroyed from here.
    pub fn reset_in_child(&mut self, now: Instant) {
        if self.state.is_closed() || self.descriptors.is_empty() {
            self.ownership = Default::default();
            self.descriptors.clear();
            self.state = State::Closed(None);
        }
        let reason = self.io.stream.accounts.reason().filter(|_| !self.state.needs_stream());
        if !self.io.stream.is_on_tcp() {
            // The parent's edges have counted bytes that only it has.
            self.waiters.memberships.forget_reports();
        }
        self.io.reset_in_child(policy_for(self.state.origin()));
        if let Some(reason) = reason {
            self.io.pin(reason);
        }
        self.news.recheck();
        self.reuse = Reuse::Over;
        self.subscription = Subscription::default();
        self.calls = Default::default();
        self.waiters.reset_in_child(self.state.needs_stream());
        self.idleness = Default::default();
        self.journal.leave_report_to_relative();
        self.journal.start(self.state.origin(), now);
        self.descriptors.reset_in_child();
        self.ownership.reset_in_child();
    }
}
