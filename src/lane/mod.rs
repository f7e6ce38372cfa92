//! The fast path of one connection.

pub mod budget;
mod leftover;
mod rate;
pub mod rdma;
mod ring;
pub mod shm;

use std::time::Duration;

pub use leftover::Leftover;

use crate::sys::buffers::{Piece, Readable, Sink, Source, Writable};
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::wire::{Flags, Status};

/// What all lanes of one transport have in common.
#[derive(Debug, PartialEq, Eq)]
pub struct Kind {
    /// The name in logs and reports.
    pub name: &'static str,
    /// The kind of network, as logs and reports name it.
    pub fabric: Option<&'static str>,
    /// Whether a dead link shows only in calls of [`Lane::confirm`].
    pub fails_silently: bool,
    /// Whether a written byte or status reaches the peer even if this process dies at once. Such a lane cannot fail, and needs no markers.
    pub is_immediate: bool,
    pub has_zcopy: bool,
    /// Whether all of its memory is in use from the start, however little it carries.
    pub pins_memory: bool,
}

/// What never changes about a lane.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    pub kind: &'static Kind,
    /// The size of the ring that this end sends into.
    pub capacity: usize,
    /// What this end's seal says, and what the peer's must say. The two ends agree only if nobody is in between.
    pub identity: u64,
    pub peer_identity: u64,
    /// Whether this end must write nothing on TCP before the peer's seal, because only that shows that the peer has
    /// Sidelane.
    pub seals_second: bool,
    /// The process at the other end of an immediate lane, or zero if that is in another pid namespace.
    pub peer_process: Option<i32>,
}

impl Traits {
    /// How much of the ring must be free for the socket to be writable.
    #[inline]
    pub fn low_water(&self) -> usize {
        self.capacity / 4
    }
}

/// The events for which a sleeping thread wants the bell to ring. It always rings for a change of status.
#[derive(Clone, Copy, Debug, Default)]
pub struct WakeFor {
    pub data: bool,
    pub room: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShortWrite {
    NotTried,
    Done,
    /// The message is in the ring, and the lane must be left: it is over budget, or the peer has left it meanwhile and may
    /// never look there.
    Last,
}

#[derive(Clone, Copy, Default)]
pub struct ShortRead {
    pub count: usize,
    /// Zero, or the time until which the reader had better spin, so that the writer gets ahead.
    pub pause_until: Instant,
    /// Whether the peer has left meanwhile, and may send these bytes again.
    pub is_last: bool,
}

/// Two rings, a status in each direction, and a bell.
///
/// No method waits, and none fails: a fault is kept, and shows as `DOWN` or `BROKEN` from [`Lane::refresh`].
pub trait Lane: Send {
    fn traits(&self) -> Traits;

    /// Takes in what the peer has sent, and returns its flags.
    fn refresh(&mut self) -> Flags;
    /// The peer's status, at least as new as the last refresh.
    fn peer_status(&self) -> Status;
    /// Shows the peer a status, after all payload so far and with the exact count of consumed bytes.
    fn publish(&mut self, status: Status);

    /// Copies as much as fits into the peer's ring. It stops short of a bad address, and `from.has_faulted()` then says
    /// so.
    fn write(&mut self, from: &mut Source) -> usize;
    /// A short cut for [`Lane::refresh`] and [`Lane::write`]: writes all of a short message to a peer that has none of
    /// the `unwelcome` flags, or does nothing. A lane that is not immediate may do so only if that does not newly make
    /// [`Lane::is_backed_up`] true, and only if `write` has been called since the last `confirm`.
    fn write_short(&mut self, _message: Piece<Readable>, _unwelcome: Flags) -> ShortWrite {
        ShortWrite::NotTried
    }
    /// From here on, holds no more unconsumed bytes than about `limit`.
    fn limit(&mut self, _limit: usize) {}
    /// Whether at least the low-water mark is free.
    fn is_writable(&mut self) -> bool;
    /// The stream offset up to which the peer's program is known to have consumed, and the bytes held beyond it.
    fn unconsumed(&mut self) -> (u64, usize);
    /// The most bytes that [`Lane::recall`] would give.
    fn recallable(&mut self) -> usize {
        self.unconsumed().1
    }
    /// Appends the held bytes to `to`, those of a withdrawn offer included, and returns their stream offset. On an
    /// immediate lane the peer must already have been told that they will be sent again by TCP.
    fn recall(&mut self, to: &mut Vec<u8>) -> u64;

    /// Copies bytes out of the ring. Unless it is a peek, the peer may then forget them. A bad address stops it as
    /// it does a write.
    fn read(&mut self, into: &mut Sink, peek: bool) -> usize;
    /// As [`Lane::write_short`], for a read that finds a few bytes.
    fn read_short(&mut self, _into: Piece<Writable>, _unwelcome: Flags) -> ShortRead {
        ShortRead::default()
    }
    /// As [`Lane::write`], for `len` bytes that wait in a pipe. It takes all or none.
    fn write_from_pipe(&mut self, _pipe: Fd, _len: usize) -> usize {
        0
    }
    /// As a peek, into a pipe that does not block. It may give fewer than have arrived, or none.
    fn peek_into_pipe(&mut self, _pipe: Fd, _len: usize) -> usize {
        0
    }
    /// Whether there is surely no byte to read, and none of the `unwelcome` flags. A lane may always say no.
    fn is_silent(&mut self, _unwelcome: Flags) -> bool {
        false
    }
    /// The stream offset that the program has consumed, and the bytes beyond it, those on offer included.
    fn unread(&mut self) -> (u64, usize);

