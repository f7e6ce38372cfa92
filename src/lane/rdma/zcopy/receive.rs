//! The receiver's half: targets for the peer's offers.

#![allow(unsafe_code, reason = "opens the program's buffers to the peer")]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::cache::{Buffer, Purpose};
use super::costs::ALWAYS_WORTH;
use crate::device::{Device, Region};
use crate::lane::rdma::{Rdma, Violation};
use crate::sys::buffers::Sink;
use crate::sys::clock::Instant;
use crate::wire::rdma::{Message, OFFERS, Remote};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// A direct receive whose offer is withdrawn. The buffer is the device's until the peer has used the receive up.
    Withdrawn,
    /// It got this many bytes. The peer's access ends with the request of this number.
    Closing {
        count: usize,
        request: u64,
    },
}

struct Target<D: Device> {
    // A window must go before the memory that it is bound to.
    /// The window, with the key of its binding.
    window: Option<(D::Window, u32)>,
    _buffer: Arc<Buffer<D>>,
    /// The number of its receive, if it is a direct receive.
    direct_receive: Option<u32>,
    len: u32,
    state: State,
    since: Instant,
}

pub(in crate::lane::rdma) struct Incoming<D: Device> {
    /// Bytes that have arrived in the program's buffers.
    pub received: u64,
    pub offers_seen: u64,
    /// The id of the peer's open offers, and how many bytes of each have no target yet.
    id: u32,
    offers: VecDeque<u32>,
    is_declined: bool,
    targets: VecDeque<Target<D>>,
    pub spare_windows: Vec<D::Window>,
}

impl<D: Device> Incoming<D> {
    pub fn new() -> Self {
        Self {
            received: 0,
            offers_seen: 0,
            id: 0,
            offers: VecDeque::new(),
            is_declined: false,
            targets: VecDeque::new(),
            spare_windows: Vec::new(),
        }
    }

    pub fn offered(&self) -> usize {
        self.offers.iter().map(|&left| left as usize).sum()
    }

    /// The bytes that open targets wait for.
    pub fn pending(&self) -> usize {
        self.targets.iter().filter(|target| target.state == State::Open).map(|target| target.len as usize).sum()
    }

    /// The number of the first direct receive that is still posted.
    #[inline]
    pub fn next_direct_receive(&self) -> Option<u32> {
        self.first_unclosed()?.direct_receive
    }

    #[inline]
    fn first_unclosed(&self) -> Option<&Target<D>> {
        self.targets.iter().find(|target| !matches!(target.state, State::Closing { .. }))
    }

    pub(super) fn target_count(&self) -> usize {
        self.targets.len()
    }

    pub fn handle_offer(&mut self, id: u32, len: u32) -> Result<(), Violation> {
        if std::mem::replace(&mut self.id, id) != id {
            if !self.offers.is_empty() {
                return Err(Violation::BadOffer);
            }
            self.is_declined = false;
        }
        if !self.is_declined {
            if len == 0 || self.offers.len() == OFFERS {
                return Err(Violation::BadOffer);
            }
            self.offers.push_back(len);
            self.offers_seen += 1;
        }
        Ok(())
    }
}

impl<D: Device> Rdma<D> {
    /// Whether the next bytes of the stream, after those that have targets, are on offer.
    pub(super) fn can_open_target(&self) -> bool {
        let incoming = &self.zcopy.incoming;
        // The read whose target got no bytes must be served first, so no later target opens meanwhile.
        let is_void = |target: &Target<D>| matches!(target.state, State::Withdrawn | State::Closing { count: 0, .. });
        !incoming.targets.iter().any(is_void)
            && !incoming.offers.is_empty()
            && incoming.targets.len() < OFFERS
            && self.available() == 0
            && self.fault.is_empty()
    }

