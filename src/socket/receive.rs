//! The recv family.

#![allow(unsafe_code, reason = "lends the program's buffer")]

use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};

use super::Real;
use super::blocking::{self, Transfer};
use crate::connection::{Connection, Direction, Locked, table};
use crate::lane::{Caller, ShortRead};
use crate::readiness::spin_until;
use crate::stream::{Progress, Receiver, Wait};
use crate::sys::buffers::Sink;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::sys::{Errno, Result, thread};

/// With any of these flags a call takes no short cut.
const SPECIAL: i32 = MSG_PEEK | MSG_TRUNC | MSG_WAITALL;

struct ReceiveCall<'a> {
    into: Sink<'a>,
    flags: i32,
    receiver: Receiver,
    received: usize,
    /// Found out when a try first gives too little, since that may take a system call.
    caller: Option<Caller>,
    /// As in [`ShortRead`].
    pause_until: Instant,
}

impl ReceiveCall<'_> {
    fn gives_up(&mut self, connection: &mut Connection) -> bool {
        *self.caller.get_or_insert_with(|| blocking::caller(connection, self.flags, Direction::Receive))
            == Caller::NonBlocking
    }

    /// Takes `count` bytes, and says what to do for more if they are too few.
    fn take(&mut self, connection: &mut Connection, count: usize, is_last: bool) -> Option<Progress> {
        let (is_peek, before) = (self.flags & MSG_PEEK != 0, self.received);
        self.received = if is_peek { count } else { before + count };
        let room = self.into.remaining() + if is_peek { 0 } else { before };
        let target = if self.flags & MSG_WAITALL != 0 { room } else { room.min(connection.options().low_water()) };
        if self.received >= target || is_last || self.gives_up(connection) {
            None
        } else if is_peek {
            Some(Progress { count: 0, wait: (before != 0).then_some(Wait::MoreData) })
        } else {
            self.into.advance(count);
            Some(Progress::moved(count))
        }
    }
}

impl Transfer for ReceiveCall<'_> {
    const DIRECTION: Direction = Direction::Receive;

    #[inline]
    fn attempt(&mut self, connection: &mut Connection, _: bool) -> Result<Option<Progress>> {
        if self.caller.is_some()
            && self.flags & SPECIAL == 0
            && !self.receiver.has_begun()
            && let ShortRead { count: count @ 1.., pause_until, .. } = connection.receive_short(&mut self.into)
        {
            self.received += count;
            self.pause_until = pause_until;
            return Ok(None);
        }
        // A peek sees the same bytes again, so only poll can tell it that no more will come.
        let peeks_again = self.flags & MSG_PEEK != 0 && self.received != 0;
        let is_last = peeks_again && connection.poll(Events::RDHUP).intersects(Events::RDHUP | Events::ERR);
        if !connection.is_connected() {
            self.receiver.cancel(Instant::now());
        }
        // SAFETY: the call does not end while the buffer is lent, and the waiter keeps signal handlers away.
        let progress = unsafe { connection.try_receive(&mut self.receiver, &self.into, self.flags, Caller::Blocking) };
        match progress.map_err(|error| if error == Errno::CANCELED { Errno::BADF } else { error })? {
            Progress { count: 0, wait: None } => Ok(None),
            Progress { count, wait: None } => Ok(self.take(connection, count, is_last)),
            Progress { wait: Some(Wait::Ready(_)), .. } if self.gives_up(connection) => {
                connection.promised_wait(&self.receiver).map(|wait| Some(Progress::waiting(wait))).ok_or(Errno::AGAIN)
            }
            Progress { wait: Some(Wait::Transfer(_)), .. } if self.gives_up(connection) => {
                Ok(Some(Progress::waiting(connection.hurry(&mut self.receiver))))
            }
            waiting => Ok(Some(waiting)),
        }
    }

    #[inline]
    fn listens(&mut self, locked: &mut Locked) -> bool {
        self.flags & (SPECIAL | MSG_DONTWAIT) == 0
            && self.into.remaining() != 0
            && locked.last_wait_limit(Direction::Receive) != Some(Duration::ZERO)
            && locked.is_silent()
    }

    #[inline]
    fn finish_short(&mut self, locked: &mut Locked) -> bool {
        ShortRead { count: self.received, pause_until: self.pause_until, .. } = locked.receive_short(&mut self.into);
        self.received != 0
    }

    fn moved(&self) -> usize {
        self.received
    }

    fn is_lending(&self) -> bool {
        self.receiver.has_begun()
    }
}

/// Fills `into` as far as the socket's mode and `flags` ask.
#[inline(always)]
pub fn receive(fd: Fd, into: &mut Sink, flags: i32, mut real: impl Real) -> Result<usize> {
    thread::cancellation_point();
    let locked = if flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) == 0 { table::lock(fd) } else { None };
    let Some(mut locked) = locked else { return real() };
    let read = if flags & SPECIAL == 0 { locked.receive_short(into) } else { ShortRead::default() };
    if read.count == 0 {
        // Both are moved here, so that the short cut need not lay them out in memory.
        return receive_locked(locked, fd, &mut into.reborrow(), flags, &mut { real });
    }
    drop(locked);
    spin_until(read.pause_until);
    Ok(read.count)
}

#[inline(never)]
pub(super) fn receive_locked(
    locked: Locked,
    fd: Fd,
    into: &mut Sink,
    flags: i32,
    real: &mut dyn Real,
) -> Result<usize> {
    if !locked.is_managed() {
        let consumed = |received: Result<usize>| received.ok().filter(|_| flags & MSG_PEEK == 0).unwrap_or(0);
        return blocking::pass_to_kernel(locked, real, |connection, received| {
            connection.count_direct_receive(consumed(received))
        });
    }
    let mut call = ReceiveCall {
        into: if flags & MSG_TRUNC != 0 { Sink::discard(into.remaining()) } else { into.reborrow() },
        flags,
        receiver: Receiver::default(),
        received: 0,
        caller: None,
        pause_until: Instant::default(),
    };
    let result = blocking::complete(locked, fd, &mut call);
    spin_until(call.pause_until);
    result.unwrap_or_else(|| receive(fd, into, flags, real))
}

/// As [`receive`]. If the library has served the call, it lets `fill_in` say that TCP gives no address.
#[inline]
pub fn receive_from(
    fd: Fd,
    into: &mut Sink,
    flags: i32,
    mut real: impl Real,
    fill_in: impl FnOnce() -> Result<()>,
) -> Result<usize> {
    let mut is_by_kernel = false;
    let count = receive(fd, into, flags, || {
        is_by_kernel = true;
        real()
    })?;
    if !is_by_kernel {
        fill_in()?;
    }
    Ok(count)
}