    /// The time that the network adds to a prompt peer's answer, or `None` if that is too long for spinning to pay.
    fn expected_wait(&self) -> Option<Duration> {
        Some(Duration::ZERO)
    }
    /// The descriptor that becomes readable when the bell rings.
    fn bell(&self) -> Fd;
    /// Asks for one ring of the bell. The caller must look at the lane again before it sleeps.
    fn arm(&mut self, interest: WakeFor);
    /// Makes the bell's descriptor unreadable again.
    fn clear_bell(&mut self);

    /// A descriptor that becomes readable when the lane has failed. Without one, the bell hangs up when the peer lets go.
    fn alarm(&self) -> Option<Fd> {
        None
    }
    /// Whether the lane has failed, as far as can be known now. It may take a system call.
    fn has_failed(&mut self) -> bool {
        self.refresh().contains(Flags::DOWN)
    }

    /// Whether this process has the other end of an immediate lane too, so that its death would take the unread bytes.
    fn has_both_ends(&self) -> bool {
        false
    }
    /// After this end has left an immediate lane, wakes the peer, whatever it is waiting for. Dropping the lane does so
    /// too.
    fn hang_up(&mut self) {}
    /// Only for an immediate lane: the offset from which the peer resends. This end must consume nothing more.
    fn peer_resends_from(&mut self) -> u64 {
        self.unread().0
    }
    /// The bytes that have arrived and are unread, to outlast the lane. `None` if there is no memory for them.
    fn take_unread(&mut self) -> Option<Leftover> {
        Leftover::copied(self.unread().1, |room| self.read(room, true))
    }

    /// Whether all that was written and published has reached the peer. If not, the bell rings when it has.
    fn confirm(&mut self) -> bool {
        true
    }

    /// Whether the lane is timing an answer, so that [`Lane::handle_timeout`] must be called now and then.
    fn awaits_answer(&self) -> bool {
        false
    }

    /// Fails the lane if an answer is overdue.
    fn handle_timeout(&mut self) {}

    /// Whether the lane has something to send once the peer allows, so that some thread must watch its bell.
    fn is_backed_up(&self) -> bool {
        false
    }

    /// Whether it has grown past what the process may hold of its kind of memory, and so must be given up.
    fn is_over_budget(&self) -> bool {
        false
    }

    /// Lets the lane go, which has done no harm. What is slow to make may serve another connection.
    fn retire(self: Box<Self>) {}

    /// Ends all traffic. Bytes that this end's device has acknowledged can still be read.
    fn stop(&mut self) {}

    /// Zero copy, if the lane has it.
    fn zcopy(&mut self) -> Option<&mut dyn Zcopy> {
        None
    }
}

/// How long the call that makes an offer can wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Caller {
    #[default]
    Blocking,
    NonBlocking,
    Asynchronous,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    pub caller: Caller,
    /// Whether the user has set the threshold, so that measured costs do not count.
    pub is_forced: bool,
}

/// Offered bytes that have gone, by either way.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sent {
    pub zcopy: usize,
    pub bcopy: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PeerOffers {
    /// How many the peer has made on this lane.
    pub count: u64,
    /// The bytes that are on offer now, as [`Lane::unread`] counts them.
    pub len: usize,
}

/// Moves large writes between the two programs' own buffers.
#[allow(unsafe_code, reason = "its callers lend the program's buffers")]
pub trait Zcopy {
    /// Whether `len` bytes are better offered than copied now.
    fn is_worthwhile(&self, len: usize, terms: Terms) -> bool;
    /// Offers the next piece of `from`, behind any that is open, and returns its length or zero. Nothing else may be
    /// written until [`Zcopy::withdraw`].
    ///
    /// # Safety
    /// The piece stays readable until `take_sent` has counted all of it, or the device has let go after `withdraw`.
    unsafe fn offer(&mut self, from: &Source, terms: Terms) -> usize;
    /// Moves the offers on. Gives how long they are worth waiting for, or `None` once they are taken or declined.
    fn offer_expiry(&mut self) -> Option<Instant>;
    /// How many more offered bytes the peer has, or the ring. While any is left, they may not be the first ones. Those
    /// of an asynchronous caller always are.
    fn take_sent(&mut self) -> Sent;
    /// Ends the offers, and returns how many more of their bytes count as sent. Some may still be on their way.
    fn withdraw(&mut self) -> Sent;
    /// Whether the device still reads from withdrawn offers. If so, the bell rings when it is done.
    fn is_reading_offers(&mut self) -> bool;

    fn peer_offers(&self) -> PeerOffers;
    /// Whether the next bytes of the stream are on offer.
    fn is_offered(&self) -> bool;
    /// Opens the first pieces of `into` to the peer's offer if they are worth it, and otherwise declines the offer.
    /// Returns how many targets it has opened.
    ///
    /// # Safety
    /// Each piece stays writable until its target is collected, or the lane is dropped.
    unsafe fn open_targets(&mut self, into: &Sink) -> usize;
    /// Opens the next piece of `into` behind any targets that are open, so that their round trips overlap.
    ///
    /// # Safety
    /// As for [`Zcopy::open_targets`].
    unsafe fn open_next_target(&mut self, into: &Sink) -> bool;
    /// The bytes that the oldest target got, once the peer's access to it is over.
    fn collect_target(&mut self) -> Option<usize>;
    /// Asks for the rest of the peer's offers through the ring.
    fn decline(&mut self);

    /// The hits and the misses of the registration cache.
    fn cache_counts(&self) -> (u64, u64);
}
