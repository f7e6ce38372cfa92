//! Sending, receiving and shutdown, with the kernel's ways of blocking.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_PEEK, POLLERR};

use super::{Real, aio, closing, escape, offer};
use crate::driver::{Direction, Handle, Held, Stage, table, waker};
use crate::lane::Caller;
use crate::observe::log::Level;
use crate::readiness::{Limit, Stop, Waiter};
use crate::sys::buffers::{Sink, Source};
use crate::sys::{Errno, Result, signal, thread};
use crate::wire::Reason;

/// Claims a connection's stream. Otherwise the call is the kernel's, and is counted if there is a handle.
#[inline]
fn stream_of(held: Option<Held>) -> std::result::Result<Held, Option<Handle>> {
    let mut held = held.and_then(Held::claimed).ok_or(None)?;
    if held.is_open() {
        return Ok(held);
    }
    if held.stage == Stage::Closed {
        drop(held);
        closing::wait_for_exit();
        return Err(None);
    }
    held.direct_calls += 1;
    Err(Some(held.handle()))
}

/// Makes a call that the kernel serves, and lets `count` note its outcome.
fn direct(handle: Option<Handle>, mut real: impl Real, count: impl FnOnce(&mut Held, Result<usize>)) -> Result<usize> {
    let result = real();
    if let Some(mut held) = handle.and_then(Handle::lock) {
        held.direct_calls = held.direct_calls.saturating_sub(1);
        count(&mut held, result);
    }
    result
}

/// Whether a call with these flags gives up at once.
#[inline]
fn is_nonblocking(held: &mut Held, flags: i32, direction: Direction) -> bool {
    flags & MSG_DONTWAIT != 0 || held.likely_wait_limit(direction) == Some(Duration::ZERO)
}

/// A call that has found that it must block.
struct Blocked {
    fd: RawFd,
    handle: Handle,
    waiter: Waiter,
}

/// How a blocked call ends if it has moved nothing.
enum Halt {
    Failed(Errno),
    /// Its descriptor has changed its meaning, so it starts over as the kernel's call would.
    Restart,
}

impl Blocked {
    #[inline]
    fn new(held: &mut Held, fd: RawFd, direction: Direction) -> Self {
        Self { fd, handle: held.handle(), waiter: Waiter::for_call(direction, Limit(held.last_wait_limit(direction))) }
    }

    #[inline]
    fn pause(&mut self, held: Held, has_moved_bytes: bool) -> std::result::Result<Held, Halt> {
        let held = match self.waiter.pause(held) {
            Ok(held) => held.claimed(),
            Err(Stop::Gone) => None,
            Err(Stop::TimedOut) => return Err(Halt::Failed(Errno::AGAIN)),
            Err(Stop::Signalled) if has_moved_bytes || !self.waiter.restart() => return Err(Halt::Failed(Errno::INTR)),
            Err(Stop::Signalled) => {
                Some(self.handle.claim().filter(|held| held.fds.contains(&self.fd)).ok_or(Halt::Restart)?)
            }
        };
        match held {
            Some(held) if held.stage == Stage::Connected => Ok(held),
            other => {
                drop(other);
                closing::wait_for_exit();
                Err(Halt::Failed(Errno::BADF))
            }
        }
    }
}

impl Drop for Blocked {
    #[inline]
    fn drop(&mut self) {
        if self.waiter.has_slept() {
            waker::leave_call();
            closing::close_orphan(self.handle);
        }
    }
}

/// Sends all of `from`, or as much as the socket's mode and `flags` allow.
#[inline(always)]
pub fn send(fd: RawFd, from: &mut Source, flags: i32, mut real: impl Real) -> Result<usize> {
    thread::cancellation_point();
    if flags & (libc::MSG_OOB | libc::MSG_FASTOPEN) != 0 {
        escape::pin(fd, if flags & libc::MSG_OOB != 0 { Reason::UrgentData } else { Reason::SocketOption });
    }
    let Some(mut held) = table::lock(fd) else { return real() };
    if held.send_short(from) { Ok(from.remaining()) } else { send_first(held, fd, &mut from.clone(), flags, &mut real) }
}

