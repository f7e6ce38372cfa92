//! Whether a connection may seek a lane, and why not.
//!
//! The rules have had their say before this, and a transport then judges the path. Until the last stage has said yes,
//! the library only counts.

use super::agenda::AGENDA;
use super::{Connection, LARGEST_LOW_WATER, Options, update_all};
use crate::durations;
use crate::setup;
use crate::sys::rate::Throttle;
use crate::sys::{private, uring};
use crate::wire::Reason;

/// How far a connection has come. Each stage asks only what has become worth its cost.
pub enum Stage<'a> {
    /// It is about to be made, and starts on TCP.
    Start(&'a Options),
    /// The library is about to act for it: to hold its first bytes, or to leave a verdict to a listener's workers.
    /// The caller holds no lock.
    Commitment(&'a Options),
    /// A rendezvous is about to begin. The function frees what is kept for later lanes, and says if there was any.
    /// The caller holds no lock.
    Search(&'a dyn Fn() -> bool),
    /// A lane has been found.
    Lane(&'a mut Connection),
}

/// [`Reason::Drained`] comes last at the start, since only that one lets the connection seek a lane later.
pub fn admit(stage: Stage) -> Result<(), Reason> {
    let of_socket = match &stage {
        Stage::Start(options) | Stage::Commitment(options) => options.veto(),
        Stage::Search(_) | Stage::Lane(_) => None,
    };
    if let Some(reason) = setup::vetoed().or(of_socket).or(setup::is_drained().then_some(Reason::Drained)) {
        return Err(reason);
    }
    match stage {
        Stage::Start(_) => Ok(()),
        Stage::Commitment(_) | Stage::Search(_) if has_raw_calls() => Err(Reason::RawCalls),
        Stage::Commitment(_) => Ok(()),
        Stage::Search(_) if has_unseen_ring() => Err(Reason::IoUring),
        Stage::Search(free_idle) => {
            let has_room = private::has_room_for_lane() || (free_idle() && private::has_room_for_lane());
            has_room.then_some(()).ok_or(Reason::NoResources)
        }
        Stage::Lane(connection) => match kernel_only_feature(connection) {
            Some((reason, feature)) => {
                connection.io.options.note_kernel_only(feature);
                Err(reason)
            }
            None if AGENDA.lock().is_refusing_lanes() && !connection.io.stream.lacks_required_lane() => {
                Err(Reason::Quiesced)
            }
            None => Ok(()),
        },
    }
}

/// What the socket may have got past the hooks, or from a relative.
fn kernel_only_feature(connection: &mut Connection) -> Option<(Reason, &'static str)> {
    connection.io.reread_low_water();
    if connection.io.options.low_water() > LARGEST_LOW_WATER {
        return Some((Reason::SocketOption, "SO_RCVLOWAT"));
    }
    let signed = connection.io.tcp.signature().map(|signature| (Reason::ProtectedPath, signature));
    signed.or_else(|| connection.waiters.memberships.obstacle())
}

/// If the loader has brought such code in unannounced, other connections may have lanes already.
fn has_raw_calls() -> bool {
    let has_some = setup::has_raw_calls();
    if has_some {
        update_all(|connection| connection.hand_back(Reason::RawCalls));
    }
    has_some
}

/// Whether the process has an io_uring whose requests cannot be seen. The answer keeps for a while.
fn has_unseen_ring() -> bool {
    static LOOKS: Throttle = Throttle::new();
    if !setup::get().settings.trusts_io_uring
        && LOOKS.run(durations::RING_SEARCH_INTERVAL, 100, uring::has_unknown_ring) == Some(Some(true))
    {
        setup::veto(Reason::IoUring);
    }
    setup::vetoed() == Some(Reason::IoUring)
}
