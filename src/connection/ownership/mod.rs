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

mod gifts;
mod notes;

use std::time::Duration;

pub use gifts::{Giver, Holders, INHERITED_NUMBERS, has_known_holders};
pub(super) use notes::Notes;
pub use notes::{Note, Way};

use super::Connection;
use crate::setup;
use crate::stream::{Kernel, Start, Successor, Wait};
use crate::sys::clock::{self, Instant};
use crate::sys::poll::Events;
use crate::wire::Reason;

/// Once others have used the socket this often between its own turns, a process keeps it on TCP, where that costs nothing.
const MOST_TURNS: u8 = 16;

/// How long a holder that is leaving waits for the peer to resend what is unread. A peer that is stopped does so later.
/// One that is dying never will, and its bytes can be saved only while this process has them.
const RESEND_WAIT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ownership {
    /// No other process has the socket, as far as this one knows.
    Sole,
    /// It must wake before it uses the socket. A new holder's stream has yet to start.
    Dormant { is_new: bool },
    /// It uses the socket, and the kernel has all that there is. It had moved this much when last asked to make way.
    User { traffic: Option<u64> },
    /// It has a lane, or bytes from one. Once the kernel socket `is_clear`, others may write to it and pass it on.
    Owner { is_clear: bool },
    /// All holders have been told that the socket stays on TCP.
    Pinned,
}

/// What this process knows of the other holders.
#[derive(Clone, Copy)]
pub(super) struct Sharing {
    /// How the latest of them has got the socket.
    way: Reason,
    /// Whether each has come from a process with the library.
    are_known: bool,
    turns: u8,
    /// What it had moved when it last handed back for another. Until it moves more, it takes no lane.
    traffic_at_hand_back: Option<u64>,
    /// Until when the resend from the lane of this number is waited for.
    resend_due: Option<(u32, Instant)>,
}

impl Default for Sharing {
    fn default() -> Self {
        Self { way: Reason::Forked, are_known: true, turns: 0, traffic_at_hand_back: None, resend_due: None }
    }
}

/// The pauses of a holder that waits for the owner.
#[derive(Default)]
pub(super) struct Waking(Duration);

impl Waking {
    /// The connection must not be locked, since the background thread may need it.
    pub fn pause(&mut self) {
        self.0 = (self.0 * 2).clamp(Duration::from_micros(50), Duration::from_millis(20));
        clock::sleep(self.0);
    }
}

impl Connection {
    pub(super) fn notes(&self) -> Notes {
        Notes(self.tcp.fd())
    }

    pub fn is_shared(&self) -> bool {
        self.ownership != Ownership::Sole
    }

    /// Whether this process may use the stream without asking another.
    #[inline]
    pub fn is_ours(&self) -> bool {
        !matches!(self.ownership, Ownership::Dormant { .. }) || !self.needs_stream()
    }

    /// Whether closing one of the descriptors would end a lock that keeps other holders away.
    pub fn owns_shared_socket(&self) -> bool {
        matches!(self.ownership, Ownership::Owner { .. })
    }

    /// How another process has come to hold the socket, if one has.
    pub(super) fn way_of_sharing(&self) -> Option<Reason> {
        self.is_shared().then_some(self.sharing.way)
    }

    fn set_ownership(&mut self, ownership: Ownership) {
        self.ownership = ownership;
        self.news.force();
    }

    /// Whether it may use the socket with no further call on it. A sleeping thread makes one when it is woken.
    fn must_stay_awake(&self) -> bool {
        self.is_in_any_set() || self.requests.is_some()
    }

    fn has_more_than_kernel(&self) -> bool {
        !self.stream.is_off_lane() || self.stream.has_news_for_program()
    }

    /// Another process is about to get the socket, or has it.
    fn begin_sharing(&mut self, way: Reason) {
        self.sharing.way = way;
        self.stream.note_other_holders();
        if !self.is_shared() {
            self.ownership = Ownership::User { traffic: None };
            self.share_negative_timeouts();
        }
    }

