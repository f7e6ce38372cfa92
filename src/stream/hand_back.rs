//! From a lane back to TCP.
//!
//! A sender keeps every byte until the other program has consumed it. To hand back, it resends those bytes on TCP, and
//! the receiver drops what its program has had. So the receiver must learn where they start.
//!
//! On shm that offset lies in shared memory, and TCP carries only payload. An end says that it has left before it
//! resends. One that is gone without a word has died, and what TCP brings then follows the lane's last byte. Across a
//! network a marker on TCP gives the offset, as [`super::parting`] arranges.

use super::loans::Offer;
use super::parting::{Next, Parting, WithheldAnswer};
use super::{Ending, Exit, Fin, Kernel, Receiving, Sending, StallCheck, Start, Step, Stream, TROUBLE};
use crate::sys::Errno;
use crate::sys::poll::Events;
use crate::wire::{Flags, Reason, Record};

impl Stream {
    /// Moves the stream to TCP. It has arrived when [`Stream::is_off_lane`].
    pub fn hand_back(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        self.advance(kernel);
        if self.lacks_required_lane() && self.ending == Ending::None {
            self.engage(kernel);
        }
        let is_holding = self.output.is_holding();
        if self.lacks_required_lane() && is_holding {
            self.search.deferred = self.search.deferred.filter(|earlier| earlier.is_lasting()).or(Some(reason));
        } else if reason.is_lasting() || self.search.is_seeking() || self.switch.step != Step::Off || is_holding {
            self.leave(kernel, reason);
        }
        self.advance(kernel);
    }

    /// Goes to TCP, and seeks no lane until [`super::Search::resume`]. That holds for a stream that requires one too,
    /// unless its switch has begun. Such a stream hands back once the lane is up, and must be drained again when it seeks.
    pub fn drain(&mut self, kernel: &mut dyn Kernel) {
        if self.session.lane.is_none() {
            self.search.start = Start::Lazy;
            self.search.holds_first = false;
        }
        self.hand_back(kernel, Reason::Drained);
        self.search.drain(&mut self.accounts);
    }

    pub(super) fn exit_on(&mut self, kernel: &mut dyn Kernel, outcome: Result<(), Exit>) {
        match outcome {
            Ok(()) => {}
            Err(Exit::Leave(reason)) => self.leave(kernel, reason),
            Err(Exit::Follow(reason)) => self.follow_peer(kernel, reason),
            Err(Exit::Reject) => {
                self.leave(kernel, Reason::Unproven);
                self.session.close();
                self.stall = StallCheck::default();
            }
            Err(Exit::Abort(reason)) => self.abort(kernel, reason),
            Err(Exit::PeerGone(error)) => {
                if self.switch.step != Step::Off {
                    self.output.owes_room = false;
                    self.accounts.note_last_of_lane();
                }
                self.drop_lane();
                if self.session.theirs.flags.contains(Flags::LIVE) {
                    self.accounts.note_death_on_lane();
                }
                // The peer's kernel gives a clean end only if all its bytes have arrived.
                let error = error.or(self.tcp.error.take()).filter(|&error| error != Errno::PIPE);
                self.end_with(kernel, error);
            }
        }
    }

    /// Leaves the lane or the search for one, and sends by TCP from here on.
    pub(super) fn leave(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        if self.reject_stray_bytes(kernel) {
            return;
        } else if self.switch.is_sealed() && reason != Reason::Unproven {
            // The peer may have used the lane already, so this is a hand-back, which even a required lane allows.
            self.search.start = Start::Lazy;
        } else if self.lacks_required_lane() && !self.search.is_over() {
            if reason != Reason::HalfClosed || !self.output.spool.is_empty() {
                return self.abort(kernel, reason);
            }
            // What the peer sent before its FIN can still be read. A send resets the connection.
            self.output.path = Sending::Tcp;
            return self.rest(kernel, reason);
        }
        // A send that has only made an offer so far has used none of the room that poll has shown it.
        let is_offering = self.output.path == Sending::Lane && self.loans.offer != Offer::None;
        self.output.owes_room = is_offering || self.output.has_room(&mut self.session, &self.loans);
        if self.switch.step == Step::Live {
            self.accounts.note_hand_back(reason);
            // A path that keeps failing has a rest of its own, and the next lane may take another.
            if self.session.has_carried_much() || (reason == Reason::LinkDown && self.session.needs_markers()) {
                self.search.failures = 0;
            }
        }
        match (self.switch.step, self.session.needs_markers()) {
            (Step::Live, true) => self.begin_parting(kernel, reason),
            (Step::Live, false) => self.resend(kernel, Flags::LEFT, Some(reason)),
            (Step::Sealed(_), true) => self.output.add_marker(&self.session, &mut self.tcp, (reason, 0, false)),
            _ => {}
        }
        if self.output.parting().is_none() {
            self.output.path = Sending::Tcp;
        }
        self.rest(kernel, reason);
    }

