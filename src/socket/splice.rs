//! splice between a pipe and a connection. On shm the kernel copies straight to or from the ring, and otherwise a
//! buffer serves.
//!
//! Each step is made with the connection locked, and holds no byte afterwards. So each byte moves once, whoever else uses
//! the socket or the pipe. A socket can be peeked at, so a step from one consumes what the pipe has taken. A pipe may have
//! readers in any process, so a step from one takes only what the socket is sure to have room for.

#![allow(unsafe_code, reason = "receives into uninitialised memory")]

use std::mem::MaybeUninit;

use rustix::fs::OFlags;
use rustix::pipe::{self, SpliceFlags};

use super::blocking;
use super::file_call::FileCall;
use super::own_pipe::{self, OwnPipe};
use super::{Real, bounce, escape};
use crate::connection::{Connection, Direction, table};
use crate::durations;
use crate::lane::Caller;
use crate::stream::{Attempt, Receiver, Stop, Wait};
use crate::sys::buffers::Sink;
use crate::sys::clock::Instant;
use crate::sys::fd::{self, Fd};
use crate::sys::poll::{self, Events};
use crate::sys::private::is_hidden;
use crate::sys::{Errno, Result, signal, thread};
use crate::wire::Reason;

/// splice with no offsets, which a socket and a pipe refuse.
pub fn splice(from: Fd, to: Fd, len: usize, flags: u32, mut real: impl Real) -> Result<usize> {
    loop {
        thread::cancellation_point();
        if is_hidden(from) || is_hidden(to) {
            return Err(Errno::BADF);
        }
        let (direction, socket, pipe) =
            if table::is_tracked(to) { (Direction::Send, to, from) } else { (Direction::Receive, from, to) };
        let Some(locked) = table::lock(socket) else { return real() };
        if !locked.state.is_managed() {
            return blocking::pass_to_kernel(locked, real, |connection, moved| match direction {
                Direction::Send => connection.io.count_direct_send(moved, len),
                Direction::Receive => connection.io.stream.count_direct(0, moved.unwrap_or(0)),
            });
        }
        let result = FileCall::run(locked, [socket, pipe], direction, |call| {
            Splice::new(direction, pipe, len, flags).ok_or(Errno::INVAL)?.run(call, socket, pipe)
        });
        match result {
            // The kernel moves nothing either, and knows which error comes first.
            Some(Err(Errno::INVAL)) => return real(),
            Some(Err(Errno::MFILE)) => return escape::after_escape([socket], Reason::NoResources, real),
            Some(result) => return result,
            None => {}
        }
    }
}

struct Splice {
    direction: Direction,
    len: usize,
    waits_for_pipe: bool,
    receiver: Receiver,
    /// Bytes from the pipe that the socket has refused for lack of memory, and the count of the step that took them.
    owed: Option<(Vec<u8>, usize)>,
}

/// How a step has ended.
enum Step {
    Moved(usize),
    /// It has moved these, and the call is over.
    Last(usize),
    NeedsPipe,
    NeedsSocket,
    LeftToKernel,
}

impl Splice {
    /// `None` if the kernel would refuse the call, or do nothing.
    fn new(direction: Direction, pipe: Fd, len: usize, flags: u32) -> Option<Self> {
        let flags = SpliceFlags::from_bits(flags).filter(|flags| len != 0 && flags.bits() < 16)?;
        let wrong_way = if direction == Direction::Send { OFlags::WRONLY } else { OFlags::RDONLY };
        let mode = rustix::fs::fcntl_getfl(pipe).ok().filter(|&mode| mode & OFlags::RWMODE != wrong_way)?;
        let waits_for_pipe = !flags.contains(SpliceFlags::NONBLOCK) && !mode.contains(OFlags::NONBLOCK);
        let splice = Self { direction, len, waits_for_pipe, receiver: Receiver::default(), owed: None };
        pass_pipe_lock(pipe).then_some(splice)
    }

