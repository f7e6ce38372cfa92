//! From TCP to a lane.
//!
//! Each end shows a nonce on the lane, and how much it has read whenever it finds its socket empty. An end writes a
//! seal on TCP once both have read all. The seal starts with that nonce, and names the end as the lane sees it. So
//! it proves that the lane leads to the TCP peer, and to nobody in between: an echoed token would prove less, since a
//! relay could pass it on. Nothing unread lies before a seal, so the peer can always take it out of the stream.
//!
//! An end sends by the lane once it has sealed, has read the peer's seal, and has had all its bytes read. Until then it
//! goes on by TCP, so a kill loses nothing. Across a network it holds its bytes instead, since nothing but a marker may
//! follow its seal there.
//!
//! An end announces its seal, and looks whether the peer has left once that has arrived. An end that leaves looks for the
//! announcement once its own news has arrived. At least one sees the other's, so a stopped peer's seal is not waited for.
//!
//! A long send is announced in the same way, and never crosses a seal. If the sender died with that seal unread, its
//! kernel would reset the connection, and drop what is unsent.

use std::time::Duration;

use super::{Exit, Input, Kernel, Output, Policy, Receiving, Sending, Session, TcpSide};
use crate::durations;
use crate::lane::Lane;
use crate::sys::Errno;
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::wire::{Flags, Nonce, Reason, Record};

/// Two sends of this size fit well within the window that TCP starts with, so they may cross a seal.
const SHORT_SEND: usize = 24 << 10;

/// How far this end has come with the latest lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Step {
    /// It has left the lane, or has never had one.
    #[default]
    Off,
    /// It has shown its nonce, and waits for the peer to read what went by TCP.
    Shown,
    /// The announcement of its seal is on its way.
    Announced,
    /// The peer has the announcement, so the seal is written as soon as the kernel takes it.
    Due,
    /// The seal ends at this offset on TCP.
    Sealed(u64),
    Live,
    /// Its own bytes have ended on TCP, and the peer's go on by the lane.
    HalfClosed,
}

#[derive(Default)]
pub(super) struct Switch {
    pub step: Step,
    /// When the switch times out, or first bytes stop waiting for a lane.
    pub deadline: Instant,
    /// How often the deadline may yet be put off.
    pub extensions: u32,
    /// Whether a sender that the switch refuses would be waiting on TCP too.
    is_back_pressure: bool,
    /// Whether the sender is paused only until the peer's seal has come.
    is_paused_for_seal: bool,
    /// The offset on TCP at which a sender pauses for the switch.
    pause_at: u64,
    /// No seal is written after this, since the peer may have stopped expecting one.
    seal_by: Instant,
}

