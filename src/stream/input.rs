//! The receiving direction: where the next bytes come from, and what TCP brings at the start and the end of a lane.

use super::{Accounts, Exit, Fin, Kernel, RECEIVE_TROUBLE, Session, Stop, TROUBLE, TcpOffsets, TcpSide};
use crate::durations;
use crate::lane::Leftover;
use crate::stream::Attempt;
use crate::sys::Errno;
use crate::sys::buffers::{SMALL_DISCARD, Sink};
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::wire::{Flags, Reason, Record};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Receiving {
    /// From the kernel, after any leftover of a peer that has died.
    #[default]
    Tcp,
    /// The peer has been told that all has been read. Next comes its seal, more payload, or the lane.
    Expecting,
    /// From the lane, or from what was left in it. TCP brings a marker, bytes that are sent again, or the end.
    Lane,
    /// This many bytes on TCP repeat what the program has had. Those after them repeat the leftover, which serves the
    /// program until they have all arrived.
    Skipping(u64),
}

#[derive(Default)]
pub struct Input {
    pub(super) path: Receiving,
    pub(super) fin: Fin,
    /// The unread bytes of a lane that is no longer read.
    pub(super) leftover: Leftover,
    /// The lane offset of the leftover's end.
    leftover_end: u64,
    /// The lane offset from which the peer resends with no marker.
    resends_from: Option<u64>,
    /// Until when a seal may come that was announced on a lane which is gone.
    pub(super) expects_until: Option<Instant>,
    /// The part of a marker that has come so far.
    marker: Vec<u8>,
    /// Whether the socket is being released to another holder, which may read the leftover's repeat from the kernel.
    pub(super) is_given_away: bool,
    /// Until when a call that must not block waits for that repeat.
    pub(super) awaits_repeat_until: Option<Instant>,
}

/// Payload.
impl Input {
    /// Forgets the last lane, of which nothing is left to read.
    pub(super) fn prepare_for_lane(&mut self) {
        *self = Self { fin: self.fin, is_given_away: self.is_given_away, ..Self::default() };
    }

    #[inline]
    pub(super) fn is_shut(&self) -> bool {
        self.fin != Fin::Open
    }

    /// Whether the lane has bytes for the program, or may get some.
    pub(super) fn uses_lane(&self) -> bool {
        matches!(self.path, Receiving::Expecting | Receiving::Lane)
    }

    /// The bytes from a lane that come next. They count only once the peer's seal vouches for them.
    pub fn leftover_len(&self) -> usize {
        match self.path {
            Receiving::Expecting => 0,
            Receiving::Skipping(_) if self.is_given_away => 0,
            _ => self.leftover.len(),
        }
    }

    /// Whether bytes that poll may have shown are out of reach until the peer has sent them again.
    #[inline]
    pub fn hides_leftover(&self) -> bool {
        self.is_given_away && matches!(self.path, Receiving::Skipping(_)) && !self.leftover.is_empty()
    }

    /// The lane offset up to which the program has read, once the lane itself is no longer read.
    pub(super) fn consumed(&self) -> u64 {
        self.leftover_end - self.leftover.len() as u64
    }

    pub(super) fn is_indispensable(&self, session: &Session) -> bool {
        match self.path {
            Receiving::Tcp => !self.leftover.is_empty(),
            Receiving::Expecting => !session.is_proven,
            Receiving::Lane => session.needs_markers() || session.lane.as_ref().is_none_or(|lane| lane.has_both_ends()),
            Receiving::Skipping(count) => count != 0,
        }
    }

    /// Takes in the peer's news. Returns whether its bytes come by the lane, and all is well with that.
    #[inline]
    pub(super) fn refresh_lane(&self, session: &mut Session) -> bool {
        let lane = session.lane.as_mut().filter(|_| self.path == Receiving::Lane);
        lane.is_some_and(|lane| !lane.refresh().intersects(RECEIVE_TROUBLE))
    }

    /// What a receive gives that has found no bytes.
    #[inline]
    pub(super) fn nothing(&self) -> Attempt<usize> {
        if self.is_shut() { Ok(0) } else { Err(Stop::NO_DATA) }
    }

