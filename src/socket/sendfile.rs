//! sendfile, through a buffer. A file's own pages cannot be lent: they do not register everywhere, and can vanish.

#![allow(unsafe_code, reason = "reads and writes the program's offset")]

use std::mem::MaybeUninit;

use super::blocking::keep_error;
use super::{Real, bounce, escape, send};
use crate::connection::{Locked, table};
use crate::readiness::concerns;
use crate::sys::buffers::Source;
use crate::sys::fd::Fd;
use crate::sys::{Errno, Result, fault, fd};
use crate::wire::Reason;

const CHUNK: usize = 128 << 10;
const ZCOPY_CHUNK: usize = bounce::LARGEST;
/// The kernel moves at most this much in one call.
const MOST: usize = 0x7fff_f000;

/// # Safety
/// `offset` is null, or given for the call to write to.
pub unsafe fn sendfile(socket: Fd, file: Fd, offset: *mut i64, count: usize, mut real: impl Real) -> Result<usize> {
    escape::escape(file, Reason::Splice);
    if concerns(socket) && count != 0 {
        // SAFETY: the offset is the call's own, and is used only once it has been found writable.
        let offset = unsafe {
            if offset.is_null() { None } else { fault::check_writable(offset, 1).map(|()| offset.as_mut())? }
        };
        let start = match &offset {
            Some(offset) => u64::try_from(**offset).map_err(|_| Errno::INVAL),
            None => rustix::fs::tell(file).map_err(Errno::from),
        };
        let copy = |start| bounce::with_buffer(count, |buffer| copy(socket, file, start, count.min(MOST), buffer));
        match start.map_err(Failure::File).and_then(|start| Ok((start, copy(start)?))) {
            Ok((start, sent)) => {
                let end = (start + sent as u64) as i64;
                match offset {
                    Some(offset) => *offset = end,
                    None => drop(rustix::fs::seek(file, rustix::fs::SeekFrom::Start(end as u64))),
                }
                return Ok(sent);
            }
            Err(Failure::Socket(error) | Failure::File(error @ Errno::BADF)) => return Err(error),
            // The kernel may manage what pread cannot, as with O_DIRECT.
            Err(Failure::File(_)) => escape::pin(socket, Reason::Splice),
        }
    }
    let sent = real();
    if let Some(locked) = table::lock(socket).filter(|locked| !locked.needs_stream()) {
        locked.update(|connection| connection.count_direct_send(sent, count));
    }
    sent
}

enum Failure {
    File(Errno),
    Socket(Errno),
}

fn copy(socket: Fd, file: Fd, start: u64, count: usize, buffer: &mut [MaybeUninit<u8>]) -> Result<usize, Failure> {
    let mut sent = 0;
    while sent < count {
        let is_for_zcopy = |locked: Locked| locked.update(|connection| connection.would_offer(ZCOPY_CHUNK));
        let chunk =
            if count - sent > CHUNK && table::lock(socket).is_some_and(is_for_zcopy) { ZCOPY_CHUNK } else { CHUNK };
        let wanted = chunk.min(count - sent).min(buffer.len());
        let step = fd::read_fresh_at(file, &mut buffer[..wanted], start + sent as u64).map_err(Failure::File).and_then(
            |bytes| {
                let taken = send(socket, &Source::new(bytes), 0, || fd::write(socket, bytes));
                Ok((taken.map_err(Failure::Socket)?, bytes.len()))
            },
        );
        match step {
            Ok((taken, read)) => {
                sent += taken;
                if taken < read || read == 0 {
                    break;
                }
            }
            Err(failure) if sent == 0 => return Err(failure),
            Err(Failure::File(_)) => break,
            Err(Failure::Socket(error)) => {
                keep_error(socket, error);
                break;
            }
        }
    }
    Ok(sent)
}