    fn run(&mut self, call: &mut FileCall, socket: Fd, given_pipe: Fd) -> Result<()> {
        let mut pipe = given_pipe;
        let is_sending = self.direction == Direction::Send;
        loop {
            let is_first = call.moved() == 0;
            let wanted = (self.len - call.moved()).min(own_pipe::CAPACITY);
            let step = call.step(|connection: &mut Connection, now: Fd| {
                pipe = now;
                if let Some((bytes, count)) = self.owed.take() {
                    return self.deliver(connection, &bytes, count);
                }
                // The program's own call can take over only while its numbers mean what they did.
                let can_start_over = pipe == given_pipe && connection.descriptors.contains(socket);
                let step = match self.direction {
                    _ if pipe.is_none() => Err(Errno::BADF.into()),
                    // Other readers no longer take the connection's lock.
                    Direction::Receive if can_start_over && !connection.state.is_managed() => Ok(Step::LeftToKernel),
                    // Nor do readers in other processes.
                    Direction::Receive
                        if can_start_over && connection.ownership.exclude_others(&mut connection.io).is_err() =>
                    {
                        connection.io.pin(Reason::Shared);
                        Ok(Step::Moved(0))
                    }
                    Direction::Send => self.send(connection, pipe, wanted),
                    Direction::Receive => self.receive(connection, pipe, wanted, is_first).map_err(Stop::Error),
                };
                step.map_err(
                    |stop| if stop == Errno::MFILE.into() && !can_start_over { Errno::BADF.into() } else { stop },
                )
            })?;
            match step {
                Step::Moved(count) if call.moved() + count < self.len => call.count(count),
                Step::Moved(count) | Step::Last(count) => {
                    call.count(count);
                    return Ok(());
                }
                Step::LeftToKernel => return Err(Errno::RESTART),
                Step::NeedsSocket if is_sending => call.await_room()?,
                _ if !is_first => return Ok(()),
                Step::NeedsSocket => call.step(|connection: &mut Connection, _| self.await_bytes(connection))?,
                Step::NeedsPipe if !self.waits_for_pipe => return Err(Errno::AGAIN),
                Step::NeedsPipe => call.await_pipe(if is_sending { Events::IN } else { Events::OUT })?,
            }
            pass_pipe_lock(pipe);
        }
    }

    fn send(&mut self, connection: &mut Connection, pipe: Fd, wanted: usize) -> Attempt<Step> {
        // An empty send finds an error while the bytes are still in the pipe.
        let room = match connection.io.send_into_room(&[]).map(|_| connection.io.sure_room()) {
            Ok(room @ 1..) => room,
            refusal => return refused(connection, pipe, refusal.err()).map_err(Stop::Error),
        };
        through_own_pipe(wanted.min(room), |own, buffer| match own.take_from(pipe, buffer.len()) {
            Ok(0) => Ok(Step::Last(0)),
            Ok(count) => match count - connection.io.send_from_pipe(own.reader(), count) {
                0 => Ok(Step::Moved(count)),
                rest => self.deliver(connection, fd::fill_fresh(own.reader(), &mut buffer[..rest])?, count),
            },
            Err(Errno::AGAIN) => Ok(Step::NeedsPipe),
            Err(error) => Err(error.into()),
        })
    }

    /// Sends what is left of `count` bytes from the pipe. They cannot go back, so nothing may end the step before that.
    fn deliver(&mut self, connection: &mut Connection, bytes: &[u8], count: usize) -> Attempt<Step> {
        match connection.io.send_into_room(bytes) {
            Ok(sent) if sent < bytes.len() && connection.state.is_connected() => {
                self.owed = Some((bytes[sent..].to_vec(), count));
                Err(Wait::Transfer(Some(Instant::now() + durations::NAP)).into())
            }
            Ok(_) => Ok(Step::Moved(count)),
            // It counts as having come just after the bytes.
            Err(error) => {
                connection.io.keep_error(error);
                Ok(Step::Last(count))
            }
        }
    }

