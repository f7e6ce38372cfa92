//! A connection's asynchronous reads and writes. They move on whenever the connection has news.

#![allow(unsafe_code, reason = "keeps the program's buffers after its call")]

use std::collections::VecDeque;

use super::Io;
use crate::lane::Caller;
use crate::stream::{Needs, Receiver, Sender, Stop, Wait};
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
        // SAFETY: the buffers are lent until the request completes, and the request keeps the list.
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

/// It takes no memory while there is no request.
#[derive(Default)]
pub struct Requests(Option<Box<Queues>>);

#[derive(Default)]
struct Queues {
    reads: VecDeque<Read>,
    writes: VecDeque<Write>,
    /// One for all writes, so that the lane need not pause between them.
    sender: Sender,
    /// Whether they may be able to move on, though the stream's state has not changed.
    are_due: bool,
}

impl Queues {
    /// What the requests are for.
    #[inline]
    fn events(&self) -> Events {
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
        if let Some(write) = self.writes.remove(place) {
            write.request.complete(Err(Errno::CANCELED));
        }
    }

    fn cancel_read(&mut self, place: usize) {
        if let Some(read) = self.reads.remove(place) {
            read.request.complete(Err(Errno::CANCELED));
        }
    }

    fn has_write_begun(&self, place: usize) -> bool {
        let before: usize = self.writes.range(..place).map(|write| write.request.buffers.remaining()).sum();
        self.writes[place].request.done != 0 || self.sender.lent().is_some_and(|lent| lent > before)
    }

    fn serve_writes(&mut self, io: &mut Io) -> Option<Wait> {
        let terms = io.options.send_terms(0, Caller::Asynchronous);
        loop {
            self.end_abandoned_writes();
            if !self.events().contains(Events::OUT) {
                return None;
            }
            let writes = self.writes.iter().map(|write| write.request.buffers.clone());
            // SAFETY: a write is completed only once its bytes count as sent, or nothing is lent.
            match unsafe { io.try_send(&mut self.sender, writes, terms) } {
                (count, Ok(())) => self.note_sent(count),
                (count, Err(Stop::Wait(wait))) => {
                    self.note_sent(count);
                    self.end_abandoned_writes();
                    return Some(wait);
                }
                (_, Err(Stop::Error(error))) => {
                    let Write { request, .. } = self.writes.pop_front()?;
                    if request.done != 0 {
                        io.keep_error(error);
                    }
                    request.complete(Err(error));
                }
            }
        }
    }

    fn serve_reads(&mut self, io: &mut Io) -> Option<Wait> {
        loop {
            self.reads.iter_mut().all(|read| read.receiver.collect_targets(&mut io.stream, &mut io.tcp));
            while let Some(place) = self.reads.iter().position(|read| read.receiver.is_over()) {
                self.cancel_read(place);
            }
            let Read { request, receiver } = self.reads.front_mut()?;
            // SAFETY: a read is completed only once its receiver is done.
            let outcome = match unsafe { io.try_receive(receiver, &request.buffers, (0, Caller::Asynchronous)) } {
                Err(Stop::Wait(wait)) if !self.lend_next_read(io) => return Some(wait),
                Err(Stop::Wait(_)) => continue,
                Err(Stop::Error(error)) => Err(error),
                Ok(count) => Ok(count),
            };
            let Read { mut request, .. } = self.reads.pop_front()?;
            let outcome = outcome.map(|count| request.done = count);
            request.complete(outcome);
        }
    }

    /// Lends the buffer of the first read behind those that are lent, so that their round trips overlap.
    fn lend_next_read(&mut self, io: &mut Io) -> bool {
        let lent = self.reads.iter().take_while(|read| read.receiver.has_begun()).count();
        // SAFETY: a read is completed only once its receiver is done.
        let lend = |read: &mut Read| unsafe { read.receiver.lend_ahead(&mut io.stream, &read.request.buffers) };
        lent != 0 && self.reads.get_mut(lent).is_some_and(lend)
    }
}

impl Requests {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The events that calls must do without. Asynchronous requests come first, as they were made first.
    #[inline]
    pub fn events(&self) -> Events {
        self.0.as_ref().map_or(Events::empty(), |queues| queues.events())
    }

    #[inline]
    pub fn are_due(&self) -> bool {
        self.0.as_ref().is_some_and(|queues| queues.are_due)
    }

    /// Has them served at the end of this update.
    pub fn recheck(&mut self) {
        self.change();
    }

    fn change(&mut self) -> Option<&mut Queues> {
        let queues = self.0.as_deref_mut()?;
        queues.are_due = true;
        Some(queues)
    }

    pub fn submit_write(&mut self, request: Request<Readable>) {
        self.0.get_or_insert_default().writes.push_back(Write { request, is_abandoned: false });
        self.recheck();
    }

    pub fn submit_read(&mut self, request: Request<Writable>) {
        self.0.get_or_insert_default().reads.push_back(Read { request, receiver: Receiver::default() });
        self.recheck();
    }

    pub fn has_writes(&self) -> bool {
        self.events().contains(Events::OUT)
    }

    pub fn contains(&self, is_meant: impl Fn(&Receipt) -> bool) -> bool {
        self.0.as_ref().is_some_and(|queues| {
            queues.reads.iter().any(|read| is_meant(&read.request.receipt))
                || queues.writes.iter().any(|write| is_meant(&write.request.receipt))
        })
    }

    /// Cancels the request if none of it has begun, and returns whether that was so.
    pub fn cancel(&mut self, is_meant: impl Fn(&Receipt) -> bool) -> bool {
        let Some(queues) = self.change() else { return false };
        let read = queues.reads.iter().position(|read| is_meant(&read.request.receipt));
        let write = queues.writes.iter().position(|write| is_meant(&write.request.receipt));
        match (read, write) {
            (Some(place), _) if !queues.reads[place].receiver.has_begun() => queues.cancel_read(place),
            (None, Some(place)) if !queues.has_write_begun(place) => queues.cancel_write(place),
            _ => return false,
        }
        true
    }

    /// See [`Io::abandon_requests`].
    pub(super) fn abandon(&mut self, is_meant: impl Fn(&Receipt) -> bool) {
        let Some(queues) = self.change() else { return };
        for write in queues.writes.iter_mut().filter(|write| is_meant(&write.request.receipt)) {
            write.is_abandoned = true;
            queues.sender.cut_short();
        }
        for place in (0..queues.reads.len()).rev() {
            match &mut queues.reads[place] {
                read if !is_meant(&read.request.receipt) => {}
                read if read.receiver.has_begun() => read.receiver.cancel(Instant::now()),
                _ => queues.cancel_read(place),
            }
        }
    }

    /// See [`Io::serve_requests`].
    pub(super) fn serve(&mut self, io: &mut Io) -> Needs {
        let Some(queues) = &mut self.0 else { return Needs::default() };
        // The background thread blocks all signals.
        let _faults = fault::Unblocked::begin();
        queues.are_due = false;
        let waits = loop {
            // The bell must be armed before the last try, on the lane that there is after it.
            let revision = io.stream.revision();
            io.stream.arm(queues.events());
            let waits = [queues.serve_writes(io), queues.serve_reads(io)];
            if io.stream.revision() == revision {
                break waits;
            }
        };
        let events = queues.events();
        self.0.take_if(|_| events.is_empty());
        let deadline = Instant::earliest(waits.map(|wait| wait?.deadline()));
        Needs { tcp: events & io.stream.delegated(), bell: !events.is_empty(), seeking: false, deadline }
    }
}
