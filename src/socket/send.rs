//! The send family, and shutdown.

#![allow(unsafe_code, reason = "lends the program's buffer")]

use log::Level;

use super::blocking::{self, Transfer};
use super::{Real, backlog, escape};
use crate::connection::{Connection, Direction, Io, Locked, table};
use crate::durations;
use crate::lane::{Caller, ShortWrite};
use crate::readiness::Try;
use crate::stream::{Attempt, Sender, Stop, Wait};
use crate::sys::buffers::Source;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::sys::{Errno, Result, signal, thread};
use crate::wire::Reason;

pub(super) struct SendCall<'a> {
    from: Source<'a>,
    flags: i32,
    sender: Sender,
    sent: usize,
    /// Found out at first need, since that may take a system call.
    caller: Option<Caller>,
    /// Whether the last try found the socket full.
    is_blocked: bool,
}

impl<'a> SendCall<'a> {
    #[inline]
    pub fn new(from: Source<'a>, flags: i32) -> Self {
        Self { from, flags, sender: Sender::default(), sent: 0, caller: None, is_blocked: false }
    }

    fn caller(&mut self, io: &mut Io) -> Caller {
        *self.caller.get_or_insert_with(|| blocking::caller(io, self.flags, Direction::Send))
    }
}

impl Transfer for SendCall<'_> {
    const DIRECTION: Direction = Direction::Send;

    #[inline]
    fn attempt(&mut self, connection: &mut Connection, this_try: &mut Try) -> Attempt<()> {
        let io = &mut connection.io;
        // The kernel wakes a blocked sender only when the socket is writable, and not for the first bit of room.
        if self.is_blocked && io.stream.delegated().contains(Events::OUT) && io.poll(Events::OUT).is_empty() {
            return Err(Stop::NO_ROOM);
        }
        if this_try.is_signalled {
            self.sender.cut_short();
        }
        if self.caller.is_none()
            && io.options.send_terms(0, Caller::Blocking).may_offer(&io.stream, self.from.remaining())
        {
            // An offer waits for the peer by itself, so a guess at the socket's mode will not do.
            let gives_up =
                self.flags & libc::MSG_DONTWAIT != 0 || io.options.blocking.never_waits(io.fd(), Direction::Send);
            self.caller = Some(if gives_up { Caller::NonBlocking } else { Caller::Blocking });
        }
        // After a close, all that is left to do is to take a loan back.
        let writes = connection.state.is_connected().then(|| self.from.clone()).into_iter();
        let terms = io.options.send_terms(self.flags, self.caller.unwrap_or_default());
        // SAFETY: the call does not end while the buffer is lent, and the waiter keeps signal handlers away.
        let (count, outcome) = unsafe { io.try_send(&mut self.sender, writes, terms) };
        self.from.advance(count);
        self.sent += count;
        this_try.has_moved = count != 0;
        self.is_blocked = outcome == Err(Stop::NO_ROOM);
        match outcome {
            Err(Stop::Error(_)) => outcome,
            Err(Stop::Wait(wait)) if wait.is_loan() => outcome,
            _ if self.from.remaining() == 0 || (this_try.is_signalled && self.sent != 0) => Ok(()),
            Err(_) if self.caller(io) == Caller::NonBlocking => Err(Errno::AGAIN.into()),
            Err(_) => outcome,
            Ok(()) => Err(Wait::Nothing.into()),
        }
    }

    fn moved(&self) -> usize {
        self.sent
    }

    fn is_lending(&self) -> bool {
        self.sender.lent().is_some()
    }
}

/// Sends all of `from`, or as much as the socket's mode and `flags` allow.
#[inline(always)]
pub fn send(fd: Fd, from: &Source, flags: i32, mut real: impl Real) -> Result<usize> {
    thread::cancellation_point();
    if flags & (libc::MSG_OOB | libc::MSG_FASTOPEN | libc::MSG_ZEROCOPY) != 0 {
        leave_for_flags(fd, flags);
    }
    let Some(mut locked) = table::lock(fd) else { return real() };
    match locked.send_short(from) {
        ShortWrite::Done => {}
        ShortWrite::Last => leave_lane(locked),
        // Both are moved here, so that the short cut need not lay them out in memory.
        ShortWrite::NotTried => return send_locked(locked, fd, &from.clone(), flags, &mut { real }),
    }
    Ok(from.remaining())
}

#[cold]
fn leave_for_flags(fd: Fd, flags: i32) {
    match flags {
        _ if flags & libc::MSG_OOB != 0 => escape::pin(fd, Reason::UrgentData),
        _ if flags & libc::MSG_FASTOPEN != 0 => escape::pin_for(fd, "MSG_FASTOPEN"),
        _ => escape::pin_for(fd, "MSG_ZEROCOPY"),
    }
}

#[cold]
#[inline(never)]
fn leave_lane(locked: Locked) {
    locked.update(|connection| connection.io.advance());
}

#[inline(never)]
pub(super) fn send_locked(locked: Locked, fd: Fd, from: &Source, flags: i32, real: &mut dyn Real) -> Result<usize> {
    if !locked.state.is_managed() {
        return blocking::pass_to_kernel(locked, real, |connection, sent| {
            connection.io.count_direct_send(sent, from.remaining())
        });
    }
    let mut call = SendCall::new(from.clone(), flags);
    let Some(result) = blocking::complete(locked, fd, &mut call) else { return send(fd, from, flags, real) };
    if result == Err(Errno::PIPE) && flags & libc::MSG_NOSIGNAL == 0 {
        signal::raise(libc::SIGPIPE);
    }
    result
}

pub fn shutdown(fd: Fd, how: i32, mut real: impl Real) -> Result<usize> {
    let Some(locked) = table::lock(fd) else { return real() };
    if !locked.state.is_managed() {
        return blocking::pass_to_kernel(locked, real, |connection, _| connection.io.stream.accounts.note_wake());
    }
    locked.journal.log(Level::Trace, format_args!("shutdown({fd}, {how})"));
    let shut = |connection: &mut Connection| {
        connection.state.is_connected().then(|| connection.io.stream.shutdown(&mut connection.io.tcp, how))
    };
    let handle = locked.handle();
    backlog::finish_writes(locked).and_then(|locked| locked.claim(shut)?).unwrap_or(Err(Errno::BADF))?;
    if let Some(locked) =
        handle.lock().filter(|locked| locked.io.stream.output.owes_fin()).and_then(backlog::await_reader)
    {
        locked.update(|connection| {
            if connection.is_ours() {
                connection.io.advance();
            }
            if connection.io.stream.output.is_leaving_for_fin() {
                backlog::note_owed_fin();
            }
        });
        // If this process were killed now, another holder would keep the socket open with no FIN.
        if let Some(locked) = handle.lock().filter(|locked| locked.ownership.is_shared()) {
            backlog::await_fin(locked, Instant::now() + durations::RESEND_WAIT);
        }
    }
    Ok(0)
}