    /// Tells the peer that this end has left, records why, and decides when to look for a lane again.
    fn rest(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        if self.output.parting().is_none() {
            self.session.say_left(reason);
        }
        self.switch.step = Step::Off;
        if !self.search.is_over() {
            self.accounts.add_reason(reason, self.lacks_required_lane());
            self.search.rest(reason, self.accounts.best_lane().is_some(), self.policy.timeouts.stall, kernel.now());
        }
    }

    /// See [`Exit::Follow`].
    pub(super) fn follow_peer(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        if self.session.has_left() || self.output.parting().is_some() {
            if reason.is_lasting() && !self.lacks_required_lane() {
                self.rest(kernel, reason);
            } else {
                self.accounts.add_late_reason(reason);
            }
        } else if self.lacks_required_lane() && !self.switch.is_sealed() && !reason.is_lasting() {
            // The bytes stay held for the next lane, if one will be sought.
            self.rest(kernel, reason);
            if self.search.is_over() {
                self.abort(kernel, reason);
            }
        } else {
            // A lane that was sound when the peer left it, and has failed since, may have ended with its process.
            let may_be_dead = reason != Reason::LinkDown
                && self.is_live()
                && self.session.needs_markers()
                && self.session.has_failed();
            self.accounts.set_peers_reason(Some(reason));
            self.leave(kernel, reason);
            if may_be_dead {
                self.output.answer = Some(WithheldAnswer::new(kernel, self.tcp.offsets.read));
            }
        }
    }

    /// Acts on the peer's status, and on the lane's own faults.
    pub(super) fn heed_peer(&mut self, kernel: &mut dyn Kernel) {
        if self.session.lane.is_none() {
            return;
        }
        let flags = self.session.refresh();
        if flags.contains(Flags::HALF_CLOSED) && self.switch.step == Step::HalfClosed {
            self.leave(kernel, Reason::HalfClosed);
        }
        if !flags.intersects(TROUBLE) {
            return;
        }
        let is_shm = !self.session.needs_markers();
        let has_died = is_shm && flags & (Flags::DOWN | Flags::LEFT) == Flags::DOWN;
        let unsaid = if has_died && flags.contains(Flags::LIVE) { Reason::Closed } else { Reason::LinkDown };
        let reason = self.session.theirs.reason.unwrap_or(unsaid);
        if self.session.is_proven && flags.intersects(Flags::BROKEN | Flags::RESET) {
            return self.abort(kernel, if flags.contains(Flags::BROKEN) { Reason::BadPeer } else { reason });
        }
        let was_live = self.switch.step == Step::Live;
        self.follow_peer(kernel, reason);
        if is_shm || flags.intersects(Flags::DOWN | Flags::BROKEN) {
            self.drop_lane();
        }
        // The peer has died with bytes unread. On TCP its kernel would have sent a reset in place of the FIN.
        let flags = self.session.theirs.flags;
        let has_unread = has_died && was_live && !self.output.recalled.is_empty() && !flags.contains(Flags::SHARED);
        if has_unread && kernel.poll(Events::empty()).contains(Events::ERR) {
            kernel.reset();
            self.tcp.latch(if flags.contains(Flags::HALF_CLOSED) { Errno::PIPE } else { Errno::CONNRESET });
        }
    }

    /// Reads what TCP brings while it carries no payload for the program.
    pub(super) fn read_records(&mut self, kernel: &mut dyn Kernel) {
        if self.input.path == Receiving::Expecting {
            let outcome = self.input.read_seal(kernel, &mut self.session, &mut self.tcp);
            self.exit_on(kernel, outcome);
        }
        if self.input.path == Receiving::Lane {
            let outcome = match self.session.needs_markers() {
                true => self.follow_marker(kernel),
                false => self.input.follow_sender(kernel, &mut self.session, &mut self.tcp, &mut self.accounts),
            };
            self.exit_on(kernel, outcome);
        }
        self.input.skip_repeats(kernel, &mut self.tcp);
        if self.output.fin == Fin::Sent && self.input.shut_behind_repeat(kernel) == Some(true) {
            self.end_with(kernel, Some(Errno::CONNRESET));
        }
        if self.input.path == Receiving::Skipping(0) {
            self.input.leave_reading_to_kernel(kernel, &mut self.tcp, &mut self.accounts, self.ending.is_release());
        }
    }

