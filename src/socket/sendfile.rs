//! sendfile, through a buffer. A file's own pages cannot be lent: they do not register everywhere, and can vanish.

#![allow(unsafe_code, reason = "keeps an uninitialised buffer between calls")]

use std::alloc::{Layout, alloc, dealloc};
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::AcqRel;

use super::blocking::keep_error;
use super::{Real, escape, send};
use crate::connection::{Locked, table};
use crate::readiness::concerns;
use crate::sys::buffers::Source;
use crate::sys::fd::Fd;
use crate::sys::{Errno, Result, allocator, fd};
use crate::wire::Reason;

const CHUNK: usize = 128 << 10;
const ZCOPY_CHUNK: usize = 1 << 20;
/// Up to this much needs no allocation.
const SMALL: usize = 4 << 10;
/// The kernel moves at most this much in one call.
const MOST: usize = 0x7fff_f000;

/// # Safety
/// `offset` is null or writable.
pub unsafe fn sendfile(socket: Fd, file: Fd, offset: *mut i64, count: usize, mut real: impl Real) -> Result<usize> {
    escape::escape(file, Reason::Splice);
    if concerns(socket) && count != 0 {
        // SAFETY: the caller's promise.
        let offset = unsafe { offset.as_mut() };
        let start = match &offset {
            Some(offset) => u64::try_from(**offset).map_err(|_| Errno::INVAL),
            None => rustix::fs::tell(file).map_err(Errno::from),
        };
        match start.map_err(Failure::File).and_then(|start| Ok((start, copy(socket, file, start, count.min(MOST))?))) {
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

type Block = [MaybeUninit<u8>; ZCOPY_CHUNK];

/// A buffer that is used again, so that its registration is too. Putting it there (`Release`) pairs with taking it.
static SPARE: AtomicPtr<Block> = AtomicPtr::new(null_mut());

struct Bounce(NonNull<Block>);

impl Bounce {
    /// `None` while memory is short.
    fn take() -> Option<Self> {
        // SAFETY: a block is not empty.
        let fresh = || NonNull::new(unsafe { alloc(Layout::new::<Block>()) }.cast());
        NonNull::new(SPARE.swap(null_mut(), AcqRel)).or_else(|| (!allocator::is_starved()).then(fresh)?).map(Self)
    }

    fn bytes(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the block is this buffer's alone, and needs no initialising.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Bounce {
    fn drop(&mut self) {
        if let Some(displaced) = NonNull::new(SPARE.swap(self.0.as_ptr(), AcqRel)) {
            // SAFETY: it came from `take`, and nobody has it now.
            unsafe { dealloc(displaced.as_ptr().cast(), Layout::new::<Block>()) };
        }
    }
}

enum Failure {
    File(Errno),
    Socket(Errno),
}

fn copy(socket: Fd, file: Fd, start: u64, count: usize) -> Result<usize, Failure> {
    let (mut small, mut large) = ([MaybeUninit::uninit(); SMALL], (count > SMALL).then(Bounce::take).flatten());
    let buffer = large.as_mut().map_or(&mut small[..], Bounce::bytes);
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
