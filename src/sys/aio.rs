//! Puts the library's completions into the program's own kernel AIO context.
//!
//! Each is a request of ours that completes at once, so the kernel does the queueing, the waking and the eventfd. The
//! hook on io_getevents then swaps in the program's request and the true result.

#![allow(unsafe_code, reason = "submits requests to the program's AIO context")]

use std::cell::UnsafeCell;
use std::collections::VecDeque;

use libc::iocb;

use super::lock::{Lock, Rank};
use super::thread::Section;
use super::{Errno, Result, syscall};
use crate::sys::eventfd::Wake;
use crate::sys::fd::Fd;

// From linux/aio_abi.h.
pub const PREAD: u16 = 0;
pub const PWRITE: u16 = 1;
const POLL: u16 = 5;
pub const PREADV: u16 = 7;
pub const PWRITEV: u16 = 8;
const FLAG_RESFD: u32 = 1;

/// `struct io_event`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Completion {
    pub data: u64,
    pub request: u64,
    pub result: i64,
    pub result2: i64,
}

/// What is needed to complete one of the program's requests, whose `iocb` it may reuse once it is submitted.
#[derive(Clone, Copy)]
pub struct Receipt {
    pub context: usize,
    pub request: u64,
    data: u64,
    eventfd: Option<Fd>,
}

pub(crate) struct Outbox {
    /// Always writable, so polling it completes at once.
    ready: Option<Wake>,
    /// Completions that have found their context's ring full.
    waiting: VecDeque<(Receipt, i64)>,
}

pub(crate) static OUTBOX: Lock<Outbox> = Lock::new(Rank::Outbox, Outbox { ready: None, waiting: VecDeque::new() });

/// Our one request. The kernel copies it at submission, and its address marks our events.
struct StandIn(UnsafeCell<iocb>);
// SAFETY: it is used only under the outbox's lock.
unsafe impl Sync for StandIn {}
// SAFETY: all zeroes is a valid `iocb`.
static STAND_IN: StandIn = StandIn(UnsafeCell::new(unsafe { std::mem::zeroed() }));

impl Outbox {
    fn ready(&mut self) -> Result<Wake> {
        let ready = self.ready.take().filter(|ready| !ready.is_gone()).map_or_else(Wake::new, Ok)?;
        Ok(self.ready.insert(ready).clone())
    }

    fn post(&mut self, receipt: &Receipt, result: i64) -> Result<usize> {
        let ready = self.ready()?;
        let completion =
            Box::into_raw(Box::new(Completion { data: receipt.data, request: receipt.request, result, result2: 0 }));
        // SAFETY: the outbox's lock is held, and the kernel is done with the request when the call returns.
        let posted = ready.with(|fd| unsafe {
            let request = &mut *STAND_IN.0.get();
            request.aio_data = completion as u64;
            request.aio_lio_opcode = POLL;
            request.aio_fildes = fd.0 as u32;
            request.aio_buf = libc::POLLOUT as u64;
            request.aio_flags = if receipt.eventfd.is_some() { FLAG_RESFD } else { 0 };
            request.aio_resfd = receipt.eventfd.map_or(0, |fd| fd.0 as u32);
            syscall!(SYS_io_submit, receipt.context, 1, [STAND_IN.0.get()].as_ptr())
        });
        if posted.is_err() {
            // SAFETY: no event has it.
            drop(unsafe { Box::from_raw(completion) });
        }
        match posted {
            // The program has closed its eventfd.
            Err(Errno::BADF | Errno::INVAL) if receipt.eventfd.is_some() => {
                self.post(&Receipt { eventfd: None, ..*receipt }, result)
            }
            posted => posted,
        }
    }

    fn flush(&mut self) {
        let mut full = Vec::new();
        for (receipt, result) in std::mem::take(&mut self.waiting) {
            if full.contains(&receipt.context)
                || matches!(self.post(&receipt, result), Err(Errno::AGAIN | Errno::MFILE))
            {
                full.push(receipt.context);
                self.waiting.push_back((receipt, result));
            }
        }
    }

    /// A forked child has none of its parent's contexts.
    pub(crate) fn reset_in_child(&mut self) {
        self.waiting.clear();
    }
}

impl Receipt {
    /// Fails as the kernel would for a bad context or eventfd, or if no completion could be made.
    pub fn new(context: usize, request: &iocb) -> Result<Self> {
        let _section = Section::enter();
        // SAFETY: no request is read.
        unsafe { syscall!(SYS_io_submit, context, 0, 0) }?;
        OUTBOX.lock().ready()?;
        let eventfd = (request.aio_flags & FLAG_RESFD != 0).then_some(Fd(request.aio_resfd as i32));
        eventfd.map(rustix::io::fcntl_getfd).transpose()?;
        Ok(Self { context, request: std::ptr::from_ref(request) as u64, data: request.aio_data, eventfd })
    }

    pub fn deliver(self, outcome: Result<usize>) {
        let _section = Section::enter();
        let mut outbox = OUTBOX.lock();
        outbox.waiting.push_back((self, outcome.map_or_else(|error| -i64::from(error.0), |count| count as i64)));
        outbox.flush();
    }
}

/// Turns our stand-ins among `events` into the program's completions.
///
/// # Safety
/// The kernel has just given these events, and they have not been passed here before.
pub unsafe fn reveal(events: &mut [Completion]) {
    for event in events.iter_mut().filter(|event| event.request == STAND_IN.0.get() as u64) {
        // SAFETY: `post` made the box for this one event.
        *event = *unsafe { Box::from_raw(event.data as *mut Completion) };
    }
    let _section = Section::enter();
    OUTBOX.lock().flush();
}
