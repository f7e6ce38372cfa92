//! sendfile, through a buffer. A file's own pages cannot be lent: they do not register everywhere, and can vanish.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::AcqRel;

use super::{Real, escape, send};
use crate::driver::{Held, table};
use crate::lane::Caller;
use crate::readiness::concerns;
use crate::sys::buffers::Source;
use crate::sys::{Errno, Result, fd};
use crate::wire::Reason;

const CHUNK: usize = 128 << 10;
const ZCOPY_CHUNK: usize = 1 << 20;
/// Up to this much needs no allocation.
const SMALL: usize = 4 << 10;
/// The kernel moves at most this much in one call.
const MOST: usize = 0x7fff_f000;

/// # Safety
/// `offset` is null or writable.
pub unsafe fn sendfile(
    socket: RawFd,
    file: RawFd,
    offset: *mut i64,
    count: usize,
    mut real: impl Real,
) -> Result<usize> {
    escape::escape(file, Reason::Splice);
    if concerns(socket) && count != 0 {
        // SAFETY: the caller's promise.
        let offset = unsafe { offset.as_mut() };
        let start = match &offset {
            Some(offset) => u64::try_from(**offset).map_err(|_| Errno::INVAL),
            None => fd::seek(file, 0, libc::SEEK_CUR),
        };
        match start.map_err(Failure::File).and_then(|start| Ok((start, copy(socket, file, start, count.min(MOST))?))) {
            Ok((start, sent)) => {
                let end = (start + sent as u64) as i64;
                match offset {
                    Some(offset) => *offset = end,
                    None => drop(fd::seek(file, end, libc::SEEK_SET)),
                }
                return Ok(sent);
            }
            Err(Failure::Socket(error) | Failure::File(error @ Errno::BADF)) => return Err(error),
            // The kernel may manage what pread cannot, as with O_DIRECT.
            Err(Failure::File(_)) => escape::pin(socket, Reason::Splice),
        }
    }
    let sent = real();
    if let Some(mut held) = table::lock(socket).filter(|held| held.is_direct()) {
        held.count_direct_send(sent, count);
    }
    sent
}

type Block = [MaybeUninit<u8>; ZCOPY_CHUNK];

/// A buffer that is used again, so that its registration is too. Putting it there (`Release`) pairs with taking it.
static SPARE: AtomicPtr<Block> = AtomicPtr::new(null_mut());

struct Bounce(ManuallyDrop<Box<Block>>);

impl Bounce {
    fn take() -> Self {
        // SAFETY: the pointer is null or from `Box::into_raw`, and a block needs no initialising.
        Self(ManuallyDrop::new(unsafe {
            match SPARE.swap(null_mut(), AcqRel) {
                spare if spare.is_null() => Box::<Block>::new_uninit().assume_init(),
                spare => Box::from_raw(spare),
            }
        }))
    }
}

impl Drop for Bounce {
    fn drop(&mut self) {
        // SAFETY: the box is taken once, and what it displaces is null or from `Box::into_raw`.
        unsafe {
            let displaced = SPARE.swap(Box::into_raw(ManuallyDrop::take(&mut self.0)), AcqRel);
            if !displaced.is_null() {
                drop(Box::from_raw(displaced));
            }
        }
    }
}

enum Failure {
    File(Errno),
    Socket(Errno),
}

fn copy(socket: RawFd, file: RawFd, start: u64, count: usize) -> std::result::Result<usize, Failure> {
    let (mut small, mut large) = ([MaybeUninit::uninit(); SMALL], (count > SMALL).then(Bounce::take));
    let buffer = large.as_mut().map_or(&mut small[..], |large| &mut large.0[..]);
    let mut sent = 0;
    while sent < count {
        let is_for_zcopy = |mut held: Held| {
            let terms = held.terms(Caller::Blocking);
            held.is_ours() && held.may_offer(ZCOPY_CHUNK) && held.stream.would_offer(ZCOPY_CHUNK, terms)
        };
        let chunk =
            if count - sent > CHUNK && table::lock(socket).is_some_and(is_for_zcopy) { ZCOPY_CHUNK } else { CHUNK };
        let wanted = chunk.min(count - sent);
        let step = fd::read_fresh_at(file, &mut buffer[..wanted], start + sent as u64).map_err(Failure::File).and_then(
            |bytes| {
                let taken = send(socket, &mut Source::new(bytes), 0, || fd::write(socket, bytes));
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
                if let Some(mut held) = table::lock(socket).filter(|held| held.is_open()) {
                    held.stream.keep_error(error);
                }
                break;
            }
        }
    }
    Ok(sent)
}
