//! A socket that has gone to another program, by exec or over a unix socket.
//!
//! The *giver* hands back first and issues a ticket, since its *heir* may lack the library. An heir that has it takes the
//! ticket. A holder is then *dormant* until its program uses the socket. A lane needs that no ticket is left, and that
//! all other holders are dormant. One that wakes asks the lane's owner to hand back.
//!
//! The owner says that it has a lane and then looks for users. A holder that wakes says that it is one and then looks for
//! an owner. So at least one sees the other.

mod notes;

use std::time::Duration;

pub use notes::Way;
use notes::{Note, Notes};

use super::Connection;
use super::mailbox::Mailbox;
use crate::setup;
use crate::stream::{Handover, Kernel};
use crate::sys::clock::{self, Instant};
use crate::sys::fd::{self, Fd};
use crate::sys::process;
use crate::wire::Reason;

/// An heir is sure to look at the descriptors below this number.
pub const INHERITED_NUMBERS: i32 = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stance {
    Dormant,
    Using,
    /// It has a lane, or bytes from one.
    Owning,
    /// The stream is on its way back to TCP, for another holder.
    Yielding,
    /// All holders have been told that the socket stays on TCP.
    Pinned,
}

#[derive(Clone, Copy)]
pub(super) struct Moved {
    /// `Exec` or `Passed`.
    way: Reason,
    stance: Stance,
}

impl Moved {
    pub fn dormant(way: Reason) -> Self {
        Self { way, stance: Stance::Dormant }
    }

    pub fn reset_in_child(&mut self) {
        self.stance = Stance::Dormant;
    }
}

/// What a search must know of the socket's other holders.
pub enum Holders {
    Dormant,
    /// One is in the way, and may not be for long.
    InTheWay(Reason),
    /// A process without the library has given the socket with this inode, and may have left no ticket for its other heirs.
    Unknown(Reason, u64),
}

/// Where a socket comes from.
#[derive(Clone, Copy)]
pub enum Giver {
    /// This process before its exec, or its parent.
    Ancestor {
        parent: i32,
    },
    Sender,
}

impl Giver {
    fn way(self) -> Reason {
        if let Self::Sender = self { Reason::Passed } else { Reason::Exec }
    }

    /// Tells the other holders of `socket` that it has come to a process with the library.
    pub fn take_ticket(self, socket: Fd) -> Option<()> {
        let notes = Notes(socket);
        let Self::Ancestor { parent } = self else { return notes.take_ticket(Way::Pass, None) };
        // A giver that has not waited for its child has left it to the first process.
        let late_parent = || notes.any_giver(Way::Spawn).filter(|&giver| parent == 1 && process::has_ended(giver));
        notes
            .take_ticket(Way::Exec, Some(setup::pid()))
            .or_else(|| notes.take_ticket(Way::Spawn, Some(parent)))
            .or_else(|| notes.take_ticket(Way::Spawn, Some(late_parent()?)))
    }
}

/// Whether a process with the library has vouched for all holders of `socket`.
pub fn has_known_holders(socket: Fd) -> bool {
    Notes(socket).has(Note::AllKnown)
}

/// A dormant holder's wait for the process that has the lane.
#[derive(Default)]
pub(super) struct Waking {
    owner: Option<(Mailbox, u32)>,
    pause: Duration,
    /// Since when the socket has been engaged, with no owner.
    orphaned_since: Option<Instant>,
}

impl Waking {
    /// The connection must not be locked, since the background thread may need it.
    pub fn ask_and_wait(&mut self) {
        self.owner.into_iter().for_each(|(mailbox, index)| mailbox.ask_for(index));
        self.pause = (self.pause * 2).clamp(Duration::from_micros(100), Duration::from_millis(20));
        clock::sleep(self.pause);
    }
}

impl Connection {
    fn notes(&self) -> Notes {
        Notes(self.tcp.fd())
    }

    fn stance(&self) -> Option<Stance> {
        self.moved.map(|moved| moved.stance)
    }