#[inline(never)]
fn send_first(held: Held, fd: RawFd, from: &mut Source, flags: i32, real: &mut dyn Real) -> Result<usize> {
    let mut held = match stream_of(Some(held)) {
        Ok(held) => held,
        Err(handle) => return direct(handle, real, |held, sent| held.count_direct_send(sent, from.remaining())),
    };
    let total = from.remaining();
    let first = if held.may_offer(total) { None } else { Some(held.send(from, flags)) };
    match first {
        Some(Ok(count)) if count == total => Ok(count),
        first => send_rest(held, fd, from, flags, first, real),
    }
}

#[inline(never)]
fn send_rest(
    mut held: Held,
    fd: RawFd,
    from: &mut Source,
    flags: i32,
    first: Option<Result<usize>>,
    real: &mut dyn Real,
) -> Result<usize> {
    let mut sent = first.map_or(0, |first| first.unwrap_or(0));
    if first.is_none() {
        // An offer waits for the peer by itself.
        held.forget_wait_limits();
    }
    let caller = if is_nonblocking(&mut held, flags, Direction::Send) { Caller::NonBlocking } else { Caller::Blocking };
    let outcome = match first {
        Some(Err(error)) if error != Errno::AGAIN => {
            drop(held);
            Err(Halt::Failed(error))
        }
        Some(first) if caller == Caller::NonBlocking => return first,
        _ => send_all(held, fd, from, flags, caller, &mut sent),
    };
    match outcome {
        Err(Halt::Restart) if sent == 0 => send(fd, from, flags, real),
        Err(Halt::Failed(error)) if sent == 0 => {
            if error == Errno::PIPE && flags & libc::MSG_NOSIGNAL == 0 {
                signal::raise(libc::SIGPIPE);
            }
            Err(error)
        }
        _ => Ok(sent),
    }
}

fn send_all(
    mut held: Held,
    fd: RawFd,
    from: &mut Source,
    flags: i32,
    caller: Caller,
    sent: &mut usize,
) -> std::result::Result<(), Halt> {
    let mut blocked = Blocked::new(&mut held, fd, Direction::Send);
    // Declared after `blocked`, so that the lock is gone before that is dropped.
    let mut held = held;
    let (mut is_new_piece, mut offers) = (true, 0);
    while from.remaining() != 0 {
        // The pieces go one way or the other, each as its size and the lane's state suggest.
        let mut step = Ok(0);
        if std::mem::take(&mut is_new_piece) && held.may_offer(from.piece().len()) {
            // A call that must not block waits for one piece, and leaves the rest to the next call.
            if caller == Caller::NonBlocking && offers != 0 {
                break;
            }
            (held, step) = offer::send(held, from, caller).ok_or(Halt::Failed(Errno::BADF))?;
            offers += usize::from(step != Ok(0));
        }
        let mut is_full = false;
        if step == Ok(0) {
            let mut next = if held.may_offer(from.remaining()) {
                from.before_large_piece(held.smallest_offer())
            } else {
                from.clone()
            };
            step = held.send(&mut next, flags).inspect(|&count| from.advance(count));
            is_full = next.remaining() != 0;
        }
        match step {
            Ok(count) => {
                (*sent, is_new_piece) = (*sent + count, true);
                blocked.waiter.note_progress();
            }
            Err(Errno::AGAIN) => {}
            Err(error) => return Err(fail(&mut held, error, *sent)),
        }
        if is_full && caller == Caller::NonBlocking {
            return Err(Halt::Failed(Errno::AGAIN));
        } else if is_full {
            held = blocked.pause(held, *sent != 0)?;
        } else if *sent != 0 && blocked.waiter.is_signalled() {
            break;
        }
    }
    Ok(())
}

/// A call that has moved bytes returns their count, and leaves the error for the next.
fn fail(held: &mut Held, error: Errno, moved: usize) -> Halt {
    if moved != 0 {
        held.stream.keep_error(error);
    }
    Halt::Failed(error)
}

/// Fills `into` as far as the socket's mode and `flags` ask.
#[inline(always)]
pub fn receive(fd: RawFd, into: &mut Sink, flags: i32, mut real: impl Real) -> Result<usize> {
    const SPECIAL: i32 = MSG_PEEK | libc::MSG_TRUNC | libc::MSG_WAITALL;
    thread::cancellation_point();
    let held = if flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) == 0 { table::lock(fd) } else { None };
    let Some(mut held) = held else { return real() };
    match if flags & SPECIAL == 0 { held.receive_short(into) } else { 0 } {
        0 => receive_first(held, fd, &mut into.clone(), flags, &mut real),
        count => Ok(count),
    }
}

