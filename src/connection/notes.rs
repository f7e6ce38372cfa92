//! What the holders of a socket tell each other. Each note is a lock on a byte of the socket.
//!
//! Locks reach every holder, whatever its user or namespace, and need no descriptor. Those of a process end with it.

use std::ops::Range;

use crate::sys::fd::Fd;
use crate::sys::file_lock::{self, Term};
use crate::sys::net::tcp_state::{FIN_WAIT1, FIN_WAIT2};
use crate::sys::{Result, net};
use crate::wire::Reason;

/// Each value is the offset of the byte to lock. They are two apart, because the kernel merges adjacent locks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Note {
    /// Every holder has the library, or has a ticket.
    AllKnown = 0,
    /// The owner knows something that neither the kernel nor the peer does.
    Indispensable = 2,
    NegativeReceiveTimeout = 4,
    NegativeSendTimeout = 6,
    /// A holder without the library may have kept a copy, whatever any process remembers.
    Doubted = 8,
    /// This process has bytes that the kernel lacks, so no other may read.
    Owner = 10,
    /// This process has a lane or is leaving it, so no other may do anything with the socket.
    Lane = 12,
    /// This process may use the socket at any moment. This and all later locks keep other processes off a lane.
    User = 14,
    /// This user has the socket in an epoll set. So it never makes way, and a knock would only give it a false edge.
    Watcher = 16,
}

/// How a socket goes to its heir. The values pick the offsets for the tickets.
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

/// A lock at this offset plus twice a reason's code keeps the socket on TCP for good.
const PINS: i64 = 1 << 10;
/// Each process has this many offsets for the tickets that it issues.
const TICKETS: i64 = 256;
const PROCESSES: i64 = 1 << 22;

/// A lock at this range's start plus a count says that the owner is indispensable until so many bytes have been written.
const OWED: Range<i64> = 1 << 40..1 << 61;
/// As [`OWED`]. The peer has yet to resend bytes, so its stream cannot end when just so many have been read.
const AWAITED: Range<i64> = OWED.end..i64::MAX;

fn byte(offset: i64) -> Range<i64> {
    offset..offset + 1
}

/// The offsets for the tickets of one giver, or of any.
fn tickets(way: Way, giver: Option<i32>) -> Range<i64> {
    let base = (way as i64) << 32;
    let givers = giver.map_or(0..PROCESSES, |giver| byte(giver.into()));
    base + givers.start * TICKETS..base + givers.end * TICKETS
}

#[derive(Clone, Copy)]
pub struct Notes(pub Fd);

impl Notes {
    /// A failure counts as a lock, which is the safe answer.
    fn find(self, range: Range<i64>) -> Option<Range<i64>> {
        file_lock::find(self.0, range.clone()).unwrap_or(Some(range))
    }

    pub fn set(self, note: Note, is_set: bool) -> Result<()> {
        let term = if note as i64 >= Note::Owner as i64 { Term::Process } else { Term::File };
        file_lock::set(self.0, term, byte(note as i64), is_set)
    }

    /// A process does not see the notes that speak of itself.
    pub fn has(self, note: Note) -> bool {
        matches!(file_lock::find(self.0, byte(note as i64)), Ok(Some(_)))
    }

    /// Takes back all that this process has said of itself.
    pub fn clear_own(self) {
        let _ = file_lock::set(self.0, Term::Process, Note::Owner as i64..Note::Watcher as i64 + 1, false);
    }

    fn set_count(self, offsets: Range<i64>, count: Option<u64>) {
        let range = count.map_or(offsets.clone(), |count| byte(offsets.start + count as i64));
        let _ = file_lock::set(self.0, Term::File, range, count.is_some());
    }

    fn count(self, offsets: Range<i64>) -> Option<u64> {
        Some((file_lock::find(self.0, offsets.clone()).ok()??.start - offsets.start) as u64)
    }

    pub fn set_owed(self, written: Option<u64>) {
        self.set_count(OWED, written);
    }

    pub fn owed(self) -> Option<u64> {
        self.count(OWED)
    }

    pub fn set_awaited(self, read: Option<u64>) {
        self.set_count(AWAITED, None);
        self.set_count(AWAITED, read);
    }

    pub fn awaited(self) -> Option<u64> {
        self.count(AWAITED)
    }

    pub fn pin(self, reason: Reason) {
        let _ = file_lock::set(self.0, Term::File, byte(PINS + 2 * reason as i64), true);
    }

    pub fn pinned(self) -> Option<Reason> {
        let lock = file_lock::find(self.0, PINS..2 * PINS).ok()??;
        Reason::from_code(((lock.start - PINS) / 2) as u8).or(Some(Reason::Shared))
    }

    /// Says that the socket is on its way to a process which may lack the library. Only one that has it takes the ticket.
    pub fn issue_ticket(self, way: Way, giver: i32) -> Option<()> {
        let offsets = tickets(way, Some(giver));
        let free = self.find(offsets.clone()).map_or(offsets.start, |issued| issued.end);
        (free + 1 < offsets.end).then(|| file_lock::set(self.0, Term::File, byte(free), true).ok())?
    }

    pub fn take_ticket(self, way: Way, giver: Option<i32>) -> Option<()> {
        let issued = file_lock::find(self.0, tickets(way, giver)).ok()??;
        file_lock::set(self.0, Term::File, byte(issued.end - 1), false).ok()
    }

    /// The process that has issued one of these tickets.
    pub fn any_giver(self, way: Way) -> Option<i32> {
        let offsets = tickets(way, None);
        Some(((file_lock::find(self.0, offsets.clone()).ok()??.start - offsets.start) / TICKETS) as i32)
    }

    /// Why this process can have no lane now. `for_user` is the reason to give if another process uses the socket.
    pub fn obstacle(self, for_user: Reason) -> Option<Reason> {
        let lock = self.find(Note::User as i64..OWED.start)?;
        let is_ticket = |&way: &Way| tickets(way, None).contains(&lock.start);
        Some([Way::Exec, Way::Spawn, Way::Pass].into_iter().find(is_ticket).map_or(for_user, Way::reason))
    }

    /// Has the other holders look at the notes. Setting this option wakes all who wait for room on the socket, if it has
    /// any. After a shutdown it may have none for long, but another shutdown then changes nothing and wakes all.
    pub fn knock(self) {
        if let Ok(FIN_WAIT1 | FIN_WAIT2) = net::tcp_info(self.0).map(|info| info.tcpi_state) {
            let _ = net::shutdown(self.0, libc::SHUT_WR);
        } else if let Ok(value) = net::option::<i32>(self.0, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT) {
            let _ = net::set_option(self.0, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, value);
        }
    }
}