    /// How another process has come to hold the socket, if one has.
    pub(super) fn way_of_sharing(&self) -> Option<Reason> {
        self.moved.map(|moved| moved.way).or(self.share.as_ref().map(|_| Reason::Forked))
    }

    fn take_stance(&mut self, stance: Stance) {
        self.moved.iter_mut().for_each(|moved| moved.stance = stance);
        self.news.force();
    }

    #[inline]
    pub(super) fn is_dormant(&self) -> bool {
        self.stance() == Some(Stance::Dormant) && self.needs_stream()
    }

    /// Ends a release, for another program that is about to get the socket. Returns whether that has a ticket.
    /// Otherwise the socket has escaped.
    pub fn give(&mut self, handover: Handover, by: Way) -> bool {
        self.remove_stamp();
        let (notes, is_new, way) = (self.notes(), self.moved.is_none(), by.reason());
        let is_in_sight = by == Way::Pass || (!self.descriptors.may_hide_one() && !self.registrations.survive_exec());
        let has_ticket = handover.is_only_counts()
            && handover.pinned.is_none()
            && is_in_sight
            // A relative that is asleep on the kernel socket would not hear of an heir's lane.
            && (!self.is_awaited_elsewhere() || notes.keep_for(Mailbox::own()).is_ok())
            && notes.set(Note::User, true).is_ok()
            && notes.issue_ticket(by, setup::pid()).is_some();
        if !has_ticket {
            self.escape(handover, way);
            return false;
        } else if is_new {
            let _ = notes.set(Note::AllKnown, true);
        }
        self.stream.unpack(handover);
        self.follow_holders();
        self.stream.note_other_holders(Some(way));
        self.moved = Some(Moved { way, stance: Stance::Using });
        self.tell_relatives_of_move(way);
        // An epoll set may wait for the socket with no further call on it. A sleeping thread makes one when it is woken.
        if !self.is_in_any_set() && self.requests.is_none() {
            self.fall_dormant();
        }
        true
    }

    /// The call for which [`Connection::give`] has issued a ticket has failed.
    pub fn take_back_ticket(&mut self, way: Way) {
        self.notes().take_ticket(way, Some(setup::pid()));
    }

    /// Makes a new connection that of an heir. `is_vouched_for` says that no holder without the library will use it.
    pub fn inherit(&mut self, giver: Giver, is_vouched_for: bool) {
        self.moved = Some(Moved::dormant(giver.way()));
        // Locks outlast an exec.
        self.fall_dormant();
        self.notes().clear_owner();
        if is_vouched_for {
            self.note_sole_holder();
        }
    }

    fn fall_dormant(&mut self) {
        let _ = self.notes().set(Note::User, false);
        self.subscription.cancel(self.handle);
        self.take_stance(Stance::Dormant);
        self.notify();
    }

    /// Returns false while another process has the lane.
    pub(super) fn try_wake(&mut self, waking: &mut Waking) -> bool {
        /// An owner that closes one of two descriptors takes its lock again at once.
        const GRACE: Duration = Duration::from_millis(100);
        if !self.is_dormant() {
            return true;
        }
        let notes = self.notes();
        let _ = notes.set(Note::User, true);
        waking.owner = notes.owner();
        let is_orphaned = waking.owner.is_none() && notes.has(Note::Engaged);
        waking.orphaned_since = is_orphaned.then(|| waking.orphaned_since.unwrap_or_else(Instant::now));
        if waking.owner.is_some() || waking.orphaned_since.is_some_and(|since| Instant::now() < since + GRACE) {
            return false;
        }
        self.take_stance(Stance::Using);
        self.stream.note_other_holders(None);
        self.reread_options();
        self.recount();
        if notes.has(Note::User) {
            let _ = notes.set(Note::Crowded, true);
        }
        if is_orphaned {
            // The owner has taken bytes with it.
            let mut handover = self.stream.pack(&mut self.tcp);
            self.tcp.reset();
            handover.note_loss();
            self.stream.unpack(handover);
        } else if let Some(reason) = setup::vetoed() {
            self.stream.pin(reason);
        }
        true
    }

    fn recount(&mut self) {
        if let Some(census) = self.tcp.census() {
            self.stream.recount(census.offsets);
        }
    }

