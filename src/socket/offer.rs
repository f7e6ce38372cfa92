//! The waits of zero copy: a send's while the peer takes its buffer, and a receive's for an offer that came to nothing.

use std::time::Duration;

use libc::{POLLIN, POLLOUT};

use crate::driver::{Held, Stage};
use crate::lane::Caller;
use crate::readiness::{Limit, Waiter};
use crate::sys::buffers::{Sink, Source};
use crate::sys::clock::Instant;
use crate::sys::thread::Section;
use crate::sys::{Errno, Result};

/// A sender that takes longer over bytes that it has offered is stopped, or has dropped them.
const PROMISE_LIMIT: Duration = Duration::from_secs(2);

/// Offers the large pieces at the front of `from`, and passes over what the peer takes. A non-blocking call waits too,
/// but only for a peer that is ready, and only for one piece. `None` if the connection has ended meanwhile.
pub(super) fn send(mut held: Held, from: &mut Source, caller: Caller) -> Option<(Held, Result<usize>)> {
    // No handler may run, and perhaps jump away, while the lane can still draw on the buffer.
    let _section = Section::enter();
    let (handle, terms, connection) = (held.handle(), held.terms(caller), &mut *held);
    let mut ahead = from.clone();
    // SAFETY: the offer is withdrawn below, or has ended with the connection.
    match unsafe { connection.stream.offer(&mut connection.tcp, from, terms) } {
        Ok(len @ 1..) => ahead.advance(len),
        other => return Some((held, other)),
    }
    let (mut waiter, mut waits_until, mut extends) = (Waiter::new(POLLOUT, Limit(None)), None, true);
    loop {
        while extends && caller == Caller::Blocking && held.may_offer(ahead.piece().len()) {
            // SAFETY: as above.
            let len = unsafe { held.stream.extend_offer(&ahead, terms) };
            ahead.advance(len);
            extends = len != 0;
        }
        let Some(expiry) = held.stream.offer_expiry() else { break };
        if waits_until.replace(expiry) != Some(expiry) {
            (waiter, extends) = (Waiter::new(POLLOUT, Limit(Some(expiry.remaining()))), true);
            continue;
        }
        match waiter.pause(held) {
            Ok(again) => held = again,
            Err(_) => {
                held = handle.lock()?;
                if held.stream.offer_expiry() == waits_until || waiter.is_signalled() {
                    break;
                }
            }
        }
    }
    let connection = &mut *held;
    let count = connection.stream.withdraw(&mut connection.tcp);
    connection.tap_sent(from, count);
    from.advance(count);
    let mut held = held.claimed()?;
    // The receiver has seen the rest on offer, and counts on it.
    let mut rest = from.before_large_piece(held.smallest_offer());
    let copied = if from.remaining() == ahead.remaining() { Ok(0) } else { held.send(&mut rest, 0) };
    match copied {
        Ok(copied) => from.advance(copied),
        Err(Errno::AGAIN) => {}
        Err(error) if count == 0 => return Some((held, Err(error))),
        Err(error) => held.stream.keep_error(error),
    }
    Some((held, Ok(count + copied.unwrap_or(0))))
}

/// Ends a non-blocking receive that has found nothing. poll counts an offer, and programs take EAGAIN after
/// that for an error. So if an offer has come to nothing, this waits for its bytes to come by the ring or by TCP.
#[inline(never)]
pub(super) fn receive_promised(mut held: Held, into: &mut Sink, flags: i32) -> Result<usize> {
    if !held.take_promise() {
        return Err(Errno::AGAIN);
    }
    let (until, received) = (Instant::now() + PROMISE_LIMIT, held.stream.counts().1.total());
    let mut waiter = Waiter::new(POLLIN, Limit(Some(PROMISE_LIMIT)));
    loop {
        held = pause(&mut waiter, held)?;
        match held.receive(into, flags) {
            // If the count has moved, another thread has had them.
            Err(Errno::AGAIN) if held.stream.counts().1.total() == received && Instant::now() < until => {}
            result => return result,
        }
    }
}

/// Prepares for FIONREAD. That must not count an offer, which can be taken back, and programs take zero after poll for
/// the end of the stream. So if an offer is all that there is, this waits for a copy of its first bytes.
pub(super) fn await_offered(mut held: Held) -> Result<Held> {
    if !held.stream.best_lane().is_some_and(|kind| kind.has_zcopy)
        || held.is_readable_without_offer()
        || !held.take_promise()
    {
        return Ok(held);
    }
    let (until, received) = (Instant::now() + PROMISE_LIMIT, held.stream.counts().1.total());
    let mut waiter = Waiter::new(POLLIN, Limit(Some(PROMISE_LIMIT)));
    while !held.is_readable_without_offer() && held.stream.counts().1.total() == received && Instant::now() < until {
        held = pause(&mut waiter, held)?;
    }
    Ok(held)
}

/// A wait inside a call that does not block, and so is never interrupted.
fn pause(waiter: &mut Waiter, held: Held) -> Result<Held> {
    let handle = held.handle();
    let again = waiter.pause(held).ok().or_else(|| handle.lock()).and_then(Held::claimed);
    waiter.restart();
    again.filter(|held| held.stage == Stage::Connected).ok_or(Errno::BADF)
}