    /// Gives the kernel what the peer has not read from an shm lane. Once the peer has these `flags`, it would take
    /// another holder's bytes for those. So no system call, at which a kill would strike, comes before the send.
    pub(super) fn resend(&mut self, kernel: &mut dyn Kernel, flags: Flags, reason: Option<Reason>) {
        let most = self.session.lane.as_mut().map_or(0, |lane| lane.recallable()) as u64;
        // A send would take the error of a reset from the kernel, where the program must find it.
        let is_reset = most != 0 && kernel.poll(Events::empty()).contains(Events::ERR | Events::HUP);
        kernel.set_owed((most != 0).then_some(self.tcp.offsets.written + most));
        self.session.ours.reason = reason;
        self.session.publish(flags);
        self.output.recall(&mut self.session, &mut self.tcp, &mut self.accounts);
        if is_reset {
            self.output.discard(&mut self.accounts);
        }
        self.output.path = Sending::Tcp;
        self.flush(kernel);
        self.guard(kernel);
        kernel.set_owed(None);
    }

    /// Stops sending on a lane across a network. What TCP brings first is settled later.
    fn begin_parting(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        let flags = self.session.theirs.flags | self.session.lane.as_mut().map_or(Flags::DOWN, |lane| lane.refresh());
        let parting = Parting::begin(flags, self.stall.is_link_in_doubt(), self.policy.timeouts.stall, kernel.now());
        self.loans.end_offer(&mut self.session, &mut self.accounts);
        self.output.recall(&mut self.session, &mut self.tcp, &mut self.accounts);
        self.session.ours.reason = Some(reason);
        if let Parting::Announced(_) = parting {
            self.session.publish(Flags::PARTING);
        }
        self.output.path = Sending::Parting(parting);
    }

    pub(super) fn step_parting(&mut self, kernel: &mut dyn Kernel) {
        let Some(parting) = self.output.parting() else { return };
        let is_program_idle = self.is_program_idle();
        let Some(is_acknowledged) = parting.poll(&mut self.session, kernel.now(), is_program_idle) else { return };
        self.drop_lane();
        match parting.next(&self.session, is_acknowledged, kernel.now()) {
            Next::Wait(parting) => self.output.path = Sending::Parting(parting),
            Next::WriteMarker { is_final } => {
                self.end_parting(is_final);
                let outcome = if is_final { self.input.resume_at(self.input.consumed()) } else { Ok(()) };
                self.exit_on(kernel, outcome);
            }
        }
    }

    /// Whether the program has asked for nothing since the lane was left.
    fn is_program_idle(&self) -> bool {
        self.output.owes_room && self.output.fin == Fin::Open && self.ending == Ending::None
    }

    /// Puts this end's marker in front of what was recalled. The lane is gone.
    fn end_parting(&mut self, is_final: bool) {
        self.output.owes_room = self.output.has_room_off_lane();
        self.session.ours.flags |= Flags::LEFT;
        let reason = self.session.ours.reason.unwrap_or(Reason::LinkDown);
        self.output.add_marker(&self.session, &mut self.tcp, (reason, self.input.consumed(), is_final));
        self.output.path = Sending::Tcp;
    }

    /// Leaves the lane if the peer's marker has come. A final one needs no answer.
    fn follow_marker(&mut self, kernel: &mut dyn Kernel) -> Result<(), Exit> {
        let marker = self.input.read_marker(kernel, &self.session, &mut self.tcp)?;
        let Some(Record::Marker { offset, reason, consumed, is_final }) = marker else { return Ok(()) };
        self.follow_peer(kernel, reason);
        let repeated = self.output.recalled_before(consumed);
        self.accounts.sent.shift_to_lane(repeated.unwrap_or(0));
        match (self.output.parting(), is_final, repeated) {
            (Some(_), true, Some(repeated)) => {
                self.output.owes_room = self.output.has_room_off_lane();
                self.session.ours.flags |= Flags::LEFT;
                self.output.spool.pop(repeated);
                self.output.path = Sending::Tcp;
            }
            (_, true, _) => return Err(Exit::Abort(Reason::BadPeer)),
            (Some(_), false, _) => {
                self.output.owes_room = self.output.has_room_off_lane();
                self.drop_lane();
                self.end_parting(false);
            }
            (None, false, _) => {}
        }
        // Without our seal the peer has put nothing on the lane. It still needs that, to hear that no seal is coming.
        if self.session.ours.flags & (Flags::SEALED | Flags::LEFT) != Flags::LEFT {
            self.drop_lane();
        }
        self.input.resume_at(offset)
    }

