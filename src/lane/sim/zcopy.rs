//! Offers and targets on a delayed lane, in the same exchange as on rdma.

use std::time::Duration;

use super::Wire;
use super::delayed::{Body, Delayed, Move, PAYLOAD_RESERVE};
use crate::lane::{PeerOffers, Zcopy};
use crate::sys::buffers::{Sink, Source};
use crate::sys::clock::Instant;

const SMALLEST_TARGET: usize = 16;
const PATIENCE: Duration = Duration::from_millis(2);
const TRANSFER_LIMIT: Duration = Duration::from_secs(2);

pub(super) enum Message {
    Offer { id: u32, len: usize },
    Target { id: u32, len: usize },
    Filled(Vec<u8>),
    Decline { id: u32 },
    Withdraw,
}

struct Outgoing {
    bytes: Vec<u8>,
    filled: usize,
    confirmed: usize,
    expiry: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Transfers {
    pub sent: usize,
    pub received: usize,
    pub doubtful: Vec<u8>,
    pub offers_seen: u64,
    last_id: u32,
    outgoing: Option<Outgoing>,
    /// The peer's offer: its id, and the bytes that are left of it.
    incoming: Option<(u32, usize)>,
    has_open_target: bool,
    filling: Vec<u8>,
}

impl Transfers {
    pub fn offered(&self) -> usize {
        self.incoming.map_or(0, |(_, left)| left)
    }

    pub fn is_offering(&self) -> bool {
        self.outgoing.is_some()
    }
}

impl Wire {
    pub(super) fn handle_zcopy(&mut self, side: usize, message: Message) {
        let port = &mut self.ports[side];
        let transfers = &mut port.transfers;
        let last_id = transfers.last_id;
        match (message, &mut transfers.outgoing) {
            (Message::Offer { id, len }, _) => {
                transfers.incoming = Some((id, len));
                transfers.offers_seen += 1;
            }
            (Message::Target { id, len }, Some(offer)) if id == last_id && offer.expiry.is_some() => {
                offer.confirmed = offer.filled;
                offer.filled += len;
                offer.expiry = Some(self.now + TRANSFER_LIMIT);
                let bytes = offer.bytes[offer.confirmed..offer.filled].to_vec();
                port.queues.messages.push_back(Body::Zcopy(Message::Filled(bytes)));
            }
            (Message::Decline { id }, Some(offer)) if id == last_id => offer.expiry = None,
            (Message::Target { .. } | Message::Decline { .. }, _) => {}
            (Message::Filled(bytes), _) => {
                let rest = transfers.incoming.map(|(id, left)| (id, left - bytes.len()));
                (transfers.incoming, transfers.filling) = (rest.filter(|offer| offer.1 != 0), bytes);
                transfers.has_open_target = false;
            }
            (Message::Withdraw, _) => (transfers.incoming, transfers.has_open_target) = (None, false),
        }
    }

    /// Stands for a sleep inside the call: the network runs until `done`. If it cannot get there, the lane stops.
    fn finish(&mut self, side: usize, done: impl Fn(&mut Self) -> bool) {
        let peer = 1 - side;
        for _ in 0..64 {
            self.arm(side);
            self.poll_completions(side);
            if done(self) {
                return;
            }
            if self.cut || !self.ports[side].fault.is_empty() || self.ports[side].alarm.level {
                break;
            }
            self.drain_bell(side);
            for sender in [side, peer] {
                if self.can_deliver(sender) {
                    self.make(Move::Deliver(sender));
                }
            }
            self.make(Move::Acknowledge(side));
            // A peer with something to send is woken by its bell.
            let port = &self.ports[peer];
            if !port.frozen && (port.transfers.is_offering() || !port.queues.messages.is_empty()) {
                self.poll_completions(peer);
            }
        }
        self.stop(side);
    }

    fn has_filled_targets(&mut self, side: usize) -> bool {
        let outgoing = &self.ports[side].transfers.outgoing;
        outgoing.as_ref().is_none_or(|offer| offer.confirmed == offer.filled) || self.confirm(side)
    }
}

impl Zcopy for Delayed {
    unsafe fn offer(&mut self, from: &Source, _: crate::lane::Terms) -> crate::sys::Result<usize> {
        let mut wire = self.cable.wire();
        let expiry = Some(wire.now + PATIENCE);
        let port = &mut wire.ports[self.side];
        if port.transfers.incoming.is_some() || port.queues.credits() <= PAYLOAD_RESERVE {
            return Ok(0);
        }
        let mut bytes = Vec::new();
        let len = from.clone().append_to(&mut bytes, usize::MAX);
        port.transfers.outgoing = Some(Outgoing { bytes, filled: 0, confirmed: 0, expiry });
        port.transfers.last_id += 1;
        let id = port.transfers.last_id;
        wire.send_message(self.side, Body::Zcopy(Message::Offer { id, len }));
        Ok(len)
    }

    fn offer_expiry(&mut self) -> Option<Instant> {
        let mut wire = self.cable.wire();
        let (arrived, now) = (wire.has_filled_targets(self.side), wire.now);
        let offer = wire.ports[self.side].transfers.outgoing.as_mut()?;
        if arrived && std::mem::replace(&mut offer.confirmed, offer.filled) != offer.filled {
            offer.expiry = offer.expiry.map(|_| now + PATIENCE);
        }
        offer.expiry.filter(|_| offer.confirmed != offer.bytes.len())
    }

    fn withdraw(&mut self) -> usize {
        let (mut wire, side) = (self.cable.wire(), self.side);
        let Some(offer) = &mut wire.ports[side].transfers.outgoing else { return 0 };
        offer.expiry = None;
        if offer.filled != offer.bytes.len() {
            wire.send_message(side, Body::Zcopy(Message::Withdraw));
        }
        if !wire.has_filled_targets(side) {
            wire.finish(side, |wire| wire.has_filled_targets(side));
        }
        let arrived = wire.has_filled_targets(side);
        let transfers = &mut wire.ports[side].transfers;
        let Some(offer) = transfers.outgoing.take() else { return 0 };
        let confirmed = if arrived { offer.filled } else { offer.confirmed };
        transfers.doubtful.extend_from_slice(&offer.bytes[confirmed..offer.filled]);
        transfers.sent += confirmed;
        offer.filled
    }

    fn peer_offers(&self) -> PeerOffers {
        let port = &self.cable.wire().ports[self.side];
        let len = if port.fault.is_empty() { port.transfers.offered() } else { 0 };
        PeerOffers { count: port.transfers.offers_seen, len }
    }

    fn is_offered(&self) -> bool {
        let wire = self.cable.wire();
        let port = &wire.ports[self.side];
        port.transfers.incoming.is_some() && wire.available(self.side).is_empty() && port.fault.is_empty()
    }

    fn take(&mut self, into: &mut Sink, peek: bool) -> usize {
        let (mut wire, side) = (self.cable.wire(), self.side);
        let transfers = &mut wire.ports[side].transfers;
        let Some((id, left)) = transfers.incoming else { return 0 };
        let len = into.piece().len().min(left);
        if peek || len < SMALLEST_TARGET.min(left) {
            transfers.incoming = None;
            wire.send_message(side, Body::Zcopy(Message::Decline { id }));
            return 0;
        }
        transfers.has_open_target = true;
        wire.send_message(side, Body::Zcopy(Message::Target { id, len }));
        wire.finish(side, |wire| !wire.ports[side].transfers.has_open_target);
        let transfers = &mut wire.ports[side].transfers;
        let count = into.fill(&std::mem::take(&mut transfers.filling));
        transfers.received += count;
        count
    }
}