    /// Whether `room` bytes deserve a target for an offer with `left` to go. Overlapping round trips are free.
    fn is_worth_a_target(&self, room: usize, left: usize, overlaps: bool) -> bool {
        let len = room.min(self.options.largest_piece);
        let is_sure = overlaps || self.options.is_threshold_fixed || len >= ALWAYS_WORTH;
        let repays = is_sure || self.zcopy.costs.repays_handshake(len);
        len >= left || (len >= self.options.smallest_target && repays)
    }

    /// Opens `into` up to its first piece that is worth it. Short ones before that, as for a header, share its round
    /// trip. Returns false if the rest of the offer should come through the ring.
    ///
    /// # Safety
    /// As for [`Self::add_target`].
    pub(super) unsafe fn add_targets(&mut self, into: &Sink) -> bool {
        let Some(mut left) = self.zcopy.incoming.offers.front().map(|&left| left as usize) else { return false };
        // SAFETY: the library only looks at the addresses of these, and writes to none.
        let mut rest = unsafe { into.alias() };
        let mut pieces = SmallVec::<[Range<usize>; OFFERS]>::new();
        let is_short =
            |piece: &Range<usize>| piece.len() <= self.options.largest_piece.min(self.options.smallest_target);
        while pieces.len() < OFFERS && pieces.last().is_none_or(is_short) {
            pieces.push(rest.piece());
            rest.advance(rest.piece().len());
        }
        let last = pieces.iter().map(Range::len).position(|room| {
            let is_worth = self.is_worth_a_target(room, left, false);
            left = left.saturating_sub(room);
            is_worth
        });
        // SAFETY: the pieces are from `into`, which the caller keeps writable until their targets are collected.
        last.is_some_and(|last| pieces[..=last].iter().all(|piece| unsafe { self.add_target(piece) }))
    }

    /// Opens the next piece of `into` while other targets may be open, if it is worth it.
    ///
    /// # Safety
    /// As for [`Self::add_target`].
    pub(super) unsafe fn add_overlapping_target(&mut self, into: &Sink) -> bool {
        let Some(&left) = self.zcopy.incoming.offers.front() else { return false };
        // SAFETY: the piece is from `into`, which the caller keeps writable until its target is collected.
        self.is_worth_a_target(into.piece().len(), left as usize, true) && unsafe { self.add_target(&into.piece()) }
    }

    /// Opens a piece of the program's memory to the peer.
    ///
    /// # Safety
    /// The memory stays writable until the target is collected, or the lane has stopped.
    unsafe fn add_target(&mut self, piece: &Range<usize>) -> bool {
        let Some(&left) = self.zcopy.incoming.offers.front() else { return false };
        let start = piece.start;
        let room = piece.len().min(self.options.largest_piece);
        let len = room.min(left as usize);
        let is_direct = self.posts_direct_receives();
        if is_direct && !self.can_post_direct_receive() {
            return false;
        }
        let transfers = &mut self.zcopy;
        let mut window = if is_direct {
            None
        } else {
            transfers.incoming.spare_windows.pop().or_else(|| self.resources.device.new_window())
        };
        let (range, purpose) = match is_direct || window.is_some() {
            // The whole buffer is likely to come again, with other lengths.
            true => (start..start + room, Purpose::Closed),
            false => (start..start + len, Purpose::Open),
        };
        // Where no registration can be kept, a large one still saves a copy at each end.
        let is_only_way = self.resources.device.grant().fabric.is_iwarp() && len >= ALWAYS_WORTH;
        let is_forced = self.options.is_threshold_fixed || len < self.options.smallest_target || is_only_way;
        // SAFETY: the caller keeps the piece writable until the target is collected, and the peer's access is over
        // before the target can be collected.
        let registered = unsafe {
            transfers.cache.register(&mut self.resources.device, &mut transfers.costs, range, purpose, is_forced)
        };
        let Ok(registration) = registered else {
            transfers.incoming.spare_windows.extend(window);
            return false;
        };
        let keys = registration.region.keys();
        let id = transfers.incoming.id;
        let mut buffer = Remote { address: start as u64, key: keys.remote, len: len as u32 };
        if let Some(window) = &mut window {
            let bind = |device: &D, number| {
                // SAFETY: the target keeps the region for as long as the window is bound.
                buffer.key = unsafe { device.bind(number, window, &registration.region, start..start + len) }?;
                Ok(())
            };
            self.post_local(bind, false);
        }
        // SAFETY: the target keeps the region, and is not collected until the receive is over.
        let direct_receive = is_direct.then(|| unsafe { self.post_direct_receive(start..start + len, keys.local) });
        let incoming = &mut self.zcopy.incoming;
        incoming.offers[0] -= buffer.len;
        incoming.offers.pop_front_if(|left| *left == 0);
        incoming.targets.push_back(Target {
            window: window.map(|window| (window, buffer.key)),
            _buffer: registration,
            direct_receive,
            len: buffer.len,
            state: State::Open,
            since: self.resources.device.now(),
        });
        self.send_message(match direct_receive {
            Some(number) => Message::DirectReceive { id, len: buffer.len, number },
            None => Message::Target { id, buffer },
        });
        true
    }

