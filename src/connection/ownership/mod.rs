//! A socket that several processes hold, after a fork or an exec, or by SCM_RIGHTS.
//!
//! ```text
//!           reads, writes or waits          has a lane
//! Dormant --------------------------> User ------------> Owner
//!    ^                                 | ^                 |
//!    +----- another holder is busy ----+ +-- has handed back, for another holder or for any other cause
//! ```
//!
//! A lane needs that all other holders are dormant. The owner says that it is one and then looks for users. A holder
//! that wakes says that it is a user and then looks for an owner. So at least one sees the other. Nothing passes from
//! one holder to the next but the kernel socket.
//!
//! If an shm lane's owner dies, the peer resends what that had not read, and another holder goes on by TCP. While that
//! would not work, a note says that the owner is indispensable, and the next holder resets the connection.
//!
//! Closing any descriptor of a socket ends the process's locks, so an owner hands back before it closes one.

mod gifts;

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use gifts::{Giver, Holders, INHERITED_NUMBERS, has_known_holders};

use super::Io;
use super::notes::{Note, Notes, Way};
use super::state::Origin;
use crate::durations;
use crate::setup;
use crate::stream::{Kernel, Start, Stream, Successor, Wait};
use crate::sys::clock::{self, Instant};
use crate::sys::poll::Events;
use crate::sys::process;
use crate::wire::Reason;

/// Once others have used the socket this often between its own turns, a process keeps it on TCP, where that costs nothing.
const MOST_TURNS: u8 = 16;

/// It guards no other memory.
static SHARINGS: AtomicU32 = AtomicU32::new(0);

/// A count that changes whenever one of this process's sockets gets another holder.
pub fn sharings() -> u32 {
    SHARINGS.load(Relaxed)
}

/// This process's standing among the holders.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    /// No other process has the socket, as far as this one knows.
    Sole,
    /// It must wake before it uses the socket. A new holder's stream has yet to start.
    Dormant { is_new: bool },
    /// It uses the socket, and the kernel has all that there is.
    User,
    /// It has a lane, or bytes from one. Once the kernel socket `is_clear`, and the peer has had its time to resend,
    /// others may pass it on.
    Owner { is_clear: bool },
    /// All holders have been told that the socket stays on TCP.
    Pinned,
}

pub struct Ownership {
    standing: Standing,
    /// How the latest of the other holders has got the socket.
    way: Reason,
    /// Whether each has come from a process with the library.
    are_known: bool,
    turns: u8,
    /// Whether it has set [`Note::Watcher`].
    is_watcher: bool,
    /// What a user had moved when it was last asked to make way.
    traffic_at_knock: Option<u64>,
    /// What it had moved when it last handed back for another. Until it moves more, it takes no lane.
    traffic_at_hand_back: Option<u64>,
    /// Since when the resend from the lane of this number has been waited for.
    awaits_resend: Option<(u32, Instant)>,
    /// When an owner looks again whether the other holders must still wait for that.
    next_look: Option<Instant>,
}

impl Default for Ownership {
    fn default() -> Self {
        Self {
            standing: Standing::Sole,
            way: Reason::Forked,
            are_known: true,
            turns: 0,
            is_watcher: false,
            traffic_at_knock: None,
            traffic_at_hand_back: None,
            awaits_resend: None,
            next_look: None,
        }
    }
}

/// The pauses of a holder that waits for the owner.
#[derive(Default)]
pub(super) struct Waking(Duration);

impl Waking {
    /// The connection must not be locked, since the background thread may need it.
    pub fn pause(&mut self) {
        self.0 = (self.0 * 2).clamp(durations::FIRST_OWNER_PAUSE, durations::LONGEST_OWNER_PAUSE);
        clock::sleep(self.0);
    }
}

fn has_more_than_kernel(stream: &Stream) -> bool {
    !stream.is_off_lane() || stream.has_news_for_program()
}

/// Whether an owner has said that nobody can go on without it.
fn needs_owner(io: &mut Io) -> bool {
    let notes = Notes(io.fd());
    notes.has(Note::Indispensable) || notes.owed().is_some_and(|owed| io.tcp.written() < Some(owed))
}

