//! A connection's asynchronous reads and writes. They move on whenever the connection has news.

#![allow(unsafe_code, reason = "keeps the program's buffers after its call")]

use std::collections::VecDeque;

use super::Connection;
use crate::lane::Caller;
use crate::stream::{Needs, Progress, Receiver, Sender, Wait};
use crate::sys::aio::Receipt;
use crate::sys::buffers::{Cursor, Readable, Writable};
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::sys::{Errno, Result, fault};

pub struct Request<Access> {
    receipt: Receipt,
    buffers: Cursor<'static, Access>,
    /// What `buffers` borrows its list from.
    _parts: Box<[libc::iovec]>,
    done: usize,
}

// SAFETY: the program lends the buffers until the request completes, whichever thread does the work.
unsafe impl<Access> Send for Request<Access> {}

impl<Access> Request<Access> {
    /// # Safety
    /// The program lends the buffers until the request completes.
    pub unsafe fn new(receipt: Receipt, parts: &[libc::iovec]) -> Result<Self> {
        let parts: Box<[libc::iovec]> = parts.into();
        // SAFETY: the caller's promise, and the request keeps the list.
        let buffers = unsafe { Cursor::from_parts(&*std::ptr::from_ref(&*parts)) }?;
        Ok(Self { receipt, buffers, _parts: parts, done: 0 })
    }

    /// An error counts only if nothing has moved.
    fn complete(self, outcome: Result<()>) {
        self.receipt.deliver(if self.done == 0 { outcome.map(|()| 0) } else { Ok(self.done) });
    }
}

struct Read {
    request: Request<Writable>,
    receiver: Receiver,
}

struct Write {
    request: Request<Readable>,
    /// It ends as soon as the lane has given the buffers back.
    is_abandoned: bool,
}

#[derive(Default)]
pub(super) struct Requests {
    reads: VecDeque<Read>,
    writes: VecDeque<Write>,
    /// One for all writes, so that the lane need not pause between them.
    sender: Sender,
}

impl Requests {
    /// What the requests are for.
    #[inline]
    pub fn events(&self) -> Events {
        let has_writes = !self.writes.is_empty() || self.sender.lent().is_some();
        Events::READABLE.when(!self.reads.is_empty()) | Events::WRITABLE.when(has_writes)
    }

    /// Passes over bytes that have been sent, and completes the writes that they finish.
    fn note_sent(&mut self, mut count: usize) {
        while let Some(Write { request, .. }) = self.writes.front_mut() {
            let step = count.min(request.buffers.remaining());
            request.buffers.advance(step);
            request.done += step;
            count -= step;
            let Some(write) = self.writes.pop_front_if(|write| write.request.buffers.remaining() == 0) else { break };
            write.request.complete(Ok(()));
        }
    }

    fn end_abandoned_writes(&mut self) {
        if self.sender.lent().is_none() {
            self.sender = Sender::default();
            while let Some(place) = self.writes.iter().position(|write| write.is_abandoned) {
                self.cancel_write(place);
            }
        }
    }

    fn cancel_write(&mut self, place: usize) {
        self.writes.remove(place).into_iter().for_each(|write| write.request.complete(Err(Errno::CANCELED)));
    }

    fn cancel_read(&mut self, place: usize) {
        self.reads.remove(place).into_iter().for_each(|read| read.request.complete(Err(Errno::CANCELED)));
    }

    fn has_write_begun(&self, place: usize) -> bool {
        let before: usize = self.writes.range(..place).map(|write| write.request.buffers.remaining()).sum();
        self.writes[place].request.done != 0 || self.sender.lent().is_some_and(|lent| lent > before)
    }
}

impl Connection {
    pub fn submit_write(&mut self, request: Request<Readable>) {
        self.requests.get_or_insert_default().writes.push_back(Write { request, is_abandoned: false });
        self.news.force();
    }

    pub fn submit_read(&mut self, request: Request<Writable>) {
        self.requests.get_or_insert_default().reads.push_back(Read { request, receiver: Receiver::default() });
        self.news.force();
    }

    pub fn has_asynchronous_writes(&self) -> bool {
        self.behind_requests().contains(Events::OUT)
    }

    pub fn has_request(&self, is_meant: impl Fn(&Receipt) -> bool) -> bool {
        self.requests.as_ref().is_some_and(|requests| {
            requests.reads.iter().any(|read| is_meant(&read.request.receipt))
                || requests.writes.iter().any(|write| is_meant(&write.request.receipt))
        })
    }