    #[inline]
    pub(super) fn read_lane(
        &self,
        session: &mut Session,
        accounts: &mut Accounts,
        into: &mut Sink,
        peek: bool,
    ) -> Attempt<usize> {
        let Some(lane) = &mut session.lane else { return self.nothing() };
        if into.remaining() == 0 {
            if lane.unread().1 != 0 { Ok(0) } else { self.nothing() }
        } else if let count @ 1.. = lane.read(into, peek) {
            accounts.received.bcopy += if peek { 0 } else { count as u64 };
            accounts.calls_on_lanes += 1;
            Ok(count)
        } else if into.has_faulted() {
            Err(Errno::FAULT.into())
        } else if lane.zcopy().is_some_and(|zcopy| zcopy.is_offered()) {
            Err(Stop::NO_DATA)
        } else {
            self.nothing()
        }
    }

    pub(super) fn consume_leftover(&mut self, count: usize, accounts: &mut Accounts) {
        self.leftover.pop(count.min(self.leftover.len()));
        if let Receiving::Skipping(repeated) = &mut self.path {
            *repeated += count as u64;
            // The sender counts them for TCP too.
            accounts.received.tcp += count as u64;
        } else {
            accounts.received.bcopy += count as u64;
        }
    }

    /// From here on TCP brings only bytes for the program.
    pub(super) fn expect_payload(&mut self) {
        self.leftover.clear();
        self.path = Receiving::Tcp;
    }
}

/// The start of a lane.
impl Input {
    /// Finds out what follows the bytes that the program has read: a seal, more payload on TCP, or the lane.
    pub(super) fn read_seal(
        &mut self,
        kernel: &mut dyn Kernel,
        session: &mut Session,
        tcp: &mut TcpSide,
    ) -> Result<(), Exit> {
        let mut bytes = [0; Record::LEN];
        // The peer says on the lane what it is about to do on TCP, so TCP is looked at first.
        let peeked = tcp.receive(kernel, session, &mut Sink::new(&mut bytes), libc::MSG_PEEK);
        if let Some(error) = peeked.err().filter(|&error| error != Errno::AGAIN) {
            tcp.latch(error);
        }
        let flags = session.refresh();
        let Some(traits) = session.traits else { return Ok(()) };
        if session.is_proven && flags.contains(Flags::LIVE) {
            self.path = Receiving::Lane;
            return Ok(());
        }
        let nonce = session.theirs.nonce;
        let is_sealing = !session.is_proven && session.lane.is_some() && flags.contains(Flags::SEALING);
        // A stranger may have shown a nonce that the payload of a plain peer starts with.
        let true_seal = Record::Seal { identity: traits.peer_identity };
        match (peeked, Record::decode(&bytes, &nonce).filter(|&it| it == true_seal || !traits.seals_second)) {
            (Err(Errno::AGAIN), _) => {}
            (Ok(Record::LEN), Some(seal @ Record::Seal { .. })) if !session.is_proven => {
                let _ = tcp.read(kernel, &mut Sink::discard(Record::LEN));
                return self.accept_seal(session, tcp, seal == true_seal);
            }
            // A seal travels in one segment, so a part of one is worth waiting for only while the peer is at work.
            (Ok(count @ 1..Record::LEN), _)
                if is_sealing && tcp.error.is_none() && Record::may_start_with(&bytes[..count], &nonce) => {}
            (Ok(1..), _) => self.expect_payload(),
            _ => {
                self.expect_payload();
                return Err(Exit::Follow(session.theirs.reason.unwrap_or(Reason::HalfClosed)));
            }
        }
        Ok(())
    }

    fn accept_seal(&mut self, session: &mut Session, tcp: &mut TcpSide, is_true: bool) -> Result<(), Exit> {
        session.is_proven = is_true;
        if is_true && session.theirs.flags.contains(Flags::BROKEN) {
            return Err(Exit::Abort(Reason::BadPeer));
        }
        self.path = match (session.needs_markers(), is_true) {
            (true, _) => Receiving::Lane,
            (false, true) => Receiving::Expecting,
            (false, false) => Receiving::Tcp,
        };
        if is_true {
            return Ok(());
        }
        // Nothing that has come by this lane counts.
        session.theirs.flags = Flags::empty();
        self.leftover.clear();
        self.leftover_end = 0;
        tcp.unread_seal = None;
        Err(Exit::Reject)
    }