/// Where a method takes `may_sleep`, that is false while an epoll set has the socket. The program may then use it with no
/// further call on it, as it may with asynchronous requests. A sleeping thread makes a call when it is woken.
impl Ownership {
    #[inline]
    pub(super) fn standing(&self) -> Standing {
        self.standing
    }

    pub fn is_shared(&self) -> bool {
        self.standing != Standing::Sole
    }

    #[inline]
    pub(super) fn is_dormant(&self) -> bool {
        matches!(self.standing, Standing::Dormant { .. })
    }

    /// Whether closing one of the descriptors would end a lock that keeps other holders away.
    pub fn is_owner(&self) -> bool {
        matches!(self.standing, Standing::Owner { .. })
    }

    /// How another process has come to hold the socket, if one has.
    pub(super) fn way_of_sharing(&self) -> Option<Reason> {
        self.is_shared().then_some(self.way)
    }

    /// Another process is about to get the socket, or has it.
    pub(super) fn begin_sharing(&mut self, io: &mut Io, way: Reason) {
        SHARINGS.fetch_add(1, Relaxed);
        self.way = way;
        io.stream.session.note_other_holders();
        if !self.is_shared() {
            self.become_user(None);
            io.options.blocking.share(io.fd());
        }
    }

    fn become_user(&mut self, traffic_at_knock: Option<u64>) {
        self.standing = Standing::User;
        self.traffic_at_knock = traffic_at_knock;
    }

    /// The socket `is_awaited` if a thread sleeps on it or an epoll set has it.
    pub(super) fn prepare_fork(&mut self, io: &mut Io, is_awaited: bool) {
        let is_new = !self.is_shared();
        if is_new {
            self.begin_sharing(io, Reason::Forked);
        }
        if self.standing != Standing::User {
        } else if !is_awaited && io.requests.is_empty() && !has_more_than_kernel(&io.stream) {
            self.fall_dormant(io, !is_new);
        } else if is_new && Notes(io.fd()).set(Note::User, true).is_err() {
            io.hand_back(Reason::Shared);
        }
    }

    /// Tells the other holders whether an epoll set has the socket.
    pub(super) fn follow_sets(&mut self, io: &Io, is_in_set: bool) {
        let is_watcher = is_in_set && matches!(self.standing, Standing::User | Standing::Owner { .. });
        if std::mem::replace(&mut self.is_watcher, is_watcher) != is_watcher {
            let _ = Notes(io.fd()).set(Note::Watcher, is_watcher);
        }
    }

    pub(super) fn reset_in_child(&mut self) {
        self.is_watcher = false;
        if self.is_shared() {
            self.standing = Standing::Dormant { is_new: true };
        }
    }

    fn fall_dormant(&mut self, io: &mut Io, has_notes: bool) {
        if has_notes {
            Notes(io.fd()).clear_own();
        }
        self.is_watcher = false;
        self.standing = Standing::Dormant { is_new: false };
        // All who wait must wake the connection again, and may not trust what the kernel says meanwhile.
        io.stream.invalidate();
    }

