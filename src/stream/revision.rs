//! The one place where a stream's changes become news. No part announces its own: its state is compared.

use std::ops::{Deref, DerefMut};

use super::loans::Offer;
use super::search::Phase;
use super::{Ending, Fin, Receiving, Sending, Step, Stream};
use crate::sys::Errno;
use crate::sys::clock::Instant;
use crate::wire::Flags;

/// All that [`Stream::needs`] and the program's view depend on, except the bytes in the kernel and in the lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct State {
    search: Phase,
    step: Step,
    sending: Sending,
    receiving: Receiving,
    fins: (Fin, Fin),
    ending: Ending,
    lane: Option<u32>,
    flags: (Flags, Flags),
    is_proven: bool,
    is_backed_up: bool,
    spool: usize,
    leftover: (usize, bool),
    send_limit: usize,
    owes_room: bool,
    error: Option<Errno>,
    has_unread_seal: bool,
    offer: Offer,
    targets: (usize, usize),
    has_promise: bool,
    wakes: u32,
    deadlines: [Option<Instant>; 5],
}

impl State {
    pub fn of(stream: &Stream) -> Self {
        let Stream { search, switch, session, input, output, loans, stall, ending, tcp, accounts, policy: _ } = stream;
        Self {
            search: search.phase,
            step: switch.step,
            sending: output.path,
            receiving: input.path,
            fins: (input.fin, output.fin),
            ending: *ending,
            lane: session.lane_number(),
            flags: (session.ours.flags, session.theirs.flags),
            is_proven: session.is_proven,
            is_backed_up: session.is_backed_up,
            spool: output.spool.len(),
            leftover: (input.leftover.len(), input.is_given_away),
            send_limit: output.send_limit,
            owes_room: output.owes_room,
            error: tcp.error,
            has_unread_seal: tcp.unread_seal.is_some(),
            offer: loans.offer,
            targets: (loans.open_targets, loans.closed_targets.len()),
            has_promise: loans.promised_after.is_some(),
            wakes: accounts.edges.wakes,
            deadlines: [
                Some(switch.deadline),
                input.expects_until,
                stall.deadline(),
                stall.reader,
                output.answer.map(|answer| answer.next_check),
            ],
        }
    }
}

/// A stream that counts its changes. Any mutable use makes the next [`Tracked::revision`] compare its state.
pub struct Tracked {
    /// The short cuts use this directly, since they change no state.
    pub(super) stream: Stream,
    is_touched: bool,
    revision: u32,
    known: State,
}

impl Tracked {
    pub fn new(stream: Stream) -> Self {
        Self { known: State::of(&stream), stream, is_touched: false, revision: 0 }
    }

    /// Changes whenever [`Stream::needs`] does, or the program's view for any cause but traffic on the lane.
    #[inline]
    pub fn revision(&mut self) -> u32 {
        if self.is_touched {
            self.compare();
        }
        self.revision
    }

    fn compare(&mut self) {
        self.is_touched = false;
        let state = State::of(&self.stream);
        if state != self.known {
            self.known = state;
            self.invalidate();
        }
    }

    /// Counts a change that the state does not show, as when another process may use the socket.
    pub fn invalidate(&mut self) {
        self.revision = self.revision.wrapping_add(1);
    }
}

impl Deref for Tracked {
    type Target = Stream;

    #[inline]
    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl DerefMut for Tracked {
    #[inline]
    fn deref_mut(&mut self) -> &mut Stream {
        self.is_touched = true;
        &mut self.stream
    }
}
