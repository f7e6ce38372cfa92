//! Why a part of the stream cannot go on with the lane. The part returns it, and the stream acts on it.

use crate::sys::Errno;
use crate::wire::Reason;

#[derive(Clone, Copy)]
pub(super) enum Exit {
    /// This end goes on by TCP.
    Leave(Reason),
    /// As `Leave`, for news from the peer, which may repeat what this end has acted on.
    Follow(Reason),
    /// As `Leave`, from a lane that does not lead to the peer.
    Reject,
    /// The connection is reset, so that no loss is silent.
    Abort(Reason),
    /// TCP has ended with no marker, cleanly or with this error. The peer has died, or has reset the connection.
    PeerGone(Option<Errno>),
}