    /// Gets ready for a fork. It can be called again.
    pub fn prepare_fork(&mut self) {
        self.registrations.drop_parked();
        // This thread may still be listed from its last sleep.
        self.sleepers.wake_caller();
        // Whichever process connects a fresh socket, the other would not know.
        self.veto(Reason::Forked);
        if !self.is_managed() || self.descriptors.is_empty() {
            return;
        }
        let (is_new, is_idle) = (!self.is_shared(), !self.must_stay_awake() && self.sleepers.is_empty());
        if is_new {
            self.begin_sharing(Reason::Forked);
        }
        match self.ownership {
            Ownership::User { .. } if is_idle && !self.has_more_than_kernel() => self.fall_dormant(!is_new),
            Ownership::User { .. } if is_new => {
                if self.notes().set(Note::User, true).is_err() {
                    self.hand_back(Reason::Shared);
                }
                self.spread_news();
            }
            _ => {}
        }
    }

    pub(super) fn reset_ownership_in_child(&mut self) {
        if self.is_shared() {
            self.ownership = Ownership::Dormant { is_new: true };
        }
    }

    fn fall_dormant(&mut self, has_notes: bool) {
        if has_notes {
            self.notes().clear_own();
        }
        self.subscription.cancel(self.handle);
        self.set_ownership(Ownership::Dormant { is_new: false });
        // They must wake the connection again. Nor may they trust what the kernel says meanwhile.
        self.stream.revise();
        self.notify();
    }

    /// Makes this process a user. Returns false, and asks the owner to hand back, while another one has `awaited`.
    pub(super) fn try_wake(&mut self, awaited: Note) -> bool {
        let (Ownership::Dormant { is_new }, Some(origin), notes) = (self.ownership, self.origin(), self.notes()) else {
            return true;
        };
        let _ = notes.set(Note::User, true);
        if notes.has(awaited) {
            notes.knock();
            return false;
        }
        // An owner says this only while it is one. So if it stands before and after, the owner has died.
        let has_lost = self.lacks_owner() && !notes.has(Note::Owner) && self.lacks_owner();
        self.set_ownership(Ownership::User { traffic: None });
        let offsets = self.tcp.census().map_or(self.stream.tcp_offsets(), |census| census.offsets);
        if is_new || offsets != self.stream.tcp_offsets() {
            self.sharing.turns = self.sharing.turns.saturating_add(u8::from(!is_new));
            // A required lane has been had if anything, a seal at least, was written.
            let start =
                if origin.start == Start::Required && offsets.written != 0 { Start::Eager } else { origin.start };
            self.stream.restart(setup::get().policy(start, Some(origin.endpoints)), offsets, Instant::now());
            self.stream.note_other_holders();
            self.registrations.forget_kernel_state();
        }
        self.reread_options();
        if has_lost {
            self.stream.note_loss(&mut self.tcp);
        } else if let Some(reason) = notes.pinned().or_else(setup::vetoed) {
            self.stream.pin(reason);
        } else if self.sharing.turns > MOST_TURNS {
            self.stream.pin(Reason::Shared);
        }
        true
    }

    /// Whether an owner has said that nobody can go on without it.
    fn lacks_owner(&mut self) -> bool {
        let notes = self.notes();
        notes.has(Note::Indispensable) || notes.owed().is_some_and(|owed| self.tcp.written() < Some(owed))
    }

    /// What the background thread must watch on the socket, to hear another holder knock.
    pub(super) fn knock_events(&self) -> Events {
        match self.ownership {
            Ownership::Owner { .. } => Events::OUT | Events::RDHUP,
            Ownership::User { .. } => Events::OUT.when(!self.must_stay_awake() && self.needs_stream()),
            Ownership::Sole | Ownership::Dormant { .. } | Ownership::Pinned => Events::empty(),
        }
    }

    /// Makes way if another holder wants the socket. A user does so only once it has fallen quiet.
    pub(super) fn answer_holders(&mut self) {
        if self.knock_events().is_empty() || !self.is_managed() || !self.notes().has(Note::User) {
            return;
        }
        let traffic = Some(self.traffic());
        match self.ownership {
            // First bytes that must wait for a lane have nowhere else to go.
            Ownership::Owner { .. } if self.stream.lacks_required_lane() && self.stream.lane_number().is_none() => {}
            Ownership::Owner { .. } => self.release_for_holders(self.sharing.way),
            Ownership::User { traffic: before } if before == traffic => self.fall_dormant(true),
            _ => self.set_ownership(Ownership::User { traffic }),
        }
    }