impl Switch {
    /// Starts a switch to `lane`. Nothing goes on that until the peer has proved that it leads there.
    pub fn begin(
        &mut self,
        kernel: &mut dyn Kernel,
        (mut lane, nonce): (Box<dyn Lane>, Nonce),
        policy: &Policy,
        session: &mut Session,
        output: &mut Output,
        tcp: &TcpSide,
    ) {
        let traits = lane.traits();
        let now = kernel.now();
        let is_writable = kernel.has(Events::OUT);
        lane.limit(output.send_limit);
        let deadline = now + policy.timeouts.switch;
        self.deadline = if output.is_holding() { self.deadline.max(deadline) } else { deadline };
        // Across a network, a ring's worth takes about as long as the switch anyway.
        self.is_back_pressure = !traits.kind.is_immediate || !is_writable;
        output.hold_limit = traits.capacity.min(policy.ring_size).min(output.send_limit);
        output.recalled = 0..0;
        if output.is_holding() || !traits.kind.is_immediate {
            output.owes_room = output.has_room_off_lane() || (output.path == Sending::Tcp && is_writable);
            // What is held must fit in the kernel if the switch fails, behind what is there already.
            output.hold_limit = output.hold_limit.saturating_sub(kernel.unacknowledged());
            output.path = Sending::Holding;
        }
        kernel.push();
        self.pause_at = tcp.offsets.written + output.hold_limit as u64;
        self.seal_by = now + durations::SEAL_WINDOW;
        self.step = Step::Shown;
        session.open(lane, nonce, if output.is_holding() { u64::MAX } else { tcp.offsets.written });
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.step, Step::Shown | Step::Announced | Step::Due | Step::Sealed(_))
    }

    pub fn is_sealed(&self) -> bool {
        matches!(self.step, Step::Sealed(_))
    }

    /// When to call [`Switch::time_out`].
    pub fn due(&self, output: &Output) -> Option<Instant> {
        (output.is_holding() || self.is_under_way()).then_some(self.deadline)
    }

    /// Whether a FIN would end the switch, or the wait for one.
    pub fn minds_fin(&self, session: &Session, output: &Output) -> bool {
        self.due(output).is_some() && !(session.lane.is_some() && session.theirs.flags.contains(Flags::HALF_CLOSED))
    }

    /// Whether the peer must be told that the program has read all that has come, since it may still send by TCP.
    pub fn must_show_progress(&self, kernel: &mut dyn Kernel, session: &Session, input: &Input) -> bool {
        let is_awaited = session.theirs.flags & (Flags::SHOWN | Flags::LIVE | Flags::LEFT) == Flags::SHOWN;
        self.step != Step::Off && input.path == Receiving::Tcp && is_awaited && !kernel.has(Events::IN)
    }

    /// Takes the next step, if the peer allows one. Returns whether this end has just gone live.
    pub fn advance(
        &mut self,
        kernel: &mut dyn Kernel,
        session: &mut Session,
        input: &Input,
        output: &mut Output,
        tcp: &mut TcpSide,
    ) -> Result<bool, Exit> {
        let written = tcp.offsets.written;
        let read = session.theirs.flags.contains(Flags::DRAINED).then_some(session.theirs.tcp_read);
        let is_all_read = read == Some(written) || self.step == Step::Sealed(written);
        match self.step {
            Step::Off => {}
            Step::Shown if read > Some(written) => return Err(Exit::Leave(Reason::UntrackedIo)),
            Step::Shown
                if is_all_read && self.may_seal(session, input) && session.unread_on_tcp(tcp.offsets.read) == 0 =>
            {
                self.step = Step::Announced;
                session.publish(Flags::SEALING);
                if session.unread_on_tcp(tcp.offsets.read) > 2 * SHORT_SEND as u64 {
                    return Err(Exit::Leave(Reason::NotDrained));
                }
            }
            Step::Announced if session.lane.as_mut().is_some_and(|lane| lane.confirm()) => self.step = Step::Due,
            Step::Due if self.may_seal(session, input) => self.seal(kernel, session, output, tcp)?,
            Step::Sealed(_) if session.is_proven && is_all_read => {
                self.step = Step::Live;
                session.publish(Flags::LIVE);
                return Ok(true);
            }
            // Only the other direction is missing, and the program may have to send before it reads.
            _ if is_all_read && output.path == Sending::Paused => {
                self.pause_at = written + output.hold_limit as u64;
                output.path = Sending::Tcp;
            }
            _ if self.is_paused_for_seal && session.is_proven && output.path == Sending::Paused => {
                output.path = Sending::Tcp;
            }
            _ => {}
        }
        Ok(false)
    }

    /// Across a network the first seal waits until both programs have read all, so that it is soon answered.
    fn may_seal(&self, session: &Session, input: &Input) -> bool {
        let is_ready = input.path == Receiving::Expecting || !session.needs_markers();
        session.is_proven || (is_ready && session.traits.is_some_and(|traits| !traits.seals_second))
    }

    fn seal(
        &mut self,
        kernel: &mut dyn Kernel,
        session: &mut Session,
        output: &mut Output,
        tcp: &mut TcpSide,
    ) -> Result<(), Exit> {
        let traits = session.traits.filter(|_| kernel.now() < self.seal_by).ok_or(Exit::Follow(Reason::NotDrained))?;
        match tcp.write(kernel, &Record::Seal { identity: traits.identity }.encode(&session.ours.nonce)) {
            Ok(Record::LEN) => {
                kernel.push();
                let end = tcp.offsets.written;
                self.step = Step::Sealed(end);
                output.record_end = Some(end);
                tcp.unread_seal = (!session.needs_markers()).then_some(end);
                session.publish(Flags::SEALED);
                Ok(())
            }
            // The peer's acknowledgements are still on their way. Only an end that holds its bytes can wait for them.
            Err(Errno::AGAIN) if output.path != Sending::Tcp => Ok(()),
            Err(Errno::AGAIN) => Err(Exit::Leave(Reason::NotDrained)),
            // The send queue has nothing unsent, so the kernel takes all or nothing.
            Ok(_) => Err(Exit::Abort(Reason::NoResources)),
            Err(error) => {
                tcp.latch(error);
                Err(Exit::Leave(Reason::HalfClosed))
            }
        }
    }

    /// The program is about to send `len` bytes by TCP. Gives the most that may go, if a seal is on its way.
    pub fn announce_send(&self, session: &mut Session, tcp: &TcpSide, len: usize) -> Option<usize> {
        if len <= SHORT_SEND || !self.is_under_way() || session.is_proven {
            return None;
        }
        if !session.awaits_seal() {
            session.show_written(tcp.offsets.written + len as u64);
            if !session.awaits_seal() {
                return None;
            }
            session.show_written(tcp.offsets.written);
        }
        Some(SHORT_SEND)
    }

    /// The program has sent by TCP. A sender that keeps ahead of its reader is refused for a moment, as by a full buffer.
    pub fn note_send(&mut self, session: &mut Session, output: &mut Output, tcp: &mut TcpSide, is_refused: bool) {
        if !self.is_under_way() {
            return;
        }
        let written = tcp.offsets.written;
        tcp.unread_seal.take_if(|end| *end != written);
        session.show_written(written);
        let is_ahead = written.saturating_sub(session.theirs.tcp_read) >= SHORT_SEND as u64;
        let is_full = is_refused || written >= self.pause_at;
        if is_full || (is_ahead && session.awaits_seal()) {
            self.is_paused_for_seal = !is_full;
            self.is_back_pressure |= is_refused;
            output.path = Sending::Paused;
        }
    }

    /// The deadline has passed. A switch that delays no send may go on for `extension` more.
    pub fn time_out(
        &mut self,
        session: &Session,
        output: &Output,
        now: Instant,
        extension: Duration,
    ) -> Result<(), Exit> {
        let delays_sends = match output.path {
            Sending::Tcp => false,
            Sending::Holding if output.room_in_spool() != 0 => !output.spool.is_empty(),
            _ => !self.is_back_pressure,
        };
        if delays_sends || self.extensions == 0 {
            let has_answered = session.theirs.flags.contains(Flags::SHOWN);
            return Err(Exit::Leave(if has_answered { Reason::NotDrained } else { Reason::NoAnswer }));
        }
        self.extensions -= 1;
        self.deadline = now + extension;
        Ok(())
    }
}
