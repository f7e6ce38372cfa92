//! One try at a receive: bytes that have arrived are copied, and the peer's offers get the buffer as a target.

#![allow(unsafe_code, reason = "lends the program's buffer to the lane")]

use std::time::Duration;

use super::{Attempt, Kernel, LARGE, Receiving, Stop, Stream, Wait};
use crate::durations;
use crate::lane::{Caller, Zcopy};
use crate::sys::buffers::Sink;
use crate::sys::clock::Instant;
use crate::sys::{Errno, fault};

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
        self.until.get_or_insert(now + durations::TRANSFER_LIMIT);
    }

    /// Whether it is cancelled, and has neither a loan nor bytes to give.
    pub fn is_over(&self) -> bool {
        self.is_cancelled && !self.has_begun()
    }

    /// Gives what has arrived. No bytes is the end of the stream.
    ///
    /// # Safety
    /// While [`Receiver::has_begun`], the buffers stay lent, and the next try gets the same. No other thread uses them.
    #[inline]
    pub unsafe fn try_receive(
        &mut self,
        stream: &mut Stream,
        kernel: &mut dyn Kernel,
        into: &Sink,
        (flags, caller): (i32, Caller),
    ) -> Attempt<usize> {
        self.take_promise(stream, kernel);
        loop {
            if !self.collect_targets(stream, kernel) {
                return Err(Wait::Transfer(self.until).into());
            } else if self.filled != 0 {
                return Ok(std::mem::take(&mut self.filled));
            } else if self.is_cancelled {
                return Err(Errno::CANCELED.into());
            }
            // SAFETY: the buffers stay lent while `has_begun`, which a target makes true.
            if caller == Caller::Asynchronous && !stream.loans.has_targets() && unsafe { self.lend_ahead(stream, into) }
            {
                continue;
            }
            let is_long =
                into.piece().len() >= LARGE && !stream.is_on_tcp() && stream.unread(kernel).in_library >= LARGE;
            let _faults = is_long.then(fault::Unblocked::begin);
            // SAFETY: no other thread uses the buffers, and the lane has none of them now.
            match stream.receive(kernel, &mut unsafe { into.alias() }, flags) {
                Err(Stop::NO_DATA) => {}
                received => return received,
            }
            let zcopy = next_offer(stream).ok_or(Stop::NO_DATA)?;
            if flags & libc::MSG_PEEK != 0 {
                zcopy.decline();
            } else {
                // SAFETY: the buffers stay lent while `has_begun`, which these targets make true.
                self.targets = unsafe { zcopy.open_targets(into) };
                self.until = Some(kernel.now() + durations::TRANSFER_LIMIT);
                stream.loans.open_targets = self.targets;
            }
            stream.watch_backlog(kernel);
        }
    }

    /// Lends the buffer of an asynchronous read, while those of all reads before it are lent.
    ///
    /// # Safety
    /// As for [`Receiver::try_receive`].
    pub unsafe fn lend_ahead(&mut self, stream: &mut Stream, into: &Sink) -> bool {
        let Stream { session, output, loans, .. } = stream;
        let is_free = output.refresh_lane(session).is_some() && loans.closed_targets.is_empty() && !self.is_cancelled;
        // SAFETY: the buffers stay lent until the target is collected. A lane that is dropped has no access any more.
        let is_lent = is_free && session.zcopy().is_some_and(|zcopy| unsafe { zcopy.open_next_target(into) });
        if is_lent {
            loans.open_targets += 1;
            *self = Self { targets: 1, ..Self::default() };
        }
        is_lent
    }

    /// Returns whether it has its buffer back. Receivers collect in the order in which they have lent.
    #[inline]
    pub fn collect_targets(&mut self, stream: &mut Stream, kernel: &mut dyn Kernel) -> bool {
        if self.targets == 0 {
            return true;
        }
        if stream.loans.open_targets != 0 && stream.output.refresh_lane(&mut stream.session).is_none() {
            stream.advance(kernel);
        }
        stream.loans.gather_targets(&mut stream.session, &mut stream.accounts);
        if stream.loans.closed_targets.len() < self.targets && self.until.is_some_and(|until| kernel.now() >= until) {
            stream.handle_lane_down(kernel);
        }
        while self.targets != 0
            && let Some(count) = stream.loans.closed_targets.pop_front()
        {
            self.targets -= 1;
            self.filled += count;
        }
        self.targets == 0
    }

    /// If the next bytes of the stream are on offer, asks for them through the ring.
    pub fn decline_offer(&mut self, stream: &mut Stream, kernel: &mut dyn Kernel) {
        self.take_promise(stream, kernel);
        if let Some(zcopy) = next_offer(stream) {
            zcopy.decline();
            stream.watch_backlog(kernel);
        }
    }

    /// The call must not block, so its buffer comes back soon, if need be at the cost of the lane.
    pub fn hurry(&mut self, stream: &Stream, now: Instant) -> Wait {
        self.until = Instant::earliest([self.until, Some(now + brief_wait(stream, 1))]);
        Wait::Transfer(self.until)
    }

    /// Makes it this call's task to deliver the bytes for which poll has said readable.
    #[inline]
    fn take_promise(&mut self, stream: &mut Stream, kernel: &mut dyn Kernel) {
        if let Some(after) = stream.loans.promised_after.take() {
            self.promise = Some((after, kernel.now() + brief_wait(stream, 3)));
        }
    }

    /// For a call that is about to give EAGAIN. poll counts an offer, and programs take EAGAIN after that for an error.
    /// So if an offer has come to nothing, the call waits for its bytes to come by the ring or by TCP.
    pub fn promised_wait(&self, stream: &Stream, kernel: &mut dyn Kernel) -> Option<Wait> {
        // If the count has moved, another call has had them.
        let received = stream.accounts.received.total();
        let (_, until) = self.promise.filter(|&(after, until)| after == received && kernel.now() < until)?;
        Some(Wait::Promise(until))
    }
}

impl Stream {
    /// As [`Receiver::promised_wait`], for a leftover that a release hides. A stopped peer is waited for only once.
    pub fn await_repeat(&mut self, kernel: &mut dyn Kernel) -> Option<Wait> {
        let now = kernel.now();
        let patience = brief_wait(self, 3).max(durations::RESEND_WAIT);
        let until = *self.input.awaits_repeat_until.get_or_insert(now + patience);
        (now < until).then_some(Wait::Promise(until))
    }
}

/// Zero copy, if the next bytes of the stream are on offer and no other receive is under way.
#[inline]
fn next_offer(stream: &mut Stream) -> Option<&mut dyn Zcopy> {
    let is_free = stream.input.path == Receiving::Lane && !stream.loans.has_targets();
    stream.session.zcopy().filter(|zcopy| is_free && zcopy.is_offered())
}

/// How long a call that must not block waits for bytes that are on offer. A sender that takes longer is not running.
fn brief_wait(stream: &Stream, quarters: u32) -> Duration {
    (stream.policy.timeouts.stall / 4 * quarters).min(durations::TRANSFER_LIMIT)
}