    pub(super) fn flush(&mut self, kernel: &mut dyn Kernel) {
        if std::mem::take(&mut self.tcp.lacks_memory) {
            self.abort(kernel, Reason::NoResources);
        }
        // Only an answer that has nothing behind it is held back.
        let is_alone = self.output.spool.len() == Record::LEN && self.output.path == Sending::Tcp;
        self.output.answer = self.output.answer.filter(|_| is_alone && self.is_program_idle());
        self.output.flush(kernel, &mut self.tcp, &mut self.accounts);
    }

    /// Lets the lane go, and keeps its unread bytes. What it held for sending must have been recalled.
    pub(super) fn drop_lane(&mut self) {
        self.loans.end_offer(&mut self.session, &mut self.accounts);
        if let Some(lane) = &mut self.session.lane {
            lane.stop();
        }
        self.loans.settle(&mut self.session, &mut self.accounts);
        self.session.refresh();
        if self.input.uses_lane() {
            self.input.keep_unread(&mut self.session, &mut self.tcp);
        }
        if self.session.retire() {
            self.stall = StallCheck::default();
        }
    }

    /// Drops a lane that neither direction uses, once the peer no longer needs our status. While our seal is unread, only
    /// the lane can tell whether a reset comes of that.
    pub(super) fn retire_lane(&mut self, kernel: &mut dyn Kernel) {
        let flags = self.session.ours.flags;
        // A dead peer's FIN may lie behind bytes that only the next holder will read.
        self.tcp.unread_seal.take_if(|_| flags.contains(Flags::LEFT) && !self.ending.may_await_peer(kernel));
        let Some(lane) = self.session.lane.as_mut().filter(|_| flags.contains(Flags::LEFT)) else { return };
        if self.tcp.unread_seal.is_none()
            && !self.input.uses_lane()
            && (flags.contains(Flags::SEALED) || lane.confirm())
        {
            self.drop_lane();
        } else {
            lane.hang_up();
        }
    }

    /// Resets the connection if bytes have passed the hooks by while ours went another way, since nothing can say where
    /// they belong. Returns whether it has.
    pub(super) fn reject_stray_bytes(&mut self, kernel: &mut dyn Kernel) -> bool {
        let has_diverted = match self.switch.step {
            Step::Sealed(_) if self.session.needs_markers() => true,
            Step::Live => true,
            _ => self.switch.is_under_way() && !self.output.spool.is_empty(),
        };
        let has_some = has_diverted && kernel.has_written_beyond(self.tcp.offsets.written);
        if has_some {
            self.abort(kernel, Reason::UntrackedIo);
        }
        has_some
    }

    /// Resets the connection. The program gets ECONNRESET, so no loss is silent.
    pub fn abort(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        self.loans.end_offer(&mut self.session, &mut self.accounts);
        self.session.ours.reason.get_or_insert(reason);
        // The lane's bytes may be whole even so, unless some have gone past them.
        self.session.publish(Flags::LEFT | if reason == Reason::UntrackedIo { Flags::RESET } else { Flags::empty() });
        self.session.close();
        self.input.leftover.clear();
        self.accounts.set_reason(reason);
        self.end_with(kernel, Some(Errno::CONNRESET));
        self.guard(kernel);
    }

    /// Nothing more can be sent, and only the leftover can still be read. The lane is gone.
    fn end_with(&mut self, kernel: &mut dyn Kernel, error: Option<Errno>) {
        self.output.discard(&mut self.accounts);
        if error.is_some() {
            kernel.reset();
            self.output.owes_room = false;
        }
        self.tcp.error = error.filter(|_| !self.tcp.has_shown_reset);
        self.search.end();
        self.stall = StallCheck::default();
        self.session.publish(Flags::LEFT);
        self.switch.step = Step::Off;
        self.output.path = Sending::Tcp;
        self.input.path = Receiving::Tcp;
    }
}
