//! Large writes, straight from the sender's buffer to the receiver's.
//!
//! ```text
//! sender    Offer ->           RDMA write, Filled ->           ...  Withdraw, if any is left
//! receiver           <- Target                       <- Target
//! ```
//!
//! The sender writes, so its memory is never open to the peer, and it can withdraw without asking. The receiver opens
//! its buffer only inside its own call, and stays there until the target is filled or void.

use std::time::Duration;

use super::Rdma;
use super::post::PAYLOAD_RESERVE;
use crate::lane::{Interest, Lane, Zcopy};
use crate::sys::buffers::Buffers;
use crate::sys::clock::Instant;
use crate::sys::poll;
use crate::sys::verbs::{Region, Request};
use crate::wire::Flags;
use crate::wire::rdma::{Message, Remote};

/// The most that is pinned for one offer or one target.
const LARGEST_PIECE: usize = 2 << 20;
/// A smaller buffer is not worth registering, unless it finishes the offer.
const SMALLEST_TARGET: usize = 32 << 10;
/// After a refusal, this many large writes are copied without asking.
const PAUSE_AFTER_DECLINE: u32 = 256;
/// A transfer that has begun and takes this long means that the peer is stopped, or the link is dead.
const TRANSFER_LIMIT: Duration = Duration::from_secs(2);

struct Outgoing {
    region: Region,
    start: usize,
    len: usize,
    /// How much has been promised to targets, and how much of that the peer is known to have.
    filled: usize,
    confirmed: usize,
    /// The target whose write has yet to be posted.
    target: Option<Remote>,
    /// `None` once it is declined.
    expiry: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Target {
    None,
    Open { len: u32 },
    Filled { len: u32 },
}

pub(super) struct Transfers {
    /// Bytes that the peer's program is known to have, and bytes that ours has had.
    pub sent: u64,
    pub received: u64,
    /// Bytes that count as sent, though the lane failed before it could say whether they arrived.
    pub doubtful: Vec<u8>,
    pub offers_seen: u64,
    /// How long an offer waits for a target, before its bytes are copied instead.
    patience: Duration,
    last_id: u32,
    outgoing: Option<Outgoing>,
    /// The peer's offer: its id, and the bytes that are left of it.
    incoming: Option<(u32, u32)>,
    target: Target,
    pause: u32,
    /// An offer expired with this much consumed. There is no point in another until the peer reads on.
    ignored_at: Option<u64>,
}

impl Transfers {
    /// `setup` is how long connecting took, which tells a fast network from a slow one.
    pub fn new(setup: Duration) -> Self {
        Self {
            sent: 0,
            received: 0,
            doubtful: Vec::new(),
            offers_seen: 0,
            patience: (setup * 8).clamp(Duration::from_millis(2), Duration::from_millis(200)),
            last_id: 0,
            outgoing: None,
            incoming: None,
            target: Target::None,
            pause: 0,
            ignored_at: None,
        }
    }

    pub fn offered(&self) -> usize {
        self.incoming.map_or(0, |(_, left)| left as usize)
    }

    /// The write that goes just before a `Filled`.
    pub fn fill_request(&mut self) -> Request {
        let offer = self.outgoing.as_mut().expect("an offer outlives its messages");
        let target = offer.target.take().expect("each Filled has a target");
        Request {
            start: offer.start + offer.filled - target.len as usize,
            len: target.len,
            local_key: offer.region.local_key(),
            remote: Some((target.address, target.key)),
            ..Request::default()
        }
    }
}

impl Rdma {
    /// `None` if the peer has broken the protocol.
    pub(super) fn handle_zcopy(&mut self, message: Message) -> Option<()> {
        let drained = self.held() == 0;
        let transfers = &mut self.zcopy;
        let last_id = transfers.last_id;
        match (message, &mut transfers.outgoing) {
            (Message::Offer { id, len: len @ 1.. }, _) if transfers.incoming.is_none() => {
                transfers.incoming = Some((id, len));
                transfers.offers_seen += 1;
            }
            (Message::Target { id, buffer }, Some(offer)) if id == last_id && offer.expiry.is_some() => {
                let fits = (1..=offer.len - offer.filled).contains(&(buffer.len as usize));
                (drained && fits && offer.target.replace(buffer).is_none()).then_some(())?;
                offer.confirmed = offer.filled;
                offer.filled += buffer.len as usize;
                offer.expiry = Some(Instant::now() + TRANSFER_LIMIT);
                self.messages.push_back(Message::Filled { len: buffer.len });
            }
            (Message::Decline { id }, Some(offer)) if id == last_id => {
                offer.expiry = None;
                transfers.pause = PAUSE_AFTER_DECLINE;
            }
            // An answer that crossed our withdrawal.
            (Message::Target { .. } | Message::Decline { .. }, _) => {}
            (Message::Filled { len }, _) if transfers.target == (Target::Open { len }) => {
                transfers.target = Target::Filled { len };
                transfers.incoming = transfers.incoming.map(|(id, left)| (id, left - len)).filter(|offer| offer.1 != 0);
            }
            (Message::Withdraw, _) => {
                transfers.incoming = None;
                if let Target::Open { .. } = transfers.target {
                    transfers.target = Target::None;
                }
            }
            _ => return None,
        }
        Some(())
    }

