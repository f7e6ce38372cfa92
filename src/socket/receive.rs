//! The recv family.

#![allow(unsafe_code, reason = "lends the program's buffer")]

use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};

use super::Real;
use super::blocking::{self, Transfer};
use crate::connection::{Connection, Direction, Io, Locked, table};
use crate::lane::{Caller, ShortRead};
use crate::readiness::{Try, spin_until};
use crate::stream::{Attempt, Receiver, Stop, Wait};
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
    fn gives_up(&mut self, io: &mut Io) -> bool {
        *self.caller.get_or_insert_with(|| blocking::caller(io, self.flags, Direction::Receive)) == Caller::NonBlocking
    }

    /// Takes `count` bytes, and says what to wait for if they are too few.
    fn take(&mut self, io: &mut Io, count: usize, is_last: bool) -> Attempt<()> {
        let is_peek = self.flags & MSG_PEEK != 0;
        let before = self.received;
        self.received = if is_peek { count } else { before + count };
        let room = self.into.remaining() + if is_peek { 0 } else { before };
        let target = if self.flags & MSG_WAITALL != 0 { room } else { room.min(io.options.low_water()) };
        if self.received >= target || is_last || self.gives_up(io) {
            return Ok(());
        } else if !is_peek {
            self.into.advance(count);
        }
        Err(if is_peek && before != 0 { Wait::MoreData } else { Wait::Nothing }.into())
    }
}

impl Transfer for ReceiveCall<'_> {
    const DIRECTION: Direction = Direction::Receive;

    #[inline]
    fn attempt(&mut self, connection: &mut Connection, this_try: &mut Try) -> Attempt<()> {
        let io = &mut connection.io;
        if self.caller.is_some()
            && self.flags & SPECIAL == 0
            && !self.receiver.has_begun()
            && let ShortRead { count: count @ 1.., pause_until, is_last } = io.receive_short(&mut self.into)
        {
            if is_last {
                io.advance();
            }
            self.received += count;
            self.pause_until = pause_until;
            return Ok(());
        }
        // A peek sees the same bytes again, so only poll can tell it that no more will come.
        let peeks_again = self.flags & MSG_PEEK != 0 && self.received != 0;
        let is_last = peeks_again && io.poll(Events::RDHUP).intersects(Events::RDHUP | Events::ERR);
        if !connection.state.is_connected() {
            self.receiver.cancel(Instant::now());
        }
        // SAFETY: the call does not end while the buffer is lent, and the waiter keeps signal handlers away.
        match unsafe { io.try_receive(&mut self.receiver, &self.into, (self.flags, Caller::Blocking)) } {
            Ok(0) => Ok(()),
            Ok(count) => {
                this_try.has_moved = self.flags & MSG_PEEK == 0;
                self.take(io, count, is_last)
            }
            Err(Stop::Error(Errno::CANCELED)) => Err(Errno::BADF.into()),
            Err(Stop::NO_DATA) if self.gives_up(io) => Err(io.give_up_receiving(&self.receiver)),
            Err(Stop::Wait(Wait::Transfer(_))) if self.gives_up(io) => {
                Err(self.receiver.hurry(&io.stream, Instant::now()).into())
            }
            Err(stop) => Err(stop),
        }
    }

    #[inline]
    fn listens(&mut self, locked: &mut Locked) -> bool {
        self.flags & (SPECIAL | MSG_DONTWAIT) == 0
            && self.into.remaining() != 0
            && locked.io.options.blocking.last_wait_limit(Direction::Receive) != Some(Duration::ZERO)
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
    if !locked.state.is_managed() {
        let consumed = |received: Result<usize>| received.ok().filter(|_| flags & MSG_PEEK == 0).unwrap_or(0);
        return blocking::pass_to_kernel(locked, real, |connection, received| {
            connection.io.stream.count_direct(0, consumed(received))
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