    /// Asks for the rest of the offers through the ring.
    pub(super) fn decline_offers(&mut self) {
        let incoming = &mut self.zcopy.incoming;
        incoming.offers.clear();
        incoming.is_declined = true;
        let id = incoming.id;
        self.send_message(Message::Decline { id });
    }

    /// Ends the peer's access to the oldest open target, which got `count` bytes.
    fn close_target(&mut self, count: usize) -> Option<()> {
        let index =
            self.zcopy.incoming.targets.iter().position(|target| !matches!(target.state, State::Closing { .. }))?;
        let key = self.zcopy.incoming.targets[index].window.as_ref().map(|window| window.1);
        let request = key.map_or(0, |key| self.post_local(|device, number| device.invalidate(number, key), true));
        self.zcopy.incoming.targets[index].state = State::Closing { count, request };
        self.zcopy.incoming.received += count as u64;
        Some(())
    }

    /// `is_direct` says whether a direct receive's completion has reported the fill, or a message.
    pub(in crate::lane::rdma) fn handle_filled(&mut self, len: u32, is_direct: bool) -> Result<(), Violation> {
        let first = self.zcopy.incoming.first_unclosed();
        let is_due = |target: &&Target<D>| {
            (target.state, target.len, target.direct_receive.is_some()) == (State::Open, len, is_direct)
        };
        let target = first.filter(is_due).ok_or(Violation::BadFill)?;
        self.zcopy.costs.note_transfer(len as usize, self.resources.device.now().since(target.since));
        self.close_target(len as usize);
        Ok(())
    }

    /// The peer has used a direct receive up with an empty write. That can overtake its withdrawal.
    pub(in crate::lane::rdma) fn handle_unfilled_direct_receive(&mut self) {
        self.close_target(0);
    }

    pub(in crate::lane::rdma) fn handle_withdrawal(&mut self) {
        self.zcopy.incoming.offers.clear();
        if !self.posts_direct_receives() {
            while self.close_target(0).is_some() {}
            return;
        }
        let open = self.zcopy.incoming.targets.iter_mut().filter(|target| target.state == State::Open);
        open.for_each(|target| target.state = State::Withdrawn);
        // This tells the sender that no more direct receives come.
        if !self.zcopy.incoming.is_declined {
            self.decline_offers();
        }
    }

    /// The bytes that a target got, once the peer cannot reach it any more.
    fn outcome(&self, target: &Target<D>) -> Option<usize> {
        match target.state {
            State::Closing { count, request } if self.is_stopped || self.requests.is_done(request) => Some(count),
            _ => self.is_stopped.then_some(0),
        }
    }

    pub(super) fn collect(&mut self) -> Option<usize> {
        let count = self.outcome(self.zcopy.incoming.targets.front()?)?;
        let mut target = self.zcopy.incoming.targets.pop_front()?;
        // On a stopped lane the window may still be bound.
        if !self.is_stopped {
            self.zcopy.incoming.spare_windows.extend(target.window.take().map(|window| window.0));
        }
        Some(count)
    }
}