    /// Sleeps until `done`, which depends on the device or on a peer inside its own call. Otherwise the lane stops.
    fn finish(&mut self, done: impl Fn(&mut Self) -> bool) {
        let limit = Instant::now() + TRANSFER_LIMIT;
        loop {
            self.arm(Interest::default());
            self.poll_completions();
            if done(self) {
                return;
            }
            let mut entries = [self.bell(), self.id.channel().fd()].map(|fd| poll::entry(fd, libc::POLLIN));
            if !self.fault.is_empty()
                || poll::wait(&mut entries, Some(limit.remaining())) == Ok(0)
                || entries[1].revents != 0
            {
                return self.stop();
            }
            self.hush();
        }
    }

    fn has_filled_targets(&mut self) -> bool {
        self.zcopy.outgoing.as_ref().is_none_or(|offer| offer.confirmed == offer.filled) || self.confirm()
    }
}

impl Zcopy for Rdma {
    unsafe fn offer(&mut self, from: &Buffers) -> bool {
        let (start, len) = from.piece();
        let len = len.min(LARGEST_PIECE);
        let transfers = &mut self.zcopy;
        if transfers.pause > 0 {
            transfers.pause -= 1;
            return false;
        }
        // While the peer is offering too, each program may be waiting for the other to read.
        if transfers.ignored_at == Some(self.peer_consumed)
            || transfers.incoming.is_some()
            || self.credits <= PAYLOAD_RESERVE
        {
            return false;
        }
        // SAFETY: the caller keeps the memory readable until `withdraw`, which drops the region.
        let Ok(region) = (unsafe { Region::new(&self.memory.domain, start, len, Region::SOURCE) }) else {
            transfers.pause = PAUSE_AFTER_DECLINE;
            return false;
        };
        let expiry = Some(Instant::now() + transfers.patience);
        transfers.outgoing =
            Some(Outgoing { region, start: start as usize, len, filled: 0, confirmed: 0, target: None, expiry });
        transfers.last_id = transfers.last_id.wrapping_add(1);
        let id = transfers.last_id;
        self.send_message(Message::Offer { id, len: len as u32 });
        true
    }

    fn offer_expiry(&mut self) -> Option<Instant> {
        let arrived = self.has_filled_targets();
        let patience = self.zcopy.patience;
        let offer = self.zcopy.outgoing.as_mut()?;
        if arrived && std::mem::replace(&mut offer.confirmed, offer.filled) != offer.filled {
            offer.expiry = offer.expiry.map(|_| Instant::now() + patience);
        }
        offer.expiry.filter(|_| offer.confirmed != offer.len)
    }

    fn withdraw(&mut self) -> usize {
        let Some(offer) = &mut self.zcopy.outgoing else { return 0 };
        let declined = offer.expiry.take().is_none();
        if offer.filled != offer.len {
            self.zcopy.ignored_at = (!declined).then_some(self.peer_consumed);
            self.send_message(Message::Withdraw);
        }
        if !self.has_filled_targets() {
            self.finish(Self::has_filled_targets);
        }
        let arrived = self.has_filled_targets();
        let Some(offer) = self.zcopy.outgoing.take() else { return 0 };
        let confirmed = if arrived { offer.filled } else { offer.confirmed };
        // SAFETY: `offer`'s caller keeps the memory readable until this returns.
        let doubtful =
            unsafe { std::slice::from_raw_parts((offer.start + confirmed) as *const u8, offer.filled - confirmed) };
        self.zcopy.doubtful.extend_from_slice(doubtful);
        self.zcopy.sent += confirmed as u64;
        offer.filled
    }

    fn is_offered(&self) -> bool {
        self.zcopy.incoming.is_some() && self.available() == 0 && self.fault == Flags::empty()
    }

    fn take(&mut self, into: &mut Buffers, peek: bool) -> usize {
        let Some((id, left)) = self.zcopy.incoming else { return 0 };
        let (start, room) = into.piece();
        let len = room.min(left as usize).min(LARGEST_PIECE);
        let worth_it = !peek && len >= SMALLEST_TARGET.min(left as usize);
        // SAFETY: the memory is the program's receive buffer, and the region is dropped before this returns.
        let region = worth_it.then(|| unsafe { Region::new(&self.memory.domain, start, len, Region::TARGET) }.ok());
        let Some(region) = region.flatten() else {
            self.zcopy.incoming = None;
            self.send_message(Message::Decline { id });
            return 0;
        };
        let buffer = Remote { address: start as u64, key: region.remote_key(), len: len as u32 };
        self.zcopy.target = Target::Open { len: buffer.len };
        self.send_message(Message::Target { id, buffer });
        self.finish(|lane| !matches!(lane.zcopy.target, Target::Open { .. }));
        drop(region);
        let Target::Filled { len } = std::mem::replace(&mut self.zcopy.target, Target::None) else { return 0 };
        self.zcopy.received += u64::from(len);
        into.advance(len as usize);
        len as usize
    }
}