    /// Cancels the request if none of it has begun, and returns whether that was so.
    pub fn cancel_request(&mut self, is_meant: impl Fn(&Receipt) -> bool) -> bool {
        let Some(requests) = &mut self.requests else { return false };
        let read = requests.reads.iter().position(|read| is_meant(&read.request.receipt));
        let write = requests.writes.iter().position(|write| is_meant(&write.request.receipt));
        match (read, write) {
            (Some(place), _) if !requests.reads[place].receiver.has_begun() => requests.cancel_read(place),
            (None, Some(place)) if !requests.has_write_begun(place) => requests.cancel_write(place),
            _ => return false,
        }
        self.news.force();
        true
    }

    /// Ends the requests that `is_meant` picks, with what they have moved so far. One whose buffer is lent to the lane
    /// ends when it has that back.
    pub fn abandon_requests(&mut self, is_meant: impl Fn(&Receipt) -> bool) {
        let Some(requests) = &mut self.requests else { return };
        for write in requests.writes.iter_mut().filter(|write| is_meant(&write.request.receipt)) {
            write.is_abandoned = true;
            requests.sender.cut_short();
        }
        for place in (0..requests.reads.len()).rev() {
            match &mut requests.reads[place] {
                read if !is_meant(&read.request.receipt) => {}
                read if read.receiver.has_begun() => read.receiver.cancel(Instant::now()),
                _ => requests.cancel_read(place),
            }
        }
        self.serve_requests();
        self.news.force();
    }

    /// Does all that the requests can do now, and returns what to watch for them.
    pub(super) fn serve_requests(&mut self) -> Needs {
        let Some(mut requests) = self.requests.take() else { return Needs::default() };
        // The background thread blocks all signals.
        let _faults = fault::Unblocked::begin();
        let before = requests.events();
        let waits = loop {
            // The bell must be armed before the last try, on the lane that there is after it.
            let revision = self.stream.revision();
            self.stream.arm(requests.events());
            let waits = [self.serve_writes(&mut requests), self.serve_reads(&mut requests)];
            if self.stream.revision() == revision {
                break waits;
            }
        };
        let events = requests.events();
        self.requests = (!events.is_empty()).then_some(requests);
        if events != before {
            self.notify();
        }
        let deadline = Instant::earliest(waits.map(|wait| wait?.deadline()));
        Needs { tcp: events & self.stream.delegated(), bell: !events.is_empty(), seeking: false, deadline }
    }

    fn serve_writes(&mut self, requests: &mut Requests) -> Option<Wait> {
        let terms = self.options.send_terms(0, Caller::Asynchronous);
        loop {
            requests.end_abandoned_writes();
            if !requests.events().contains(Events::OUT) {
                return None;
            }
            let writes = requests.writes.iter().map(|write| write.request.buffers.clone());
            // SAFETY: a write is completed only once its bytes count as sent, or nothing is lent.
            match unsafe { self.send_writes(&mut requests.sender, writes, terms) } {
                Ok(Progress { count, wait }) => {
                    requests.note_sent(count);
                    if wait.is_some() {
                        requests.end_abandoned_writes();
                        return wait;
                    }
                }
                Err(error) => {
                    let Write { request, .. } = requests.writes.pop_front()?;
                    if request.done != 0 {
                        self.stream.keep_error(error);
                    }
                    request.complete(Err(error));
                }
            }
        }
    }

    fn serve_reads(&mut self, requests: &mut Requests) -> Option<Wait> {
        loop {
            requests.reads.iter_mut().all(|read| self.stream.collect_targets(&mut self.tcp, &mut read.receiver));

            while let Some(place) = requests.reads.iter().position(|read| read.receiver.is_over()) {
                requests.cancel_read(place);
            }
            let Read { request, receiver } = requests.reads.front_mut()?;
            // SAFETY: a read is completed only once its receiver is done.
            let outcome = match unsafe { self.try_receive(receiver, &request.buffers, 0, Caller::Asynchronous) } {
                Ok(Progress { wait: Some(wait), .. }) if !self.lend_next_read(requests) => return Some(wait),
                Ok(Progress { wait: Some(_), .. }) => continue,
                outcome => outcome,
            };
            let Read { mut request, .. } = requests.reads.pop_front()?;
            let outcome = outcome.map(|progress| request.done = progress.count);
            request.complete(outcome);
        }
    }

    /// Lends the buffer of the first read behind those that are lent, so that their round trips overlap.
    fn lend_next_read(&mut self, requests: &mut Requests) -> bool {
        let lent = requests.reads.iter().take_while(|read| read.receiver.has_begun()).count();
        // SAFETY: as in `serve_reads`.
        let lend = |read: &mut Read| unsafe { self.stream.lend_ahead(&mut read.receiver, &read.request.buffers) };
        lent != 0 && requests.reads.get_mut(lent).is_some_and(lend)
    }
}
