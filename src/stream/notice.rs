//! Leaves a lane across a network with no answer from the peer's process, which may be stopped.
//!
//! The end that leaves gives notice on the lane. Once the peer's device has acknowledged that, it stops the lane and
//! writes a final marker. The peer then resends with no marker of its own, so TCP brings nothing but payload.
//!
//! A stopped lane acknowledges nothing, and each end stops its lane and looks for a notice before it writes a marker.
//! So an end whose notice is acknowledged knows that the peer will see it in time. An end that sees a notice writes
//! nothing until the peer's marker has come, unless its own notice is acknowledged too. Then both write plain markers.

use super::close::Ending;
use super::switch::{SEAL_WAIT, SEAL_WINDOW};
use super::{Fin, Kernel, Sending, Stream, TROUBLE};
use crate::sys::clock::Instant;
use crate::wire::{Flags, Reason, Record};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Notice {
    /// Ours counts if it is acknowledged by then.
    Given(Instant),
    /// This end has given none.
    Withheld,
    /// Both have given one, and ours got no acknowledgement. If no marker comes by then, nor did the peer's.
    Crossed(Instant),
    /// The lane has failed with nothing on its way. A peer that has died would answer a marker with a reset, so its FIN
    /// may come first until then.
    Failed(Instant),
}

impl Stream {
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
            Sending::Parting(Notice::Given(until) | Notice::Crossed(until) | Notice::Failed(until)) => Some(until),
            _ => None,
        }
    }

    /// Stops sending on the lane. What TCP brings first is settled later.
    pub(super) fn begin_parting(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        let flags = self.peer_flags() | self.lane.as_mut().map_or(Flags::DOWN, |lane| lane.refresh());
        let is_sound = flags & (TROUBLE | Flags::LIVE) == Flags::LIVE;
        let has_failed_idle = flags & TROUBLE == Flags::DOWN && !self.stall.is_link_in_doubt();
        self.recall();
        self.exchange.iter_mut().for_each(|exchange| exchange.ours.reason = Some(reason));
        if is_sound {
            self.publish(Flags::PARTING);
        }
        let notice = match (is_sound, has_failed_idle) {
            (true, _) => Notice::Given(kernel.now() + SEAL_WINDOW),
            (false, true) => Notice::Failed(kernel.now() + self.policy.patience.stall_time / 4),
            (false, false) => Notice::Withheld,
        };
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
            Notice::Failed(until) if kernel.now() < until && self.is_at_leisure() => return,
            _ => false,
        };
        self.drop_lane();
        let has_notice = self.peer_flags().contains(Flags::PARTING);
        match notice {
            Notice::Withheld if has_notice => {}
            Notice::Failed(_) if has_notice => self.set_sending(Sending::Parting(Notice::Withheld)),
            Notice::Given(_) if has_notice && !is_acknowledged => {
                self.set_sending(Sending::Parting(Notice::Crossed(kernel.now() + SEAL_WAIT)))
            }
            _ => self.end_parting(kernel, is_acknowledged && !has_notice),
        }
    }

    /// Whether the program has asked for nothing since the lane was left.
    pub(super) fn is_at_leisure(&self) -> bool {
        self.spool.owes_room && self.fin == Fin::Open && matches!(self.ending, Ending::None)
    }

    /// Puts a marker in front of what has been recalled.
    pub(super) fn add_marker(&mut self, reason: Reason, consumed: u64, is_final: bool) {
        let Some(exchange) = &self.exchange else { return };
        let marker = Record::Marker { offset: exchange.recalled.start, reason, consumed: consumed as u32, is_final };
        self.spool.record_end = Some(self.tcp.written + Record::LEN as u64);
        self.errors.lacks_memory |= !self.spool.bytes.put_record_first(marker.encode(&exchange.ours.nonce));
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
            self.resume_after_marker(kernel, consumed);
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
