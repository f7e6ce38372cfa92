//! The sending direction: where sends go, and the accepted bytes that wait in the library.

use std::ops::Range;

use super::loans::Offer;
use super::parting::{Parting, WithheldAnswer};
use super::spool::Spool;
use super::{Accounts, Backlog, Fin, Kernel, Loans, Session, TROUBLE, TcpSide};
use crate::lane::WakeFor;
use crate::sys::buffers::Source;
use crate::sys::poll::Events;
use crate::sys::{Errno, Result};
use crate::wire::{Flags, Reason, Record};

/// The least to which the program's own send buffer limits a ring.
const SMALLEST_LIMIT: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sending {
    /// To the kernel, after whatever the spool holds.
    Tcp,
    /// Nowhere, until the peer has read what went by TCP or the switch times out. The socket looks full.
    Paused,
    /// Into the spool, until the lane is up or the switch times out.
    Holding,
    Lane,
    /// Into the spool, until it is known whether a marker must go before it.
    Parting(Parting),
}

pub struct Output {
    pub(super) path: Sending,
    pub(super) fin: Fin,
    pub(super) spool: Spool,
    ring_size: usize,
    /// The program's send buffer.
    pub(super) send_limit: usize,
    /// How much the spool may hold while sends wait for a lane.
    pub(super) hold_limit: usize,
    /// The socket was writable before a change of path, so the next send must not be refused.
    pub(super) owes_room: bool,
    /// The lane offsets of what the peer was not known to have read when this end left the lane.
    pub(super) recalled: Range<u64>,
    /// The offset on TCP at which this end's latest record ends. The peer has read all payload before it.
    pub(super) record_end: Option<u64>,
    pub(super) answer: Option<WithheldAnswer>,
    /// Whether the process's death would reset the connection.
    pub(super) is_guarded: bool,
    /// Whether [`Kernel::overfill`] has been tried for the bytes in the spool.
    has_overfilled: bool,
}

/// State and room.
impl Output {
    pub(super) fn new(ring_size: usize) -> Self {
        Self {
            path: Sending::Tcp,
            fin: Fin::Open,
            spool: Spool::default(),
            ring_size,
            send_limit: usize::MAX,
            hold_limit: ring_size,
            owes_room: false,
            recalled: 0..0,
            record_end: None,
            answer: None,
            is_guarded: false,
            has_overfilled: false,
        }
    }

    /// The program has set its send buffer to `limit`, and wants to feel back-pressure that early.
    pub fn set_limit(&mut self, session: &mut Session, limit: usize) {
        self.send_limit = limit.max(SMALLEST_LIMIT);
        self.hold_limit = self.hold_limit.min(self.send_limit);
        if let Some(lane) = &mut session.lane {
            lane.limit(self.send_limit);
        }
    }

    pub fn is_holding(&self) -> bool {
        self.path == Sending::Holding
    }

    pub(super) fn parting(&self) -> Option<Parting> {
        if let Sending::Parting(parting) = self.path { Some(parting) } else { None }
    }

    /// Whether the program has shut its sending down, and the kernel has yet to hear.
    pub fn owes_fin(&self) -> bool {
        self.fin == Fin::Owed
    }

    /// Whether the FIN waits for the stream to reach TCP.
    pub fn is_leaving_for_fin(&self) -> bool {
        self.owes_fin() && self.path != Sending::Tcp
    }

    /// Whether some accepted bytes exist only in this process.
    pub fn has_spooled_bytes(&self) -> bool {
        !self.spool.is_empty()
    }

    /// Whether accepted bytes wait for the marker that follows the peer's notice. No time limit ends that.
    pub fn awaits_marker_to_resend(&self) -> bool {
        self.parting() == Some(Parting::Following) && !self.spool.is_empty()
    }

    /// Whether sends go to the kernel, and that has all that was accepted.
    pub(super) fn is_flushed(&self) -> bool {
        self.path == Sending::Tcp && self.spool.is_empty() && self.fin != Fin::Owed
    }

    pub(super) fn is_indispensable(&self) -> bool {
        !self.spool.is_empty() || self.owes_fin() || self.parting().is_some()
    }

