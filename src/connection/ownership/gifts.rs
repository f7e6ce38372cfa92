//! A socket that goes to another program, by exec or over a unix socket.
//!
//! The *giver* hands back first and issues a ticket, since its *heir* may lack the library. An heir that has it takes the
//! ticket. A lane needs that no ticket is left.

use super::{Note, Notes, Ownership, Way};
use crate::connection::Connection;
use crate::setup;
use crate::sys::fd::{self, Fd};
use crate::sys::process;
use crate::wire::Reason;

/// An heir is sure to look at the descriptors below this number.
pub const INHERITED_NUMBERS: i32 = 256;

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
    Ancestor { parent: i32 },
    /// Whoever has the other end of a unix socket. This process has made that end.
    Sender { maker: i32 },
}

impl Giver {
    fn way(self) -> Reason {
        if let Self::Sender { .. } = self { Reason::Passed } else { Reason::Exec }
    }

    /// Whether a process without the library may have passed `socket` on, and so kept a copy for which no ticket is left.
    /// A giver is believed to be the sender if the unix socket is its own, this process's, or their parent's.
    pub fn may_be_relay(self, socket: Fd) -> bool {
        let (Self::Sender { maker }, Some(giver)) = (self, Notes(socket).any_giver(Way::Pass)) else { return false };
        giver == setup::pid() || ![giver, setup::pid(), process::parent(), 0].contains(&maker)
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

impl Connection {
    /// Another program is about to get the socket, which has been released. Returns whether that has a ticket.
    /// Otherwise the socket has escaped.
    pub fn give(&mut self, by: Way) -> bool {
        self.remove_stamp();
        let (notes, way) = (self.notes(), by.reason());
        let is_in_sight = by == Way::Pass || (!self.descriptors.may_hide_one() && !self.registrations.survive_exec());
        let has_ticket = !self.stream.is_pinned()
            && is_in_sight
            && notes.set(Note::User, true).is_ok()
            && notes.issue_ticket(by, setup::pid()).is_some();
        if !has_ticket {
            self.escape(way);
            return false;
        } else if self.sharing.are_known {
            let _ = notes.set(Note::AllKnown, true);
        }
        self.begin_sharing(way);
        self.stream.set_reason(way);
        self.follow_holders();
        if matches!(self.ownership, Ownership::User { .. }) && !self.must_stay_awake() {
            self.fall_dormant(true);
        }
        true
    }

    /// The call for which [`Connection::give`] has issued a ticket has failed.
    pub fn take_back_ticket(&mut self, way: Way) {
        self.notes().take_ticket(way, Some(setup::pid()));
    }

    /// Makes a new connection that of an heir. `is_vouched_for` says that no holder without the library will use it.
    pub fn inherit(&mut self, giver: Giver, is_vouched_for: bool) {
        self.begin_sharing(giver.way());
        self.sharing.are_known = false;
        // Locks outlast an exec.
        self.fall_dormant(true);
        self.ownership = Ownership::Dormant { is_new: true };
        if is_vouched_for {
            self.note_sole_holder();
        }
    }

    /// Only /proc can tell from now on who has the socket.
    pub fn doubt_holders(&mut self) {
        self.sharing.are_known = false;
        let _ = self.notes().set(Note::AllKnown, false);
    }

    pub(super) fn are_holders_known(&self) -> bool {
        self.sharing.are_known || self.notes().has(Note::AllKnown)
    }

    /// Asks any holder that is in the way to make way. Ends the search if the socket is to stay on TCP.
    pub fn holders(&mut self) -> Holders {
        let (Some(way), notes) = (self.way_of_sharing(), self.notes()) else { return Holders::Dormant };
        let is_idle = self.sharing.traffic_at_hand_back == Some(self.traffic());
        match notes.obstacle(way).or(is_idle.then_some(way)) {
            Some(reason) => {
                match notes.pinned() {
                    Some(_) => self.stream.handle_no_lane(&mut self.tcp, Reason::Shared),
                    None if reason == way && !is_idle => notes.knock(),
                    None => {}
                }
                Holders::InTheWay(reason)
            }
            None if self.are_holders_known() => Holders::Dormant,
            None => fd::inode(notes.0).map_or(Holders::Dormant, |inode| Holders::Unknown(way, inode)),
        }
    }

    /// No process without the library has the socket any more.
    pub fn note_sole_holder(&mut self) {
        if self.has_kernel_only_option() {
            self.notes().pin(Reason::Shared);
        } else {
            let _ = self.notes().set(Note::AllKnown, true);
        }
    }
}