    /// Makes a dormant process a user, and gives whether another has used the socket meanwhile. While the owner has
    /// `awaited`, it only asks that to hand back.
    pub(super) fn try_wake(&mut self, io: &mut Io, origin: Origin, awaited: Note) -> Option<bool> {
        let Standing::Dormant { is_new } = self.standing else { return Some(false) };
        let notes = Notes(io.fd());
        let _ = notes.set(Note::User, true);
        if notes.has(awaited) {
            notes.knock();
            return None;
        }
        // An owner says this only while it is one. So if it stands before and after, the owner has died.
        let has_lost = needs_owner(io) && !notes.has(Note::Owner) && needs_owner(io);
        self.become_user(None);
        let offsets = io.tcp.census().map_or(io.stream.tcp.offsets(), |census| census.offsets);
        let restarts = is_new || offsets != io.stream.tcp.offsets();
        if restarts {
            self.turns = self.turns.saturating_add(u8::from(!is_new));
            // A required lane has been had if anything, a seal at least, was written.
            let start =
                if origin.start == Start::Required && offsets.written != 0 { Start::Eager } else { origin.start };
            io.stream.restart(setup::get().policy(start, Some(origin.endpoints)), offsets, Instant::now());
            io.stream.session.note_other_holders();
        }
        io.stream.tcp.awaits_resend_at = notes.awaited();
        io.reread_low_water();
        io.options.reread(notes.0);
        if has_lost {
            io.stream.abort(&mut io.tcp, Reason::Shared);
        } else if let Some(reason) = notes.pinned().or_else(setup::vetoed) {
            io.pin(reason);
        } else if self.turns > MOST_TURNS {
            io.pin(Reason::Shared);
        }
        Some(restarts)
    }

    /// What the background thread must watch on the socket, to hear another holder knock.
    pub(super) fn knock_events(&self, io: &Io, may_sleep: bool) -> Events {
        match self.standing {
            Standing::Owner { .. } => Events::OUT | Events::RDHUP,
            Standing::User => Events::OUT.when(may_sleep && io.requests.is_empty()),
            Standing::Sole | Standing::Dormant { .. } | Standing::Pinned => Events::empty(),
        }
    }

