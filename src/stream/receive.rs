//! One try at a receive: bytes that have arrived are copied, and the peer's offers get the buffer as a target.

#![allow(unsafe_code, reason = "lends the program's buffer to the lane")]

use std::time::Duration;

use super::{Kernel, LARGE, Progress, Receiving, Stream, Wait};
use crate::durations::TRANSFER_LIMIT;
use crate::lane::{Caller, Zcopy};
use crate::sys::buffers::Sink;
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::sys::{Errno, Result, fault};

/// What one call, or one asynchronous read, keeps between its tries.
#[derive(Debug, Default)]
pub struct Receiver {
    /// Its targets that are not collected yet, and the bytes that the others got.
    targets: usize,
    filled: usize,
    /// When the lane is given up, to get the buffer back.
    until: Option<Instant>,
    /// The count of received bytes after which promised ones come, and how long they are waited for.
    promise: Option<(u64, Instant)>,
    is_cancelled: bool,
}

impl Receiver {
    /// Whether the buffer is lent, or holds bytes that the caller has yet to hear of. If so, it must go on trying.
    #[inline]
    pub fn has_begun(&self) -> bool {
        self.targets != 0 || self.filled != 0
    }

    /// From here on a try gives the bytes that were on their way, or else ECANCELED.
    pub fn cancel(&mut self, now: Instant) {
        self.is_cancelled = true;
        self.until.get_or_insert(now + TRANSFER_LIMIT);
    }

    /// Whether it is cancelled, and has neither a loan nor bytes to give.
    pub fn is_over(&self) -> bool {
        self.is_cancelled && !self.has_begun()
    }
}

impl Stream {
    /// Gives what has arrived, or what to wait for. No bytes and no wait is the end of the stream.
    ///
    /// # Safety
    /// While [`Receiver::has_begun`], the buffers stay lent, and the next try gets the same. No other thread uses them.
    #[inline]
    pub unsafe fn try_receive(
        &mut self,
        kernel: &mut dyn Kernel,
        receiver: &mut Receiver,
        into: &Sink,
        (flags, caller): (i32, Caller),
    ) -> Result<Progress> {
        self.take_promise(kernel, receiver);
        loop {
            if !self.collect_targets(kernel, receiver) {
                return Ok(Progress::waiting(Wait::Transfer(receiver.until)));
            } else if receiver.filled != 0 {
                return Ok(Progress::moved(std::mem::take(&mut receiver.filled)));
            } else if receiver.is_cancelled {
                return Err(Errno::CANCELED);
            }
            // SAFETY: the caller's promise.
            if caller == Caller::Asynchronous && !self.loans.has_targets() && unsafe { self.lend_ahead(receiver, into) }
            {
                continue;
            }
            let is_long = into.piece().len() >= LARGE && !self.is_plain() && self.unread(kernel).in_library >= LARGE;
            let _faults = is_long.then(fault::Unblocked::begin);
            // SAFETY: the buffers are lent to this try.
            match self.receive(kernel, &mut unsafe { into.alias() }, flags) {
                Err(Errno::AGAIN) => {}
                received => return received.map(Progress::moved),
            }
            let Some(zcopy) = self.next_offer() else { return Ok(Progress::waiting(Wait::Ready(Events::IN))) };
            if flags & libc::MSG_PEEK != 0 {
                zcopy.decline();
            } else {
                // SAFETY: the caller's promise.
                receiver.targets = unsafe { zcopy.open_targets(into) };
                receiver.until = Some(kernel.now() + TRANSFER_LIMIT);
                self.loans.open_targets = receiver.targets;
            }
            self.revise();
            self.watch_backlog(kernel);
        }
    }

    /// Zero copy, if the next bytes of the stream are on offer and no other receive is under way.
    #[inline]
    fn next_offer(&mut self) -> Option<&mut dyn Zcopy> {
        let is_free = self.receiving == Receiving::Lane && !self.loans.has_targets();
        self.zcopy().filter(|zcopy| is_free && zcopy.is_offered())
    }

    /// Lends the buffer of an asynchronous read, while those of all reads before it are lent.
    ///
    /// # Safety
    /// As for [`Stream::try_receive`].
    pub unsafe fn lend_ahead(&mut self, receiver: &mut Receiver, into: &Sink) -> bool {
        let is_free =
            self.refresh_live_lane().is_some() && self.loans.closed_targets.is_empty() && !receiver.is_cancelled;
        // SAFETY: the caller's promise; a lane that is dropped has no access any more.
        let is_lent = is_free && self.zcopy().is_some_and(|zcopy| unsafe { zcopy.open_next_target(into) });
        if is_lent {
            self.loans.open_targets += 1;
            *receiver = Receiver { targets: 1, ..Receiver::default() };
        }
        is_lent
    }

    /// Returns whether the receiver has its buffer back. Receivers collect in the order in which they have lent.
    #[inline]
    pub fn collect_targets(&mut self, kernel: &mut dyn Kernel, receiver: &mut Receiver) -> bool {
        if receiver.targets == 0 {
            return true;
        }
        if self.loans.open_targets != 0 && self.refresh_live_lane().is_none() {
            self.advance(kernel);
        }
        self.gather_targets();
        if self.loans.closed_targets.len() < receiver.targets
            && receiver.until.is_some_and(|until| kernel.now() >= until)
        {
            self.handle_lane_down(kernel);
        }
        while receiver.targets != 0
            && let Some(count) = self.loans.closed_targets.pop_front()
        {
            receiver.targets -= 1;
            receiver.filled += count;
            self.revise();
        }
        receiver.targets == 0
    }

    /// If the next bytes of the stream are on offer, asks for them through the ring.
    pub fn decline_offer(&mut self, kernel: &mut dyn Kernel, receiver: &mut Receiver) {
        self.take_promise(kernel, receiver);
        if let Some(zcopy) = self.next_offer() {
            zcopy.decline();
            self.revise();
            self.watch_backlog(kernel);
        }
    }

    /// How long a call that must not block waits for bytes that are on offer. A sender that takes longer is not running.
    fn brief_wait(&self, quarters: u32) -> Duration {
        (self.policy.patience.stall_time / 4 * quarters).min(TRANSFER_LIMIT)
    }

    /// The call must not block, so its buffer comes back soon, if need be at the cost of the lane.
    pub fn hurry(&self, kernel: &mut dyn Kernel, receiver: &mut Receiver) -> Wait {
        receiver.until = Instant::earliest([receiver.until, Some(kernel.now() + self.brief_wait(1))]);
        Wait::Transfer(receiver.until)
    }

    /// Makes it this call's task to keep what poll has promised.
    #[inline]
    fn take_promise(&mut self, kernel: &mut dyn Kernel, receiver: &mut Receiver) {
        if let Some(after) = self.loans.promised_after.take() {
            receiver.promise = Some((after, kernel.now() + self.brief_wait(3)));
            self.revise();
        }
    }

    /// For a call that is about to give EAGAIN. poll counts an offer, and programs take EAGAIN after that for an error.
    /// So if an offer has come to nothing, the call waits for its bytes to come by the ring or by TCP.
    pub fn promised_wait(&self, kernel: &mut dyn Kernel, receiver: &Receiver) -> Option<Wait> {
        // If the count has moved, another call has had them.
        let received = self.totals.received.total();
        let (_, until) = receiver.promise.filter(|&(after, until)| after == received && kernel.now() < until)?;
        Some(Wait::Promise(until))
    }
}