    /// For an end that has left. Stops expecting once it is sure that TCP brings only payload, and the lane has none.
    pub(super) fn stop_expecting(&mut self, kernel: &mut dyn Kernel, session: &mut Session) {
        let has_told_peer = session.lane.as_mut().is_none_or(|lane| lane.confirm());
        let flags = session.refresh();
        let is_sure = match session.is_proven {
            true => !flags.contains(Flags::LIVE),
            false if flags & (Flags::LEFT | Flags::SEALED) == Flags::LEFT => true,
            // A lane that has failed may have lost the announcement.
            false if flags.contains(Flags::DOWN) && session.needs_markers() => false,
            false => has_told_peer && !flags.intersects(Flags::SEALING | Flags::SEALED),
        };
        if is_sure {
            self.expect_payload();
        } else if session.lane.is_none() && self.expects_until.is_none() && !flags.contains(Flags::SEALED) {
            // Nothing can tell any more whether the peer has heard that its announcement has arrived.
            self.expects_until = Some(kernel.now() + durations::SEAL_WAIT);
        }
    }

    /// When to stop expecting a seal.
    pub(super) fn seal_deadline(&self, session: &Session) -> Option<Instant> {
        self.expects_until.filter(|_| self.path == Receiving::Expecting && !session.is_proven)
    }
}

/// The end of a lane.
impl Input {
    /// Reads no more from the lane itself. Its unread bytes become the leftover.
    pub(super) fn keep_unread(&mut self, session: &mut Session, tcp: &mut TcpSide) {
        let has_died = session.theirs.flags & (Flags::DOWN | Flags::LEFT | Flags::HALF_CLOSED) == Flags::DOWN;
        let resends_unmarked = !session.needs_markers() && !has_died;
        let Some(lane) = &mut session.lane else { return };
        self.resends_from = resends_unmarked.then(|| lane.peer_resends_from());
        let unread = lane.take_unread();
        tcp.lacks_memory |= unread.is_none();
        self.leftover = unread.unwrap_or_default();
        self.leftover_end = lane.unread().0 + self.leftover.len() as u64;
    }

    /// Goes on by TCP once the peer's bytes no longer come by an shm lane.
    pub(super) fn follow_sender(
        &mut self,
        kernel: &mut dyn Kernel,
        session: &mut Session,
        tcp: &mut TcpSide,
        accounts: &mut Accounts,
    ) -> Result<(), Exit> {
        if session.lane.is_some() {
            // The peer says that it leaves before it writes, so only this order tells its bytes from others'.
            let events = kernel.poll(Events::IN | Events::RDHUP);
            let is_cut_off = !events.is_empty() && (events != Events::IN || session.has_failed());
            let is_empty = session.unread() == 0;
            match session.refresh() {
                flags if flags.intersects(TROUBLE) => return Ok(()),
                flags if flags.contains(Flags::HALF_CLOSED) => {
                    accounts.note_last_of_lane();
                    accounts.set_reason(accounts.last_reason().unwrap_or(Reason::HalfClosed));
                    self.keep_unread(session, tcp);
                }
                _ if is_cut_off => {
                    session.theirs.flags |= Flags::DOWN;
                    return Ok(());
                }
                _ if events.is_empty() => {
                    // A write that crosses this end's leaving is sent again before its call returns.
                    if is_empty && session.has_left() {
                        self.path = Receiving::Tcp;
                    }
                    return Ok(());
                }
                // Another holder may have noticed the peer's death before its bell has hung up.
                flags if flags.contains(Flags::SHARED) => return Err(Exit::Follow(Reason::UntrackedIo)),
                _ => return Err(Exit::Abort(Reason::BadPeer)),
            }
        }
        let Some(offset) = self.resends_from else {
            self.path = Receiving::Tcp;
            return Ok(());
        };
        self.resume_at(offset)
    }

    /// Gives the peer's marker once it is whole.
    pub(super) fn read_marker(
        &mut self,
        kernel: &mut dyn Kernel,
        session: &Session,
        tcp: &mut TcpSide,
    ) -> Result<Option<Record>, Exit> {
        let mut bytes = [0; Record::LEN];
        loop {
            let room = &mut bytes[self.marker.len()..];
            match tcp.read(kernel, &mut Sink::new(room)) {
                Ok(count @ 1..) => self.marker.extend_from_slice(&room[..count]),
                Err(Errno::AGAIN) => return Ok(None),
                end => return Err(Exit::PeerGone(end.err())),
            }
            let whole = <&[u8; Record::LEN]>::try_from(self.marker.as_slice()).ok();
            match whole.map(|whole| Record::decode(whole, &session.theirs.nonce)) {
                Some(marker @ Some(Record::Marker { .. })) => return Ok(marker),
                None if Record::may_start_with(&self.marker, &session.theirs.nonce) => {}
                _ => return Err(Exit::Abort(Reason::BadPeer)),
            }
        }
    }

