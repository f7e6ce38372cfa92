//! Leaves a lane across a network with no answer from the peer's process, which may be stopped.
//!
//! The end that leaves gives notice on the lane. Once the peer's device has acknowledged that, it stops the lane and
//! writes a final marker. The peer then resends with no marker of its own, so TCP brings nothing but payload.
//!
//! A stopped lane acknowledges nothing, and each end stops its lane and looks for a notice before it writes a marker.
//! So an end whose notice is acknowledged knows that the peer will see it in time. An end that sees a notice writes
//! nothing until the peer's marker has come, unless its own notice is acknowledged too. Then both write plain markers.

use super::switch::{SEAL_WAIT, SEAL_WINDOW};
use super::{Kernel, Sending, Stream};
use crate::sys::buffers::Source;
use crate::sys::clock::Instant;
use crate::wire::{Flags, Reason};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Notice {
    /// Ours counts if it is acknowledged by then.
    Given(Instant),
    /// This end has given none.
    Withheld,
    /// Both have given one, and ours got no acknowledgement. If no marker comes by then, nor did the peer's.
    Crossed(Instant),
}

impl Stream {
    pub(super) fn gives_notice(&self) -> bool {
        self.is_live() && self.exchange.as_ref().is_some_and(|exchange| !exchange.traits.kind.is_immediate)
    }

    pub(super) fn is_parting(&self) -> bool {
        matches!(self.sending, Sending::Parting(_))
    }

    /// A peer that has given notice may stop before its marker, so meanwhile the spool takes what the ring would have.
    pub(super) fn room_while_parting(&self) -> usize {
        let is_waiting = self.sending == Sending::Parting(Notice::Withheld);
        let limit = if is_waiting { self.policy.ring_size.min(self.spool.send_limit) } else { 0 };
        limit.saturating_sub(self.spool.bytes.len())
    }

    /// Whether accepted bytes cannot go on until the peer, which has given notice, writes its marker.
    pub fn awaits_marker_to_resend(&self) -> bool {
        self.sending == Sending::Parting(Notice::Withheld) && !self.spool.is_empty()
    }

    pub(super) fn notice_deadline(&self) -> Option<Instant> {
        match self.sending {
            Sending::Parting(Notice::Given(until) | Notice::Crossed(until)) => Some(until),
            _ => None,
        }
    }

    /// Stops sending on the lane. What TCP brings first is settled later.
    pub(super) fn begin_parting(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        let is_sound = self.is_sound() && !self.our_flags().contains(Flags::CLOSED);
        self.recall();
        self.exchange.iter_mut().for_each(|exchange| exchange.ours.reason = Some(reason));
        if is_sound {
            self.publish(Flags::PARTING);
        }
        let notice = if is_sound { Notice::Given(kernel.now() + SEAL_WINDOW) } else { Notice::Withheld };
        self.set_sending(Sending::Parting(notice));
    }

    pub(super) fn step_parting(&mut self, kernel: &mut dyn Kernel) {
        let Sending::Parting(notice) = self.sending else { return };
        let is_acknowledged = match notice {
            Notice::Given(until) if kernel.now() < until => match self.lane.as_mut().map(|lane| lane.confirm()) {
                Some(false) => return,
                confirmed => confirmed.is_some(),
            },
            // The peer's device may not have had the acknowledgement yet, so the lane stays.
            Notice::Withheld if self.peer_flags().contains(Flags::PARTING) => return,
            Notice::Crossed(until) if kernel.now() < until => return,
            _ => false,
        };
        self.drop_lane();
        let has_notice = self.peer_flags().contains(Flags::PARTING);
        match notice {
            _ if self.peer_flags() & (Flags::CLOSED | Flags::LEFT) == Flags::CLOSED => {}
            Notice::Withheld if has_notice => {}
            Notice::Given(_) if has_notice && !is_acknowledged => {
                self.set_sending(Sending::Parting(Notice::Crossed(kernel.now() + SEAL_WAIT)))
            }
            _ => self.end_parting(kernel, is_acknowledged && !has_notice),
        }
    }

    /// The peer has given notice, and may have stopped before its marker. Until it stops the lane, a close can still go
    /// that way. Returns whether the lane has all that the spool holds.
    pub(super) fn return_spool_to_lane(&mut self) -> bool {
        let (Sending::Parting(Notice::Withheld), Some(lane), Some(exchange)) =
            (self.sending, &mut self.lane, &mut self.exchange)
        else {
            return false;
        };
        if lane.zcopy().is_some_and(|zcopy| zcopy.is_reading_offers()) {
            return false;
        }
        let (consumed, held) = lane.unconsumed();
        let had = (consumed + held as u64 - exchange.recalled.start) as usize;
        let rest = self.spool.bytes.as_slice().get(had..).unwrap_or_default();
        let count = lane.write(&mut Source::new(rest));
        exchange.recalled.end += count as u64;
        count == rest.len()
    }

    /// Puts the marker in front of what was recalled.
    fn end_parting(&mut self, kernel: &mut dyn Kernel, is_final: bool) {
        self.spool.owes_room |= self.has_own_room();
        let Some(exchange) = &mut self.exchange else { return };
        exchange.ours.flags |= Flags::LEFT;
        let (consumed, reason) = (exchange.received - self.leftover.len() as u64, exchange.ours.reason);
        self.add_marker(reason.unwrap_or(Reason::LinkDown), consumed, is_final);
        self.set_sending(Sending::Tcp);
        if is_final {
            self.resume_at(kernel, consumed);
        }
    }

    /// The peer's marker has come. `repeated` is how many of the recalled bytes it has had, if it has said so sensibly.
    pub(super) fn answer_marker(&mut self, kernel: &mut dyn Kernel, is_final: bool, repeated: Option<usize>) {
        self.spool.owes_room |= self.is_parting() && self.has_own_room();
        match (self.is_parting(), is_final, repeated, &mut self.exchange) {
            (true, true, Some(repeated), Some(exchange)) => {
                exchange.ours.flags |= Flags::LEFT;
                self.spool.bytes.pop(repeated);
                self.set_sending(Sending::Tcp);
            }
            (_, true, ..) => self.abort(kernel, Reason::BadPeer),
            (true, false, ..) => {
                self.drop_lane();
                self.end_parting(kernel, false);
            }
            (false, false, ..) => {}
        }
    }
}