    /// When [`Ownership::follow_stream`] is due, though nothing has changed.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.next_look.filter(|_| self.is_owner())
    }

    /// Makes way if another holder wants the socket. A user does so only once it has fallen quiet.
    pub(super) fn answer_knock(&mut self, io: &mut Io, may_sleep: bool) {
        if self.knock_events(io, may_sleep).is_empty() || !Notes(io.fd()).has(Note::User) {
            return;
        }
        let traffic = Some(io.stream.accounts.traffic());
        match self.standing {
            // First bytes that must wait for a lane have nowhere else to go.
            Standing::Owner { .. } if io.stream.lacks_required_lane() && io.stream.session.lane_number().is_none() => {}
            Standing::Owner { .. } => self.release(io, self.way),
            _ if self.traffic_at_knock == traffic => self.fall_dormant(io, true),
            _ => self.traffic_at_knock = traffic,
        }
    }

    /// Hands back for the other holders.
    pub fn release(&mut self, io: &mut Io, reason: Reason) {
        io.abandon_requests(|_| true);
        self.traffic_at_hand_back = Some(io.stream.accounts.traffic());
        io.try_release(Successor::Other, reason);
    }

    /// This process is leaving a socket that it has released. If the peer dies before it has resent what is unread,
    /// another holder then gets a reset.
    pub fn note_unread(&self, io: &mut Io) {
        if let offset @ Some(_) = io.stream.resend_offset().filter(|_| self.is_shared()) {
            Notes(io.fd()).set_awaited(offset);
        }
    }

    /// What is left to wait for, before a stream that is being released can be left to other holders.
    pub fn departure_wait(&mut self, stream: &Stream) -> Option<Wait> {
        if stream.is_settled() {
            return None;
        }
        let lane = stream.session.lane_count();
        let now = Instant::now();
        self.awaits_resend.take_if(|awaited| awaited.0 != lane);
        let (_, since) = *self.awaits_resend.get_or_insert((lane, now));
        if !stream.is_clear() {
            return Some(Wait::Change(None));
        }
        let due = since + durations::RESEND_WAIT;
        if now < due {
            return Some(Wait::Change(Some(due)));
        }
        let may_come = now < since + durations::STARVED_PEER_WAIT
            && stream.session.peer_process().is_some_and(|peer| !process::is_stopped(peer));
        may_come.then_some(Wait::Change(Some(now + durations::RESEND_WAIT)))
    }

    /// Tells the other holders that this one is about to have more than the kernel. Gives the reason if one is in the way.
    fn become_owner(&mut self, io: &mut Io) -> Result<(), Reason> {
        let notes = Notes(io.fd());
        self.standing = Standing::Owner { is_clear: false };
        notes.set(Note::Owner, true).and(notes.set(Note::Lane, true)).or(Err(Reason::NoResources))?;
        io.tcp.set_owner(true);
        notes.obstacle(self.way).map_or(Ok(()), Err)
    }

    /// Keeps other processes from the socket until the connection is unlocked. Gives the reason if one is in the way.
    pub fn exclude_others(&mut self, io: &mut Io) -> Result<(), Reason> {
        if self.standing != Standing::User {
            return Ok(());
        }
        self.become_owner(io)?;
        self.are_holders_known(io).then_some(()).ok_or(self.way)
    }

    /// A lane has been found.
    pub(super) fn take_socket_for_lane(&mut self, io: &mut Io) -> Result<(), Reason> {
        if !self.is_shared() {
            return Ok(());
        }
        self.become_owner(io)?;
        self.are_holders_known(io).then_some(()).ok_or(self.way)?;
        // Two users may have had the socket at once.
        if let Some(census) = io.tcp.census() {
            let Stream { tcp, accounts, .. } = &mut *io.stream;
            tcp.recount(census.offsets, accounts);
        }
        Ok(())
    }

    /// Keeps the notes true to the stream.
    pub(super) fn follow_stream(&mut self, io: &mut Io, may_sleep: bool) {
        let notes = Notes(io.fd());
        if self.standing == Standing::User
            && has_more_than_kernel(&io.stream)
            && let Err(reason) = self.become_owner(io)
            && !io.stream.lacks_required_lane()
        {
            self.release(io, reason);
        }
        if self.is_owner()
            && io.stream.is_off_lane()
            && io.stream.input.leftover_len() != 0
            && io.tcp.has(Events::RDHUP)
        {
            // The peer has died, and the end of its stream is only here. This process may die too.
            self.release(io, Reason::Closed);
        }
        let Standing::Owner { is_clear: was_clear } = self.standing else { return };
        // An heir may read the kernel socket at once. If the peer died now, that would have its end before its bytes.
        let may_lack_bytes = io.stream.is_clear() && has_more_than_kernel(&io.stream);
        self.next_look = may_lack_bytes.then(|| self.departure_wait(&io.stream)?.deadline()).flatten();
        let is_clear = io.stream.is_clear() && self.next_look.is_none();
        if is_clear != was_clear {
            let _ = notes.set(Note::Lane, !is_clear);
            self.standing = Standing::Owner { is_clear };
        }
        if !has_more_than_kernel(&io.stream) {
            io.tcp.set_indispensable(false);
            io.tcp.set_owner(false);
            let _ = notes.set(Note::Owner, false);
            self.become_user(Some(io.stream.accounts.traffic()));
            if !io.stream.search.is_over() {
                self.answer_knock(io, may_sleep);
            }
        }
    }

    /// Whether the stream stays on TCP, and the other holders have yet to hear.
    pub(super) fn must_tell_of_pin(&self, io: &Io) -> bool {
        self.standing == Standing::User && io.stream.search.is_over()
    }

    pub(super) fn tell_of_pin(&mut self, io: &Io, reason: Reason) {
        Notes(io.fd()).pin(reason);
        self.standing = Standing::Pinned;
    }

    /// Closing any descriptor of the socket has ended this process's locks, and another may have got a lane meanwhile.
    pub(super) fn renew_notes(&mut self, io: &mut Io) {
        let notes = Notes(io.fd());
        let was_watcher = std::mem::take(&mut self.is_watcher);
        self.follow_sets(io, was_watcher && !notes.0.is_none());
        match self.standing {
            _ if notes.0.is_none() => {}
            Standing::User if notes.set(Note::User, true).is_ok() && notes.has(Note::Owner) => {
                self.follow_sets(io, false);
                self.fall_dormant(io, false);
                notes.knock();
            }
            Standing::Owner { is_clear } => {
                let _ = [notes.set(Note::User, true), notes.set(Note::Owner, true), notes.set(Note::Lane, !is_clear)];
            }
            _ => {}
        }
    }
}