    /// The peer's bytes go on by TCP from this lane offset.
    pub(super) fn resume_at(&mut self, offset: u64) -> Result<(), Exit> {
        if self.path == Receiving::Lane {
            self.path = Receiving::Skipping(self.consumed().checked_sub(offset).ok_or(Exit::Abort(Reason::BadPeer))?);
        }
        Ok(())
    }

    /// Drops what the peer has sent again and the program has had.
    pub(super) fn skip_repeats(&mut self, kernel: &mut dyn Kernel, tcp: &mut TcpSide) {
        while let Receiving::Skipping(count @ 1..) = self.path {
            match tcp.read(kernel, &mut Sink::discard(SMALL_DISCARD.min(count as usize))) {
                Ok(skipped @ 1..) => self.path = Receiving::Skipping(count - skipped as u64),
                Err(Errno::AGAIN) => break,
                // The peer has died before it could resend them all. Unless its kernel says otherwise, the leftover has the rest.
                end => {
                    if let Err(error) = end {
                        tcp.latch(error);
                    }
                    self.path = Receiving::Tcp;
                }
            }
        }
    }

    /// Drops the leftover once the kernel has its repeat, since other holders need the bytes there. Dropping it sooner
    /// would take back what poll and FIONREAD have told the program.
    pub(super) fn leave_reading_to_kernel(
        &mut self,
        kernel: &mut dyn Kernel,
        tcp: &mut TcpSide,
        accounts: &mut Accounts,
        is_release: bool,
    ) {
        let len = self.leftover.len() as u64;
        if len == 0 {
            return self.expect_payload();
        }
        // A FIN counts as a byte, so the count is taken before the look for one, and again if there is one.
        let count = |kernel: &mut dyn Kernel| kernel.arrived().saturating_sub(tcp.offsets.read);
        let early = count(kernel);
        let is_cut_off = kernel.has(Events::RDHUP);
        let repeated = if is_cut_off { count(kernel) } else { early };
        let needed = match (is_cut_off, is_release) {
            (true, _) => len + 1,
            // The kernel may have no room for it all, and nobody reads meanwhile.
            (false, true) => 1,
            (false, false) => len,
        };
        if repeated >= needed {
            // An edge trigger may have fired for the bytes that the kernel still lacks. They must count as news again.
            accounts.edges.arrivals += len.saturating_sub(repeated);
            self.expect_payload();
        } else if is_cut_off {
            self.path = Receiving::Skipping(len);
            self.skip_repeats(kernel, tcp);
            self.path = Receiving::Tcp;
        }
    }

    /// Gives the kernel an owed SHUT_RD once it has the leftover's repeat, and says whether more has come before that.
    /// A kernel that is shut both ways answers payload with a reset, so the caller must do that for it.
    pub(super) fn shut_behind_repeat(&mut self, kernel: &mut dyn Kernel) -> Option<bool> {
        (self.fin == Fin::Owed && self.path == Receiving::Skipping(0)).then_some(())?;
        (kernel.unread() >= self.leftover.len()).then_some(())?;
        let _ = kernel.shutdown(libc::SHUT_RD);
        let has_more = kernel.unread() > self.leftover.len();
        if !has_more {
            self.expect_payload();
        }
        Some(has_more)
    }

    /// Whether payload has come that the program has not read.
    pub(super) fn has_unread(&self, kernel: &mut dyn Kernel, session: &mut Session, is_off_lane: bool) -> bool {
        match self.path {
            Receiving::Lane if session.lane.is_some() => session.unread() != 0,
            Receiving::Tcp if self.leftover.is_empty() && !is_off_lane => {
                kernel.receive(&mut Sink::new(&mut [0]), libc::MSG_PEEK) == Ok(1)
            }
            _ => self.leftover_len() != 0,
        }
    }

    /// Puts the leftover of a peer that has died into the kernel socket. If another process goes on in the peer's place,
    /// nothing can get the leftover in front of that one's bytes, and the connection must end in a reset.
    pub(super) fn refill_kernel(&mut self, kernel: &mut dyn Kernel, tcp: &mut TcpSide, has_ended: bool) {
        let is_whole = tcp.error.take().is_none_or(|error| error == Errno::PIPE) && has_ended;
        kernel.refill(&std::mem::take(&mut self.leftover), is_whole);
        tcp.offsets = TcpOffsets::default();
    }
}
