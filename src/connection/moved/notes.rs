//! What the holders of a moved socket tell each other. They share no memory, so each note is a lock on a byte of the socket.
//!
//! Locks reach every holder, whatever its user or namespace, and those of a process end with it.

use std::ops::Range;

use crate::connection::mailbox::Mailbox;
use crate::sys::Result;
use crate::sys::fd::Fd;
use crate::sys::file_lock::{self, Term};
use crate::wire::Reason;

/// The values are the bytes. Locks on neighbours would merge.
#[derive(Clone, Copy)]
pub(super) enum Note {
    /// Every holder has the library, or has a ticket.
    AllKnown = 0,
    /// Some process has a lane, or has had one and has bytes from it that the kernel lacks.
    Engaged = 2,
    /// Two processes have been using the socket at once, so the counts of either may be behind.
    Crowded = 4,
    /// This process may use the socket at any moment. It and all later places keep other processes off a lane.
    User = 6,
    /// The socket stays on TCP.
    Pinned = 8,
}

/// How a socket goes to its heir. The values pick the places for the tickets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// The heir takes the giver's place, and its process id.
    Exec = 1,
    /// The heir is the giver's child.
    Spawn = 2,
    Pass = 3,
}

impl Way {
    pub fn reason(self) -> Reason {
        if self == Self::Pass { Reason::Passed } else { Reason::Exec }
    }
}

/// Each process has this many places for the tickets that it issues.
const TICKETS: i64 = 256;
const PROCESSES: i64 = 1 << 22;
/// A lock at this place plus a family's number keeps all other families off a lane.
const KEEPERS: i64 = 1 << 40;
/// The lane's owner has a lock from this place plus its mailbox's number. The length names the connection.
const OWNERS: i64 = 1 << 62;

fn byte(place: i64) -> Range<i64> {
    place..place + 1
}

/// The places for the tickets of one giver, or of any.
fn tickets(way: Way, giver: Option<i32>) -> Range<i64> {
    let base = (way as i64) << 32;
    let givers = giver.map_or(0..PROCESSES, |giver| byte(giver.into()));
    base + givers.start * TICKETS..base + givers.end * TICKETS
}

#[derive(Clone, Copy)]
pub(super) struct Notes(pub Fd);

impl Notes {
    /// A failure counts as a lock, which is the safe answer.
    fn find(self, range: Range<i64>) -> Option<Range<i64>> {
        file_lock::find(self.0, range.clone()).unwrap_or(Some(range))
    }

    pub fn set(self, note: Note, is_set: bool) -> Result<()> {
        let term = if let Note::User = note { Term::Process } else { Term::File };
        file_lock::set(self.0, term, byte(note as i64), is_set)
    }

    /// [`Note::User`] counts only for other processes.
    pub fn has(self, note: Note) -> bool {
        matches!(file_lock::find(self.0, byte(note as i64)), Ok(Some(_)))
    }

    /// Says that the socket is on its way to a process which may lack the library. Only one that has it takes the ticket.
    pub fn issue_ticket(self, way: Way, giver: i32) -> Option<()> {
        let places = tickets(way, Some(giver));
        let free = self.find(places.clone()).map_or(places.start, |issued| issued.end);
        (free + 1 < places.end).then(|| file_lock::set(self.0, Term::File, byte(free), true).ok())?
    }

    pub fn take_ticket(self, way: Way, giver: Option<i32>) -> Option<()> {
        let issued = file_lock::find(self.0, tickets(way, giver)).ok()??;
        file_lock::set(self.0, Term::File, byte(issued.end - 1), false).ok()
    }

    /// The process that has issued one of these tickets.
    pub fn any_giver(self, way: Way) -> Option<i32> {
        let places = tickets(way, None);
        Some(((file_lock::find(self.0, places.clone()).ok()??.start - places.start) / TICKETS) as i32)
    }

    pub fn keep_for(self, own: Mailbox) -> Result<()> {
        file_lock::set(self.0, Term::File, byte(KEEPERS + 2 * own.family() as i64), true)
    }

    /// Why this process can have no lane now.
    pub fn obstacle(self, own: Mailbox) -> Option<Reason> {
        let own_place = KEEPERS + 2 * own.family() as i64;
        let lock = self.find(Note::User as i64..own_place).or_else(|| self.find(own_place + 1..OWNERS))?;
        let is_ticket = |&way: &Way| tickets(way, None).contains(&lock.start);
        Some([Way::Exec, Way::Spawn, Way::Pass].into_iter().find(is_ticket).map_or(Reason::Shared, Way::reason))
    }

    pub fn set_owner(self, mailbox: Mailbox, index: u32) -> Result<()> {
        let start = OWNERS + mailbox.0 as i64;
        file_lock::set(self.0, Term::Process, start..start + i64::from(index) + 1, true)
    }

    pub fn clear_owner(self) {
        let _ = file_lock::set(self.0, Term::Process, OWNERS..i64::MAX, false);
    }

    /// The other process that has a lane, and its index for the connection.
    pub fn owner(self) -> Option<(Mailbox, u32)> {
        let lock = file_lock::find(self.0, OWNERS..i64::MAX).ok()??;
        Some((Mailbox((lock.start - OWNERS) as u64), (lock.end - lock.start - 1) as u32))
    }
}