#[inline(never)]
fn receive_first(held: Held, fd: RawFd, into: &mut Sink, flags: i32, real: &mut dyn Real) -> Result<usize> {
    if flags & libc::MSG_TRUNC != 0 {
        *into = Sink::discard(into.remaining());
    }
    let mut held = match stream_of(Some(held)) {
        Ok(held) => held,
        Err(handle) => {
            let consumed = |received: Result<usize>| received.ok().filter(|_| flags & MSG_PEEK == 0).unwrap_or(0);
            return direct(handle, real, |held, received| held.stream.count_direct_receive(consumed(received)));
        }
    };
    if flags & libc::MSG_WAITALL == 0 && held.low_water <= 1 {
        match held.receive(into, flags) {
            Err(Errno::AGAIN) if !is_nonblocking(&mut held, flags, Direction::Receive) => {}
            Err(Errno::AGAIN) => return offer::receive_promised(held, into, flags),
            result => return result,
        }
        return receive_rest(held, fd, into, flags, true, real);
    }
    if is_nonblocking(&mut held, flags, Direction::Receive) {
        return match held.receive(into, flags) {
            Err(Errno::AGAIN) => offer::receive_promised(held, into, flags),
            result => result,
        };
    }
    receive_rest(held, fd, into, flags, false, real)
}

#[inline(never)]
fn receive_rest(
    held: Held,
    fd: RawFd,
    into: &mut Sink,
    flags: i32,
    has_tried: bool,
    real: &mut dyn Real,
) -> Result<usize> {
    let mut received = 0;
    match receive_blocking(held, fd, into, flags, has_tried, &mut received) {
        Err(Halt::Restart) if received == 0 => receive(fd, into, flags, real),
        Err(Halt::Failed(error)) if received == 0 => Err(error),
        _ => Ok(received),
    }
}

#[inline]
fn receive_blocking(
    mut held: Held,
    fd: RawFd,
    into: &mut Sink,
    flags: i32,
    has_tried: bool,
    received: &mut usize,
) -> std::result::Result<(), Halt> {
    let target = if flags & libc::MSG_WAITALL != 0 { into.remaining() } else { into.remaining().min(held.low_water) };
    let mut blocked = Blocked::new(&mut held, fd, Direction::Receive);
    // Declared after `blocked`, so that the lock is gone before that is dropped.
    let mut held = if has_tried { blocked.pause(held, false)? } else { held };
    loop {
        if has_tried
            && flags & MSG_PEEK == 0
            && let count @ 1.. = held.receive_short(into)
        {
            *received = count;
            return Ok(());
        }
        let peeks = flags & MSG_PEEK != 0;
        // A peek sees the same bytes again, so only poll can tell it that no more will come.
        let is_last = blocked.waiter.peeks && held.poll(libc::POLLRDHUP) & (libc::POLLRDHUP | POLLERR) != 0;
        match if peeks { held.receive(&mut into.clone(), flags) } else { held.receive(into, flags) } {
            Ok(0) => return Ok(()),
            Ok(count) => {
                *received = if peeks { count } else { *received + count };
                if *received >= target || is_last {
                    return Ok(());
                }
                if !peeks {
                    blocked.waiter.note_progress();
                    continue;
                }
                if !std::mem::replace(&mut blocked.waiter.peeks, true) {
                    continue;
                }
            }
            Err(Errno::AGAIN) => {}
            Err(error) => return Err(fail(&mut held, error, *received)),
        }
        held = blocked.pause(held, *received != 0)?;
    }
}

pub fn shutdown(fd: RawFd, how: i32, real: impl Real) -> Result<usize> {
    let mut held = match stream_of(table::lock(fd)) {
        Ok(held) => aio::finish_writes(held).and_then(Held::claimed).ok_or(Errno::BADF)?,
        Err(handle) => return direct(handle, real, |held, _| held.stream.note_wake()),
    };
    held.log(Level::Call, format_args!("shutdown({fd}, {how})"));
    let connection = &mut *held;
    connection.stream.shutdown(&mut connection.tcp, how).map(|()| 0)
}