    /// Takes in the peer's news. Gives its flags, if sends go by the lane and all is well with that.
    #[inline]
    pub(super) fn refresh_lane(&self, session: &mut Session) -> Option<Flags> {
        let lane = session.lane.as_mut().filter(|_| self.path == Sending::Lane)?;
        Some(lane.refresh()).filter(|flags| !flags.intersects(TROUBLE))
    }

    /// Whether the library itself would take a send of some size.
    #[inline]
    pub(super) fn has_room(&self, session: &mut Session, loans: &Loans) -> bool {
        match self.path {
            Sending::Lane => loans.offer == Offer::None && session.lane.as_mut().is_some_and(|lane| lane.is_writable()),
            _ => self.has_room_off_lane(),
        }
    }

    pub(super) fn has_room_off_lane(&self) -> bool {
        self.path != Sending::Paused && (self.owes_room || self.room_in_spool() >= self.promised_room())
    }

    pub(super) fn room_in_spool(&self) -> usize {
        let limit = match self.path {
            Sending::Holding => self.hold_limit,
            // The peer may stop before its marker, so meanwhile the spool takes what the ring would have.
            Sending::Parting(Parting::Following) => self.ring_size.min(self.send_limit),
            _ => 0,
        };
        limit.saturating_sub(self.spool.len())
    }

    /// What a socket that is writable takes at least.
    fn promised_room(&self) -> usize {
        self.ring_size.min(self.send_limit) / 4
    }

    /// What the library itself would take now, even across a hand-back. Zero if it has no room, or the kernel decides.
    pub fn sure_room(&self, session: &mut Session, loans: &Loans) -> usize {
        let on_lane = session.lane.as_ref().map_or(usize::MAX, |lane| lane.traits().low_water());
        if self.has_room(session, loans) { self.promised_room().min(on_lane) } else { 0 }
    }

    /// What is free in the ring, if sends go there.
    pub fn room_on_lane(&self, session: &mut Session) -> Option<usize> {
        let lane = session.lane.as_mut().filter(|_| self.path == Sending::Lane)?;
        Some(lane.traits().capacity.min(self.send_limit).saturating_sub(lane.unconsumed().1))
    }

    /// What SIOCOUTQ counts. Bytes in the peer's ring count as acknowledged while the socket is writable. Once it is not,
    /// half of the ring stands for the peer's receive buffer, and the rest for the send queue.
    pub fn send_queue(&self, session: &mut Session, tcp: &TcpSide) -> Backlog {
        let lane = session.lane.as_mut().filter(|_| self.path == Sending::Lane);
        let queued = lane.map_or(0, |lane| match lane.is_writable() {
            true => 0,
            false => lane.unconsumed().1.saturating_sub(lane.traits().capacity.min(self.send_limit) / 2),
        });
        // A seal or a marker is none of the program's bytes.
        let unsent_record = self.record_end.and_then(|end| end.checked_sub(tcp.offsets.written));
        let uses_kernel = matches!(self.path, Sending::Tcp | Sending::Paused | Sending::Holding);
        Backlog {
            in_library: self.spool.len().saturating_sub(unsent_record.unwrap_or(0) as usize) + queued,
            includes_kernel: uses_kernel && unsent_record.is_none(),
        }
    }
}

/// The spool.
impl Output {
    /// Takes what there is room for, or what poll has promised.
    pub(super) fn hold(&mut self, from: &mut Source) -> usize {
        let room = self.room_in_spool().max(if self.owes_room { self.promised_room() } else { 0 });
        let count = self.spool.push(from, room);
        self.owes_room &= count == 0;
        count
    }

    /// Moves the held bytes to a lane that has come up. Returns whether all have fitted, since the peer's ring can be
    /// smaller than ours. If not, the bell rings when more do.
    pub(super) fn move_to_lane(&mut self, session: &mut Session, accounts: &mut Accounts) -> bool {
        let Some(lane) = &mut session.lane else { return false };
        loop {
            let moved = lane.write(&mut Source::new(self.spool.as_slice()));
            self.spool.pop(moved);
            accounts.sent.shift_to_lane(moved);
            if self.spool.is_empty() {
                self.owes_room = false;
                self.path = Sending::Lane;
                return true;
            }
            lane.arm(WakeFor { data: false, room: true });
            if !lane.is_writable() {
                return false;
            }
        }
    }

