//! A socket that goes to another program, by exec or over a unix socket.
//!
//! The *giver* hands back first and issues a ticket, since its *heir* may lack the library. An heir that has it takes the
//! ticket. A lane needs that no ticket is left.
//!
//! A giver without the library issues no tickets, and may have relayed the socket. Its heir takes a lane only if it can
//! see the giver in /proc and finds no other process there with the socket, or if `LISTEN_PID` names it.

use super::{Note, Notes, Ownership, Standing, Way};
use crate::connection::Io;
use crate::connection::options::has_kernel_only_option;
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
    Notes(socket).has(Note::AllKnown) && !Notes(socket).has(Note::Doubted)
}

impl Ownership {
    /// Issues a ticket for a socket that has been released. Returns whether it has.
    pub(in crate::connection) fn give(&mut self, io: &mut Io, by: Way, is_in_set: bool) -> bool {
        let notes = Notes(io.fd());
        if io.stream.search.is_over()
            || notes.set(Note::User, true).is_err()
            || notes.issue_ticket(by, setup::pid()).is_none()
        {
            return false;
        } else if self.are_known {
            let _ = notes.set(Note::AllKnown, true);
        }
        self.begin_sharing(io, by.reason());
        io.stream.accounts.set_reason(by.reason());
        self.follow_stream(io, !is_in_set);
        if self.standing == Standing::User && !is_in_set && io.requests.is_empty() {
            self.fall_dormant(io, true);
        }
        true
    }

    /// The call for which a ticket was issued has failed.
    pub fn take_back_ticket(&self, io: &Io, way: Way) {
        Notes(io.fd()).take_ticket(way, Some(setup::pid()));
    }

    /// Makes a new connection that of an heir.
    pub fn inherit(&mut self, io: &mut Io, giver: Giver) {
        self.begin_sharing(io, giver.way());
        self.are_known = false;
        // Locks outlast an exec.
        self.fall_dormant(io, true);
        self.standing = Standing::Dormant { is_new: true };
    }

    /// Only /proc can tell from now on who has `socket`. A connection that is closing may have no descriptor of its own.
    pub fn doubt_holders(&mut self, socket: Fd) {
        self.are_known = false;
        let _ = Notes(socket).set(Note::Doubted, true);
    }

    /// No process without the library has the socket any more, or will use it.
    pub fn trust_holders(&self, io: &Io) {
        if has_kernel_only_option(io.fd()) {
            Notes(io.fd()).pin(Reason::Shared);
        } else {
            let _ = [Notes(io.fd()).set(Note::AllKnown, true), Notes(io.fd()).set(Note::Doubted, false)];
        }
    }

    pub(super) fn are_holders_known(&self, io: &Io) -> bool {
        if self.are_known { !Notes(io.fd()).has(Note::Doubted) } else { has_known_holders(io.fd()) }
    }

    /// Asks any holder that is in the way to make way. Ends the search if the socket is to stay on TCP.
    pub fn holders(&mut self, io: &mut Io) -> Holders {
        let Some(way) = self.way_of_sharing() else { return Holders::Dormant };
        let notes = Notes(io.fd());
        let is_idle = self.traffic_at_hand_back == Some(io.stream.accounts.traffic());
        match notes.obstacle(way).or(is_idle.then_some(way)) {
            Some(reason) => {
                match notes.pinned() {
                    Some(_) => io.end_search(Err(Reason::Shared)),
                    None if reason == way && !is_idle && !notes.has(Note::Watcher) => notes.knock(),
                    None => {}
                }
                Holders::InTheWay(reason)
            }
            None if self.are_holders_known(io) => Holders::Dormant,
            None => fd::inode(notes.0).map_or(Holders::Dormant, |inode| Holders::Unknown(way, inode)),
        }
    }
}
