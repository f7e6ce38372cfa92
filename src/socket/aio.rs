//! Linux AIO on connections. Every other request in the same context goes to the kernel.

#![allow(unsafe_code, reason = "reads the program's requests")]

use std::time::Duration;

use libc::{iocb, iovec};

use super::receive::receive_locked;
use super::send::send_locked;
use super::{Real, escape};
use crate::connection::Request;
use crate::connection::{self, Connection, Direction, Handle, Locked, table};
use crate::readiness::{self, wait_until};
use crate::sys::aio::{PREAD, PREADV, PWRITE, PWRITEV, Receipt};
use crate::sys::buffers::{Sink, Source};
use crate::sys::fd::Fd;
use crate::sys::{Errno, Result, fault, syscall};
use crate::wire::Reason;

/// io_submit.
///
/// # Safety
/// The requests' buffers are lent until they complete. Any address may be bad.
pub unsafe fn submit(context: usize, requests: &[*const iocb], mut real: impl Real) -> Result<usize> {
    let is_ours = |request: &*const iocb| {
        // SAFETY: a request is all integers.
        unsafe { fault::read(*request) }.is_ok_and(|request| readiness::concerns(Fd(request.aio_fildes as i32)))
    };
    if fault::check_readable(requests.as_ptr(), requests.len()).is_err() || !requests.iter().any(is_ours) {
        return real();
    }
    for (done, request) in requests.iter().enumerate() {
        // SAFETY: `is_ours` has found the request readable, and its buffers are lent until it completes.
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
    let fd = Fd(request.aio_fildes as i32);
    let opcode = request.aio_lio_opcode;
    let start = request.aio_buf as *mut iovec;
    let len = request.aio_nbytes as usize;
    let single = [iovec { iov_base: start.cast(), iov_len: len }];
    let parts = match opcode {
        PREAD | PWRITE => &single,
        PREADV | PWRITEV if len > libc::UIO_MAXIOV as usize => return Some(Err(Errno::INVAL)),
        PREADV | PWRITEV if start.is_null() || fault::check_readable(start, len).is_err() => return None,
        // SAFETY: `len` entries at `start` have just been found readable, and the request lends them.
        PREADV | PWRITEV => unsafe { std::slice::from_raw_parts(start, len) },
        _ => {
            escape::escape(fd, Reason::Aio);
            return None;
        }
    };
    let direction = if matches!(opcode, PWRITE | PWRITEV) { Direction::Send } else { Direction::Receive };
    // SAFETY: the program lends the buffers until the request completes.
    let (from, into) = unsafe { (Source::from_parts(parts).ok()?, Sink::from_parts(parts).ok()?) };
    // The kernel answers these without touching the stream.
    if request.aio_offset != 0 || (direction == Direction::Receive && into.remaining() == 0) {
        return None;
    }
    let enqueue = |connection: &mut Connection| {
        let receipt =
            Receipt::new(context, request).map_err(|error| if error == Errno::MFILE { Errno::AGAIN } else { error })?;
        if connection.io.options.blocking.wait_limit(connection.io.fd(), direction) == Some(Duration::ZERO)
            || request.aio_rw_flags & libc::RWF_NOWAIT != 0
        {
            return Ok(Some(receipt));
        }
        // SAFETY: the program lends a request's buffers until it completes.
        unsafe {
            match direction {
                Direction::Send => connection.io.requests.submit_write(Request::new(receipt, parts)?),
                Direction::Receive => connection.io.requests.submit_read(Request::new(receipt, parts)?),
            }
        }
        Ok(None)
    };
    let unqueued =
        table::lock(fd)?.claim(|connection| connection.state.is_managed().then(|| enqueue(connection)))??;
    if let Ok(Some(receipt)) = unqueued {
        // A request that must not wait is a call like any other.
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        receipt.deliver(table::lock(fd).ok_or(Errno::BADF).and_then(|locked| match direction {
            Direction::Send => send_locked(locked, fd, &from, flags, &mut || from.clone().send_on(fd, 0)),
            Direction::Receive => {
                // SAFETY: the kernel writes only while this thread is in the call.
                let mut by_kernel = || unsafe { into.alias() }.receive_on(fd, 0);
                // SAFETY: the request is in no queue, so no other thread has its buffers.
                receive_locked(locked, fd, &mut unsafe { into.alias() }, flags, &mut by_kernel)
            }
        }));
    }
    Some(unqueued.map(drop))
}

/// The connections that have such a request, each locked in turn.
fn with_request(is_meant: impl Fn(&Receipt) -> bool) -> impl Iterator<Item = Locked> {
    connection::all().into_iter().filter_map(Handle::lock).filter(move |locked| locked.io.requests.contains(&is_meant))
}

/// io_cancel. As in the kernel, the outcome comes as an event.
pub fn cancel(context: usize, request: u64, mut real: impl Real) -> Result<usize> {
    let is_meant = |receipt: &Receipt| (receipt.context, receipt.request) == (context, request);
    let Some(locked) = with_request(is_meant).next() else { return real() };
    Err(if locked.update(|connection| connection.io.requests.cancel(is_meant)) {
        Errno(libc::EINPROGRESS)
    } else {
        Errno::AGAIN
    })
}

/// io_destroy. As in the kernel, it waits for the requests that cannot be ended at once.
pub fn destroy(context: usize, mut real: impl Real) -> Result<usize> {
    let is_meant = |receipt: &Receipt| receipt.context == context;
    with_request(is_meant).for_each(|locked| locked.update(|connection| connection.io.abandon_requests(is_meant)));
    for locked in with_request(is_meant) {
        wait_until(locked, None, |connection| (!connection.io.requests.contains(is_meant)).then_some(()));
    }
    real()
}
