//! splice between a pipe and a connection, through a buffer.
//!
//! Neither side may lose a byte that the other then refuses. So each step looks at the source, gives the target what it
//! takes, and only then consumes that much. A pipe of the library's own stands in for the socket towards the program's
//! pipe, so the kernel still decides when that blocks, ends or raises SIGPIPE.

#![allow(unsafe_code, reason = "receives into uninitialised memory")]

use std::mem::MaybeUninit;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC};
use rustix::fs::{FileType, OFlags};
use rustix::pipe::{self, SpliceFlags};

use super::blocking::{self, keep_error};
use super::own_pipe::{Lease, OwnPipe};
use super::{Real, bounce, escape, receive, send};
use crate::connection::table;
use crate::sys::buffers::{Sink, Source};
use crate::sys::fd::Fd;
use crate::sys::private::is_hidden;
use crate::sys::{Errno, Result, fd, net};
use crate::wire::Reason;

/// Whether `fd` is a pipe that is not open only the `wrong` way.
fn is_pipe(fd: Fd, wrong: OFlags) -> bool {
    rustix::fs::fstat(fd).is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::Fifo)
        && rustix::fs::fcntl_getfl(fd).is_ok_and(|flags| flags & OFlags::RWMODE != wrong)
}

/// splice with no offsets, which a socket and a pipe refuse.
pub fn splice(from: Fd, to: Fd, len: usize, flags: u32, mut real: impl Real) -> Result<usize> {
    if is_hidden(from) || is_hidden(to) {
        return Err(Errno::BADF);
    }
    let is_sending = table::is_tracked(to);
    let (socket, pipe) = if is_sending { (to, from) } else { (from, to) };
    let Some(locked) = table::lock(socket) else { return real() };
    if !locked.is_managed() {
        return blocking::pass_to_kernel(locked, real, |connection, moved| match is_sending {
            true => connection.count_direct_send(moved, len),
            false => connection.count_direct_receive(moved.unwrap_or(0)),
        });
    }
    drop(locked);
    // The kernel moves nothing in any other case.
    let is_valid = len != 0 && is_pipe(pipe, if is_sending { OFlags::WRONLY } else { OFlags::RDONLY });
    let Some(flags) = SpliceFlags::from_bits(flags).filter(|flags| is_valid && flags.bits() < 16) else {
        return real();
    };
    let Ok(Lease(Some(own))) = &Lease::take() else {
        return escape::after_escape([socket], Reason::NoResources, real);
    };
    bounce::with_buffer(len, |buffer| {
        let (mut moved, most) = (0, buffer.len().min(own.capacity));
        loop {
            let mut step =
                Step { socket, pipe, own, buffer: &mut buffer[..most.min(len - moved)], flags, is_first: moved == 0 };
            match if is_sending { step.send() } else { step.receive() } {
                Ok((count, is_whole)) if is_whole && count != 0 && moved + count < len => moved += count,
                Ok((count, _)) => return Ok(moved + count),
                Err(error) if moved == 0 => return Err(error),
                Err(_) => return Ok(moved),
            }
        }
    })
}

struct Step<'a> {
    socket: Fd,
    pipe: Fd,
    own: &'a OwnPipe,
    buffer: &'a mut [MaybeUninit<u8>],
    flags: SpliceFlags,
    /// Only the first step waits for the source.
    is_first: bool,
}

/// Each gives the count that it has moved, and whether the target has taken all that it was given.
impl Step<'_> {
    fn pipe_flags(&self) -> SpliceFlags {
        if self.is_first { self.flags } else { self.flags | SpliceFlags::NONBLOCK }
    }

    fn keep(&self, error: &Errno) {
        if !self.is_first {
            keep_error(self.socket, *error);
        }
    }

    fn send(&mut self) -> Result<(usize, bool)> {
        let count = pipe::tee(self.pipe, self.own.ends[1].get(), self.buffer.len(), self.pipe_flags())?;
        if count == 0 {
            return Ok((0, false));
        }
        let (socket, bytes) = (self.socket, self.own.empty(self.buffer, count)?);
        let sent = send(socket, &Source::new(bytes), 0, || fd::write(socket, bytes));
        let sent = sent.inspect_err(|error| self.keep(error))?;
        let _ = fd::read_fresh(self.pipe, &mut self.buffer[..sent]);
        Ok((sent, sent == count))
    }

    fn receive(&mut self) -> Result<(usize, bool)> {
        let (socket, start) = (self.socket, self.buffer.as_mut_ptr().cast());
        let take = |len, flags| {
            // SAFETY: the buffer has room for `len` bytes.
            unsafe {
                receive(socket, &mut Sink::from_raw(start, len), flags, || {
                    net::receive_as_asked(socket, start, len, flags)
                })
            }
        };
        let count = take(self.buffer.len(), MSG_PEEK | if self.is_first { 0 } else { MSG_DONTWAIT });
        let count @ 1.. = count.inspect_err(|error| self.keep(error))? else { return Ok((0, false)) };
        // SAFETY: the peek has filled that much.
        let held = fd::write(self.own.ends[1].get(), unsafe { std::slice::from_raw_parts(start, count) })?;
        let moved = pipe::splice(self.own.ends[0].get(), None, self.pipe, None, held, self.pipe_flags());
        let mut left = moved.unwrap_or(0);
        while left != 0
            && let Ok(dropped @ 1..) = take(left, MSG_TRUNC | MSG_DONTWAIT)
        {
            left -= dropped;
        }
        let _ = self.own.empty(self.buffer, held - moved.unwrap_or(0));
        Ok((moved?, moved == Ok(count)))
    }
}