    /// Ends the search if the socket is to stay on TCP.
    pub fn holders(&mut self) -> Holders {
        let Some(Moved { way, .. }) = self.moved else { return Holders::Dormant };
        let notes = self.notes();
        if notes.has(Note::Pinned) {
            self.stream.handle_no_lane(&mut self.tcp, Reason::Shared);
        }
        match (notes.obstacle(Mailbox::own()), fd::inode(self.tcp.fd())) {
            (Some(reason), _) => Holders::InTheWay(reason),
            (None, Some(inode)) if !notes.has(Note::AllKnown) => Holders::Unknown(way, inode),
            (None, _) => Holders::Dormant,
        }
    }

    /// No process without the library has the socket any more.
    pub fn note_sole_holder(&mut self) {
        let _ = self.notes().set(if self.has_kernel_only_option() { Note::Pinned } else { Note::AllKnown }, true);
    }

    /// Tells the other holders that this one is about to get a lane, unless one of them is in the way.
    pub(super) fn become_owner(&mut self) -> Result<(), Reason> {
        let (Some(Moved { way, .. }), notes) = (self.moved, self.notes()) else { return Ok(()) };
        self.take_stance(Stance::Owning);
        notes.set_owner(Mailbox::own(), self.handle.index()).or(Err(Reason::NoResources))?;
        match notes.obstacle(Mailbox::own()) {
            // An obstacle may be another owner, whose notes must stay.
            obstacle if obstacle.is_some() || !notes.has(Note::AllKnown) => {
                notes.clear_owner();
                self.take_stance(Stance::Using);
                return Err(obstacle.filter(|&reason| reason != Reason::Shared).unwrap_or(way));
            }
            _ if notes.has(Note::Crowded) => self.recount(),
            _ => {}
        }
        notes.set(Note::Engaged, true).or(Err(Reason::NoResources))
    }

    /// Starts to hand back, if another holder has woken.
    pub fn answer_holder(&mut self) {
        if self.stance() == Some(Stance::Owning) && self.is_managed() && self.notes().has(Note::User) {
            self.yield_to_holders();
        }
    }

    /// Hands back for another holder, which may also go on after this process has closed the socket.
    pub(super) fn yield_to_holders(&mut self) {
        if let Some(Moved { way, stance: Stance::Using | Stance::Owning }) =
            self.moved.filter(|_| self.is_managed() && self.is_ours())
        {
            if self.stance() == Some(Stance::Owning) {
                self.take_stance(Stance::Yielding);
            }
            self.abandon_requests(|_| true);
            self.stream.release(&mut self.tcp, way);
            self.follow_holders();
        }
    }

    /// Keeps the notes true to the stream.
    pub(super) fn follow_holders(&mut self) {
        let notes = self.notes();
        if self.stance() == Some(Stance::Yielding) && self.stream.is_settled() {
            let handover = self.stream.pack(&mut self.tcp);
            self.stream.unpack(handover);
            self.take_stance(Stance::Owning);
        }
        if self.stance() == Some(Stance::Owning) && self.stream.is_off_lane() {
            if !self.stream.has_news_for_program() {
                let _ = notes.set(Note::Engaged, false);
                self.take_stance(Stance::Using);
            }
            notes.clear_owner();
        }
        if self.stance() == Some(Stance::Using) && self.is_managed() && self.stream.is_pinned() {
            let _ = notes.set(Note::Pinned, true);
            self.take_stance(Stance::Pinned);
        }
    }

    /// Closing any descriptor of the socket has ended this process's locks.
    pub(super) fn renew_notes(&mut self) {
        if matches!(self.stance(), Some(Stance::Using | Stance::Owning | Stance::Yielding)) && !self.tcp.fd().is_none()
        {
            let _ = self.notes().set(Note::User, true);
            if self.stance() != Some(Stance::Using) {
                let _ = self.notes().set_owner(Mailbox::own(), self.handle.index());
            }
            self.notes().owner().into_iter().for_each(|(mailbox, index)| mailbox.ask_for(index));
        }
    }
}