    /// Hands back for the other holders.
    pub fn release_for_holders(&mut self, reason: Reason) {
        self.abandon_requests(|_| true);
        self.sharing.traffic_at_hand_back = Some(self.traffic());
        self.stream.release(&mut self.tcp, Successor::Other, reason);
    }

    /// What is left to wait for, before a stream that is being released can be left to other holders.
    pub fn departure_wait(&mut self) -> Option<Wait> {
        if self.stream.is_settled() {
            return None;
        }
        let (lane, now) = (self.stream.lane_count(), Instant::now());
        self.sharing.resend_due.take_if(|due| due.0 != lane);
        let (_, due) = *self.sharing.resend_due.get_or_insert((lane, now + RESEND_WAIT));
        if self.stream.is_clear() { (now < due).then_some(Wait::Change(Some(due))) } else { Some(Wait::Change(None)) }
    }

    /// Keeps other processes from the socket until the connection is unlocked. Gives the reason if one is in the way.
    pub fn exclude_holders(&mut self) -> Result<(), Reason> {
        if !matches!(self.ownership, Ownership::User { .. }) {
            return Ok(());
        }
        self.become_owner()?;
        self.are_holders_known().then_some(()).ok_or(self.sharing.way)
    }

    /// Tells the other holders that this one is about to have more than the kernel. Gives the reason if one is in the way.
    fn become_owner(&mut self) -> Result<(), Reason> {
        let notes = self.notes();
        self.set_ownership(Ownership::Owner { is_clear: false });
        notes.set(Note::Owner, true).and(notes.set(Note::Lane, true)).or(Err(Reason::NoResources))?;
        self.tcp.set_owner(true);
        notes.obstacle(self.sharing.way).map_or(Ok(()), Err)
    }

    /// A lane has been found.
    pub(super) fn take_socket_for_lane(&mut self) -> Result<(), Reason> {
        if !self.is_shared() {
            return Ok(());
        }
        self.become_owner()?;
        self.are_holders_known().then_some(()).ok_or(self.sharing.way)?;
        // Two users may have had the socket at once.
        if let Some(census) = self.tcp.census() {
            self.stream.recount(census.offsets);
        }
        Ok(())
    }

    /// Keeps the notes true to the stream.
    pub(super) fn follow_holders(&mut self) {
        let notes = self.notes();
        if matches!(self.ownership, Ownership::User { .. })
            && self.has_more_than_kernel()
            && let Err(reason) = self.become_owner()
            && !self.stream.lacks_required_lane()
        {
            self.release_for_holders(reason);
        }
        if self.owns_shared_socket() && self.stream.has_rest_of_dead_peer(&mut self.tcp) {
            // This process may die too.
            self.release_for_holders(Reason::Closed);
        }
        if let Ownership::Owner { is_clear: was_clear } = self.ownership {
            let is_clear = self.stream.is_clear();
            if is_clear != was_clear {
                let _ = notes.set(Note::Lane, !is_clear);
                self.ownership = Ownership::Owner { is_clear };
            }
            if !self.has_more_than_kernel() {
                self.tcp.set_indispensable(false);
                self.tcp.set_owner(false);
                let _ = notes.set(Note::Owner, false);
                self.ownership = Ownership::User { traffic: Some(self.traffic()) };
                if !self.stream.is_pinned() {
                    self.answer_holders();
                }
            }
        }
        if matches!(self.ownership, Ownership::User { .. }) && self.is_managed() && self.stream.is_pinned() {
            notes.pin(self.reason().unwrap_or(Reason::Shared));
            self.ownership = Ownership::Pinned;
        }
    }

    /// Closing any descriptor of the socket has ended this process's locks, and another may have got a lane meanwhile.
    pub(super) fn renew_notes(&mut self) {
        let notes = self.notes();
        match self.ownership {
            _ if notes.0.is_none() => {}
            Ownership::User { .. } if notes.set(Note::User, true).is_ok() && notes.has(Note::Owner) => {
                self.fall_dormant(false);
                notes.knock();
            }
            Ownership::Owner { is_clear } => {
                let _ = [notes.set(Note::User, true), notes.set(Note::Owner, true), notes.set(Note::Lane, !is_clear)];
            }
            _ => {}
        }
    }
}
