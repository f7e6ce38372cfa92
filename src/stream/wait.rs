//! What an operation says when it cannot go on. The operation itself never waits.

use crate::sys::Errno;
use crate::sys::clock::Instant;
use crate::sys::poll::Events;

/// Any change of the stream's revision ends each of these too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Data or room. This is where a call on TCP would block, or give EAGAIN.
    Ready(Events),
    /// More bytes than those that a peek has left in place. The kernel socket's readiness says nothing of them.
    MoreData,
    /// The peer's answer to an offer. The caller's buffer is lent, so it must try again until that is over.
    Offer(Instant),
    /// The end of a transfer that has begun. The caller's buffer is lent.
    Transfer(Option<Instant>),
    /// Bytes that have made the socket readable, and now come another way.
    Promise(Instant),
    /// The peer's reading of the last bytes.
    Reader(Instant),
    /// Only a change of state.
    Change(Option<Instant>),
    /// Nothing. The call has made progress, and tries again as soon as others have had the lock.
    Nothing,
}

impl Wait {
    pub fn events(self) -> Events {
        match self {
            Self::Ready(events) => events,
            Self::MoreData | Self::Promise(_) => Events::IN,
            Self::Reader(_) => Events::OUT,
            Self::Offer(_) | Self::Transfer(_) | Self::Change(_) | Self::Nothing => Events::empty(),
        }
    }

    /// When to try again at the latest.
    pub fn deadline(self) -> Option<Instant> {
        match self {
            Self::Ready(_) | Self::MoreData | Self::Nothing => None,
            Self::Offer(until) | Self::Promise(until) | Self::Reader(until) => Some(until),
            Self::Transfer(until) | Self::Change(until) => until,
        }
    }

    /// Whether a call on TCP would block here too, so that its time-out and signals apply.
    pub fn is_like_tcp(self) -> bool {
        matches!(self, Self::Ready(_) | Self::MoreData)
    }

    pub fn is_loan(self) -> bool {
        matches!(self, Self::Offer(_) | Self::Transfer(_))
    }
}

/// The outcome of one try at any operation, from the stream up to the program's call.
pub type Attempt<T> = Result<T, Stop>;

/// Why a try has not given its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// Not yet. The next try must wait for this.
    Wait(Wait),
    Error(Errno),
}

impl Stop {
    pub const NO_DATA: Self = Self::Wait(Wait::Ready(Events::IN));
    pub const NO_ROOM: Self = Self::Wait(Wait::Ready(Events::OUT));
}

impl From<Wait> for Stop {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

impl From<Errno> for Stop {
    fn from(error: Errno) -> Self {
        Self::Error(error)
    }
}
