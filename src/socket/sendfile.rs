//! sendfile, through a buffer. A file's own pages cannot be lent: they do not register everywhere, and can vanish.
//!
//! Each step reads about as much as the socket has room for. What that refuses is read again, so a call that waits holds
//! no buffer.

#![allow(unsafe_code, reason = "reads and writes the program's offset")]

use std::mem::MaybeUninit;

use rustix::fs::SeekFrom;

use super::blocking::{self, Transfer};
use super::file_call::FileCall;
use super::send::SendCall;
use super::{Real, bounce, escape};
use crate::connection::{Connection, Direction, table};
use crate::lane::ShortWrite;
use crate::readiness::Try;
use crate::stream::{Attempt, Stop, Wait};
use crate::sys::buffers::Source;
use crate::sys::fd::Fd;
use crate::sys::private::is_hidden;
use crate::sys::thread::Thread;
use crate::sys::{Errno, Result, fault, fd};
use crate::wire::Reason;

/// What a step reads at least, and at most unless it goes by zero copy.
const SMALLEST_CHUNK: usize = 16 << 10;
const LARGEST_CHUNK: usize = 128 << 10;
/// The kernel moves at most this much in one call.
const MOST: usize = 0x7fff_f000;

/// # Safety
/// `offset` is null, or given for the call to write to.
pub unsafe fn sendfile(socket: Fd, file: Fd, offset: *mut i64, count: usize, mut real: impl Real) -> Result<usize> {
    if is_hidden(file) {
        return Err(Errno::BADF);
    }
    escape::escape(file, Reason::Splice);
    while let Some(locked) = table::lock(socket).filter(|_| count != 0) {
        if !locked.state.is_managed() {
            return blocking::pass_to_kernel(locked, real, |connection, sent| {
                connection.io.count_direct_send(sent, count)
            });
        }
        let mut is_unreadable = false;
        let result = FileCall::run(locked, [socket, file], Direction::Send, |call| {
            // SAFETY: the offset is the call's own, and is used only once it has been found writable.
            let offset = unsafe {
                let is_good = if offset.is_null() { Ok(()) } else { fault::check_writable(offset, 1) };
                is_good.map(|()| offset.as_mut())?
            };
            is_unreadable = !copy(call, file, offset, count.min(MOST))?;
            Ok(())
        });
        match result {
            // The kernel may manage what pread cannot, as with O_DIRECT.
            Some(Ok(0)) if is_unreadable => {
                escape::pin(socket, Reason::Splice);
                let sent = real();
                if let Some(locked) = table::lock(socket).filter(|locked| !locked.state.needs_stream()) {
                    locked.update(|connection| connection.io.count_direct_send(sent, count));
                }
                return sent;
            }
            Some(result) => return result,
            None => {}
        }
    }
    real()
}

/// Where the call reads next. The program's own offset follows at each step, since a signal handler may jump away.
struct Position<'a> {
    /// The file's number, when the connection was last locked.
    file: Fd,
    next: u64,
    /// Without one, the file's position is meant.
    offset: Option<&'a mut i64>,
}

impl Position<'_> {
    fn advance(&mut self, count: usize) {
        self.next += count as u64;
        match &mut self.offset {
            Some(offset) => **offset = self.next as i64,
            None if count == 0 => {}
            None => drop(rustix::fs::seek(self.file, SeekFrom::Start(self.next))),
        }
    }
}

/// How a step has ended.
enum Step {
    GoesOn,
    Refused,
    AtEnd,
    Unreadable,
}

/// Returns whether the file could be read.
fn copy(call: &mut FileCall, file: Fd, offset: Option<&mut i64>, count: usize) -> Result<bool> {
    let start = offset.as_deref().map_or_else(|| rustix::fs::tell(file), |&offset| Ok(offset as u64));
    let mut position = match start {
        Ok(next) => Position { file, next, offset },
        Err(rustix::io::Errno::BADF) => return Err(Errno::BADF),
        Err(_) => return Ok(false),
    };
    while call.moved() < count {
        let len = match count - call.moved() {
            left @ ..=SMALLEST_CHUNK => left,
            left => call.step(|connection: &mut Connection, _| Ok(chunk(connection, left)))?,
        };
        match bounce::with_buffer(len, |buffer| step(call, &mut position, buffer))? {
            Step::GoesOn => {}
            Step::Refused => call.await_room()?,
            Step::AtEnd => break,
            Step::Unreadable => return Ok(false),
        }
    }
    Ok(true)
}

/// How many of the next `left` bytes to read.
fn chunk(connection: &mut Connection, left: usize) -> usize {
    let offer = left.min(bounce::LARGEST);
    if connection.io.would_offer(offer) {
        return offer;
    }
    connection.io.room_on_lane().unwrap_or(LARGEST_CHUNK).clamp(SMALLEST_CHUNK, LARGEST_CHUNK).min(left)
}

fn step(call: &mut FileCall, position: &mut Position, buffer: &mut [MaybeUninit<u8>]) -> Result<Step> {
    // A read may take long, so it is made with the connection unlocked. It counts if the file has kept its number.
    let read = fd::read_fresh_at(position.file, buffer, position.next);
    let start = position.next;
    let mut send = None;
    let step = call.step(|connection: &mut Connection, file: Fd| {
        let has_new_number = std::mem::replace(&mut position.file, file) != file;
        let send = match (&mut send, read) {
            (Some(send), _) => send,
            _ if has_new_number => return Ok(Step::GoesOn),
            (_, Ok([])) => return Ok(Step::AtEnd),
            (_, Ok(bytes)) if send_short(connection, bytes) => {
                position.advance(bytes.len());
                return Ok(Step::GoesOn);
            }
            (send, Ok(bytes)) => send.insert(SendCall::new(Source::new(bytes), 0)),
            (_, Err(Errno::BADF)) => return Err(Errno::BADF.into()),
            (_, Err(_)) => return Ok(Step::Unreadable),
        };
        let before = send.moved();
        let outcome = send_without_waiting(connection, send);
        position.advance(send.moved() - before);
        outcome
    });
    call.count((position.next - start) as usize);
    step
}

/// Sends what fits. The only wait that it asks for is for a buffer that is lent to the lane.
fn send_without_waiting(connection: &mut Connection, send: &mut SendCall) -> Attempt<Step> {
    loop {
        let mut this_try = Try { is_signalled: Thread::current().has_deferred_signals(), has_moved: false };
        match send.attempt(connection, &mut this_try) {
            Ok(()) => return Ok(Step::GoesOn),
            Err(Stop::Wait(wait)) if wait.is_loan() => return Err(wait.into()),
            Err(Stop::Wait(Wait::Nothing)) if connection.state.is_connected() => {}
            Err(Stop::Wait(_)) => return Ok(Step::Refused),
            Err(Stop::Error(error)) if send.moved() == 0 || error == Errno::AGAIN => return Err(error.into()),
            Err(Stop::Error(error)) => {
                connection.io.keep_error(error);
                return Ok(Step::AtEnd);
            }
        }
    }
}

/// Sends all of a short message in the fewest steps, or does nothing. Returns whether it has.
fn send_short(connection: &mut Connection, bytes: &[u8]) -> bool {
    let write = connection.io.send_short(&Source::new(bytes));
    if write == ShortWrite::Last {
        connection.io.advance();
    }
    write != ShortWrite::NotTried
}
