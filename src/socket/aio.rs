//! Linux AIO on connections. Every other request in the same context goes to the kernel.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use libc::{iocb, iovec};

use super::{Real, escape};
use crate::driver::requests::Request;
use crate::driver::{self, Direction, Handle, Held, table};
use crate::readiness::{self, Limit, Stop, Waiter};
use crate::sys::aio::{PREAD, PREADV, PWRITE, PWRITEV, Receipt};
use crate::sys::buffers::{Sink, Source};
use crate::sys::{Errno, Result, syscall};
use crate::wire::Reason;

/// io_submit.
///
/// # Safety
/// Each request is null, or valid as the kernel would need it to be.
pub unsafe fn submit(context: usize, requests: &[*const iocb], mut real: impl Real) -> Result<usize> {
    let is_ours = |request: &*const iocb| {
        // SAFETY: the caller's promise.
        unsafe { request.as_ref() }.is_some_and(|request| readiness::concerns(request.aio_fildes as RawFd))
    };
    if !requests.iter().any(is_ours) {
        return real();
    }
    for (done, request) in requests.iter().enumerate() {
        // SAFETY: the caller's promise.
        let submitted = unsafe {
            let ours = is_ours(request).then(|| submit_one(context, &**request)).flatten();
            ours.unwrap_or_else(|| syscall!(SYS_io_submit, context, 1, std::ptr::from_ref(request)).map(drop))
        };
        if let Err(error) = submitted {
            return if done == 0 { Err(error) } else { Ok(done) };
        }
    }
    Ok(requests.len())
}

/// `None` leaves the request to the kernel.
unsafe fn submit_one(context: usize, request: &iocb) -> Option<Result<()>> {
    let (fd, opcode) = (request.aio_fildes as RawFd, request.aio_lio_opcode);
    let (start, len) = (request.aio_buf as *mut iovec, request.aio_nbytes as usize);
    #[expect(clippy::arc_with_non_send_sync, reason = "the request that holds it moves between threads")]
    let parts: Arc<[iovec]> = match opcode {
        PREAD | PWRITE => Arc::new([iovec { iov_base: start.cast(), iov_len: len }]),
        PREADV | PWRITEV if len > libc::UIO_MAXIOV as usize => return Some(Err(Errno::INVAL)),
        PREADV | PWRITEV if start.is_null() => return None,
        // SAFETY: the caller's promise.
        PREADV | PWRITEV => unsafe { std::slice::from_raw_parts(start, len) }.into(),
        _ => {
            escape::escape(fd, Reason::Aio);
            return None;
        }
    };
    // The kernel answers these without touching the stream.
    // SAFETY: the request keeps the list, and the program lends the buffers until it completes.
    let (from, into) = unsafe { (Source::from_parts(&*Arc::as_ptr(&parts)), Sink::from_parts(&*Arc::as_ptr(&parts))) };
    let (mut from, mut into) = from.ok().zip(into.ok()).filter(|_| request.aio_offset == 0)?;
    let is_write = matches!(opcode, PWRITE | PWRITEV);
    let mut held =
        table::lock(fd).and_then(Held::claimed).filter(|held| held.is_open() && (is_write || into.remaining() != 0))?;
    let receipt = match Receipt::new(context, request) {
        Ok(receipt) => receipt,
        Err(error) => return Some(Err(if error == Errno::MFILE { Errno::AGAIN } else { error })),
    };
    let direction = if is_write { Direction::Send } else { Direction::Receive };
    if held.wait_limit(direction) == Some(Duration::ZERO) || request.aio_rw_flags & libc::RWF_NOWAIT != 0 {
        receipt.deliver(if is_write { held.send(&mut from, 0) } else { held.receive(&mut into, 0) });
    } else if is_write {
        held.submit_write(Request { receipt, buffers: from, _parts: parts, done: 0 });
    } else {
        held.submit_read(Request { receipt, buffers: into, _parts: parts, done: 0 });
    }
    Some(Ok(()))
}

fn with_requests() -> impl Iterator<Item = Held> {
    driver::all().into_iter().filter_map(Handle::lock).filter(|held| held.requests.is_some())
}

/// io_cancel. As in the kernel, the outcome comes as an event.
pub fn cancel(context: usize, request: u64, mut real: impl Real) -> Result<usize> {
    match with_requests()
        .find_map(|mut held| held.cancel(|receipt| (receipt.context, receipt.request) == (context, request)))
    {
        Some(true) => Err(Errno(libc::EINPROGRESS)),
        Some(false) => Err(Errno::AGAIN),
        None => real(),
    }
}

/// io_destroy.
pub fn destroy(context: usize, mut real: impl Real) -> Result<usize> {
    with_requests().for_each(|mut held| held.abandon_requests(|receipt| receipt.context == context));
    real()
}

/// Waits until the asynchronous writes have been sent. The kernel would have waited for them in io_submit, so a
/// shutdown or a close may follow them at once.
pub(super) fn finish_writes(mut held: Held) -> Option<Held> {
    let (handle, mut waiter) = (held.handle(), Waiter::new(0, Limit(None)));
    while held.requests.as_ref().is_some_and(|requests| requests.has_writes()) {
        held = match waiter.pause(held) {
            Ok(held) => held,
            Err(Stop::Gone) => return None,
            Err(_) => {
                waiter.restart();
                handle.lock()?
            }
        };
    }
    Some(held)
}