    fn receive(&mut self, connection: &mut Connection, pipe: Fd, wanted: usize, is_first: bool) -> Result<Step> {
        // The kernel asks the pipe first.
        match poll::now(pipe, Events::OUT) {
            Events::OUT => {}
            events if events.is_empty() || !is_first => return Ok(Step::NeedsPipe),
            _ => {
                signal::raise(libc::SIGPIPE);
                return Err(Errno::PIPE);
            }
        }
        through_own_pipe(wanted, |own, buffer| {
            let held = match connection.io.peek_into_pipe(own.writer(), buffer.len()) {
                0 => match self.peek(connection, buffer)? {
                    None => return Ok(Step::NeedsSocket),
                    Some([]) => return Ok(Step::Last(0)),
                    Some(bytes) => fd::write(own.writer(), bytes)?,
                },
                held => held,
            };
            let moved = match own.pass_to(pipe, held, buffer) {
                Err(Errno::AGAIN) => return Ok(Step::NeedsPipe),
                moved => moved?,
            };
            self.consume(connection, moved);
            Ok(if moved == wanted { Step::Moved(moved) } else { Step::Last(moved) })
        })
    }

    /// Gives `None` if there is nothing yet, and no bytes at the end of the stream.
    fn peek<'a>(
        &mut self,
        connection: &mut Connection,
        into: &'a mut [MaybeUninit<u8>],
    ) -> Result<Option<&'a mut [u8]>> {
        let start = into.as_mut_ptr().cast();
        // SAFETY: a peek lends nothing, and fills as much of the buffer as it counts.
        unsafe {
            let sink = Sink::from_raw(start, into.len());
            match connection.io.try_receive(&mut self.receiver, &sink, (libc::MSG_PEEK, Caller::Blocking)) {
                Ok(count) => Ok(Some(std::slice::from_raw_parts_mut(start, count))),
                Err(Stop::Wait(_)) => Ok(None),
                Err(Stop::Error(error)) => Err(error),
            }
        }
    }

    /// Drops bytes that a peek has just found.
    fn consume(&mut self, connection: &mut Connection, mut count: usize) {
        while count != 0 {
            // SAFETY: a discarding sink has no memory to lend.
            match unsafe { connection.io.try_receive(&mut self.receiver, &Sink::discard(count), (0, Caller::Blocking)) }
            {
                Ok(dropped @ 1..) => count -= dropped,
                Ok(_) => return,
                // A socket that is being released hides what its peer is about to resend.
                Err(Stop::Wait(_)) => return connection.io.stream.skip_peeked(&mut connection.io.tcp, count),
                Err(Stop::Error(error)) => return connection.io.keep_error(error),
            }
        }
    }

    /// Waits until a peek has something to say, if the socket's mode allows.
    fn await_bytes(&mut self, connection: &mut Connection) -> Attempt<()> {
        // poll heeds SO_RCVLOWAT, but also counts bytes that are only on offer.
        if !connection.io.poll(Events::IN).is_empty() && self.peek(connection, &mut [MaybeUninit::uninit()])?.is_some()
        {
            Ok(())
        } else if blocking::caller(&mut connection.io, 0, Direction::Receive) == Caller::NonBlocking {
            Err(connection.io.give_up_receiving(&self.receiver))
        } else {
            Err(Stop::NO_DATA)
        }
    }
}

/// Returns whether `fd` is a pipe. Another splice that is blocked in the kernel holds the pipe's lock, so this waits for
/// that before a step would, with the connection locked.
fn pass_pipe_lock(fd: Fd) -> bool {
    !fd.is_none() && pipe::fcntl_getpipe_size(fd).is_ok()
}

/// Gives EMFILE if there is no descriptor for the library's pipe.
fn through_own_pipe<T, E: From<Errno>>(
    len: usize,
    step: impl FnOnce(&OwnPipe, &mut [MaybeUninit<u8>]) -> Result<T, E>,
) -> Result<T, E> {
    OwnPipe::with(|own| bounce::with_buffer(len, |buffer| step(own, buffer))).unwrap_or(Err(Errno::MFILE.into()))
}

/// The socket is full, or has failed. The kernel would find that out only with bytes in the pipe.
fn refused(connection: &mut Connection, pipe: Fd, error: Option<Errno>) -> Result<Step> {
    let events = poll::now(pipe, Events::IN);
    if events.contains(Events::IN) {
        connection.io.note_refusal();
        return error.map_or(Ok(Step::NeedsSocket), Err);
    }
    if let Some(error) = error {
        connection.io.keep_error(error);
    }
    Ok(if events.is_empty() { Step::NeedsPipe } else { Step::Last(0) })
}
