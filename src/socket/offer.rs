//! A send that lends the program's buffer to the lane, and waits while the peer takes it.

use libc::POLLOUT;

use crate::driver::Held;
use crate::lane::Caller;
use crate::readiness::{Limit, Waiter};
use crate::sys::buffers::Buffers;
use crate::sys::task::Section;
use crate::sys::{Errno, Result};

/// Offers the large pieces at the front of `from`, and passes over what the peer takes. A non-blocking call waits too,
/// but only for a peer that is ready, and only for one piece. `None` if the connection has ended meanwhile.
pub(super) fn send(mut held: Held, from: &mut Buffers, caller: Caller) -> Option<(Held, Result<usize>)> {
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
        while extends && caller == Caller::Blocking && held.may_offer(ahead.piece().1) {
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
