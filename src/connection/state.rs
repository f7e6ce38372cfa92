//! A connection's states.
//!
//! ```text
//! Fresh -> Listening ---------------------------------+
//!   |                                                 v
//!   +-> Managed -> (no lane ever again) Direct ---> Closed
//!          |                                          ^
//!          +-> Closing -> (the stream has settled) ---+
//! ```

use super::peers::Peer;
use crate::stream::Start;
use crate::transport::Endpoints;

#[derive(Clone, Copy)]
pub enum State {
    Fresh,
    Listening,
    /// Connected or connecting. The program's calls go through the stream.
    Managed(Origin),
    /// Connected or connecting. The kernel alone serves it, and the stream only counts.
    Direct(Origin),
    /// The program is done with it, and its stream still needs the socket.
    Closing(Origin),
    /// Nothing is left to do but to write the report, if it was ever connected.
    Closed(Option<Origin>),
}

/// What is fixed when a socket connects.
#[derive(Clone, Copy)]
pub struct Origin {
    pub(super) endpoints: Endpoints,
    pub(super) start: Start,
    /// Whether the rules want its first bytes held, though `start` may have spared it that.
    pub(super) is_eager: bool,
}

impl State {
    pub fn is_fresh(&self) -> bool {
        matches!(self, Self::Fresh)
    }

    pub fn is_listening(&self) -> bool {
        matches!(self, Self::Listening)
    }

    #[inline]
    pub fn is_managed(&self) -> bool {
        matches!(self, Self::Managed(_))
    }

    /// Whether the program has it connected, or connecting.
    #[inline]
    pub fn is_connected(&self) -> bool {
        matches!(self, Self::Managed(_) | Self::Direct(_))
    }

    pub fn is_closing(&self) -> bool {
        matches!(self, Self::Closing(_))
    }

    /// Whether the program is done with it.
    pub fn is_closed(&self) -> bool {
        matches!(self, Self::Closing(_) | Self::Closed(_))
    }

    /// Whether the stream has, or may get, work that the kernel knows nothing of.
    #[inline]
    pub fn needs_stream(&self) -> bool {
        matches!(self, Self::Managed(_) | Self::Closing(_))
    }

    pub(super) fn origin(&self) -> Option<Origin> {
        match *self {
            Self::Fresh | Self::Listening => None,
            Self::Managed(origin) | Self::Direct(origin) | Self::Closing(origin) => Some(origin),
            Self::Closed(origin) => origin,
        }
    }

    pub fn endpoints(&self) -> Option<Endpoints> {
        self.origin().map(|origin| origin.endpoints)
    }

    /// What is remembered of the peer of an eager connection.
    pub(super) fn eager_peer(&self) -> Option<Peer> {
        Peer::of(&self.origin().filter(|origin| origin.is_eager)?.endpoints)
    }

    /// Whether it is eager, and small connections to its peer follow each other too fast for lanes.
    pub fn has_rushing_peer(&self) -> bool {
        self.eager_peer().is_some_and(|peer| peer.is_rushing())
    }
}