    /// Puts what the peer has not read from the lane in front of the spool. No offer may be open.
    pub(super) fn recall(&mut self, session: &mut Session, tcp: &mut TcpSide, accounts: &mut Accounts) {
        let Some(lane) = &mut session.lane else { return };
        let before = self.spool.len();
        let mut offset = 0;
        tcp.lacks_memory |= !self.spool.put_first(lane.recallable(), |bytes| offset = lane.recall(bytes));
        let count = self.spool.len() - before;
        self.recalled = offset..offset + count as u64;
        accounts.sent.shift_to_tcp(count);
    }

    pub(super) fn recalled_len(&self) -> usize {
        (self.recalled.end - self.recalled.start) as usize
    }

    /// How many of the recalled bytes lie before the offset that the peer has `consumed`, of which it gives the low
    /// bits. There can be some, since credit lags. `None` if that offset is impossible.
    pub(super) fn recalled_before(&self, consumed: u32) -> Option<usize> {
        Some(consumed.wrapping_sub(self.recalled.start as u32) as usize).filter(|&count| count <= self.recalled_len())
    }

    /// Puts a marker in front of what has been recalled.
    pub(super) fn add_marker(&mut self, session: &Session, tcp: &mut TcpSide, marker: (Reason, u64, bool)) {
        let (reason, consumed, is_final) = marker;
        let marker = Record::Marker { offset: self.recalled.start, reason, consumed: consumed as u32, is_final };
        self.record_end = Some(tcp.offsets.written + Record::LEN as u64);
        tcp.lacks_memory |= !self.spool.put_record_first(marker.encode(&session.ours.nonce));
    }

    /// Gives the kernel what the spool holds, and then any FIN that is owed.
    pub(super) fn flush(&mut self, kernel: &mut dyn Kernel, tcp: &mut TcpSide, accounts: &mut Accounts) {
        if self.answer.is_some() || self.path != Sending::Tcp {
            return;
        }
        if !self.spool.is_empty() {
            let sent = kernel.send(&mut Source::new(self.spool.as_slice()), 0);
            self.note_written(sent, tcp, accounts);
            if !self.spool.is_empty() && !std::mem::replace(&mut self.has_overfilled, true) {
                self.guard(kernel, false);
                kernel.set_indispensable(true);
                let sent = kernel.overfill(&mut Source::new(self.spool.as_slice()), self.send_limit != usize::MAX);
                self.note_written(sent, tcp, accounts);
            }
            kernel.push();
        }
        if self.spool.is_empty() {
            self.has_overfilled = false;
            if self.fin == Fin::Owed {
                self.guard(kernel, false);
                let _ = kernel.shutdown(libc::SHUT_WR);
                self.fin = Fin::Sent;
            }
            self.owes_room = self.owes_room && !kernel.has(Events::OUT);
        }
    }

    fn note_written(&mut self, sent: Result<usize>, tcp: &mut TcpSide, accounts: &mut Accounts) {
        match sent {
            Ok(count) => {
                tcp.offsets.written += count as u64;
                self.spool.pop(count);
            }
            Err(Errno::AGAIN) => {}
            Err(error) => {
                tcp.latch(error);
                self.discard(accounts);
            }
        }
    }

    /// Empties the spool. Recalled bytes that never reach TCP count for the lane again.
    pub(super) fn discard(&mut self, accounts: &mut Accounts) {
        accounts.sent.shift_to_lane(self.spool.len().min(self.recalled_len()));
        self.spool.clear();
    }

    /// While accepted bytes may exist only in this process, its death must give the peer a reset and no clean end.
    pub(super) fn guard(&mut self, kernel: &mut dyn Kernel, may_be_undelivered: bool) {
        let holds_bytes = may_be_undelivered || !self.spool.is_empty();
        if std::mem::replace(&mut self.is_guarded, holds_bytes) != holds_bytes {
            kernel.set_abortive(holds_bytes);
        }
    }
}
