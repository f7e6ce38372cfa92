//! A connection's asynchronous reads and writes. They move on whenever the connection is unlocked with news.

use std::collections::VecDeque;
use std::sync::Arc;

use libc::{POLLIN, POLLOUT};

use super::Connection;
use crate::lane::Caller;
use crate::observe::tap;
use crate::stream::Needs;
use crate::sys::aio::Receipt;
use crate::sys::buffers::{Cursor, Readable, Source, Writable};
use crate::sys::clock::Instant;
use crate::sys::{Errno, Result};

pub const CANCELLED: Errno = Errno(libc::ECANCELED);

pub struct Request<Access> {
    pub receipt: Receipt,
    pub buffers: Cursor<'static, Access>,
    /// What `buffers` borrows its list from.
    pub _parts: Arc<[libc::iovec]>,
    pub done: usize,
}

// SAFETY: the program lends the buffers until the request completes, whichever thread does the work.
unsafe impl<Access> Send for Request<Access> {}

impl<Access> Request<Access> {
    /// An error counts only if nothing has moved.
    fn complete(self, outcome: Result<()>) {
        self.receipt.deliver(if self.done == 0 { outcome.map(|()| 0) } else { Ok(self.done) });
    }
}

#[derive(Default)]
pub struct Requests {
    reads: VecDeque<Request<Writable>>,
    writes: VecDeque<Request<Readable>>,
    /// How many of the first reads have targets, and how many bytes of the first writes are on offer.
    targets: usize,
    offered: Option<usize>,
    expiry: Option<Instant>,
}

impl Requests {
    pub fn has_reads(&self) -> bool {
        !self.reads.is_empty()
    }

    pub fn has_writes(&self) -> bool {
        !self.writes.is_empty()
    }

    fn events(&self) -> i16 {
        (if self.has_reads() { POLLIN } else { 0 }) | (if self.has_writes() { POLLOUT } else { 0 })
    }

    /// Passes over bytes that have been sent, and completes the writes that they finish.
    fn note_sent(&mut self, mut count: usize) {
        while let Some(write) = self.writes.front_mut() {
            let step = count.min(write.buffers.remaining());
            write.buffers.advance(step);
            (write.done, count) = (write.done + step, count - step);
            match self.writes.pop_front_if(|write| write.buffers.remaining() == 0) {
                Some(write) => write.complete(Ok(())),
                None => break,
            }
        }
    }

    /// The bytes that follow those on offer.
    fn unoffered(&self) -> Option<Source<'static>> {
        let mut ahead = self.offered.unwrap_or(0);
        self.writes.iter().find_map(|write| {
            let (mut rest, step) = (write.buffers.clone(), ahead.min(write.buffers.remaining()));
            rest.advance(step);
            ahead -= step;
            (rest.remaining() != 0).then_some(rest)
        })
    }
}

impl Connection {
    pub fn submit_write(&mut self, request: Request<Readable>) {
        self.requests.get_or_insert_default().writes.push_back(request);
        self.touch();
    }

    pub fn submit_read(&mut self, request: Request<Writable>) {
        self.requests.get_or_insert_default().reads.push_back(request);
        self.touch();
    }

    /// Cancels the request if none of it has begun. `None` if there is no such request.
    pub fn cancel(&mut self, is_meant: impl Fn(&Receipt) -> bool) -> Option<bool> {
        let requests = self.requests.as_mut()?;
        let mut ahead = requests.offered.unwrap_or(0);
        let on_offer = requests.writes.iter().take_while(|write| {
            let before = ahead;
            ahead = ahead.saturating_sub(write.buffers.remaining());
            before != 0
        });
        let (targets, on_offer) = (requests.targets, on_offer.count());
        let is_cancelled = cancel_in(&mut requests.reads, targets, &is_meant)
            .or_else(|| cancel_in(&mut requests.writes, on_offer, &is_meant))?;
        self.touch();
        Some(is_cancelled)
    }

    /// Ends the requests that `is_meant` picks, with what they have moved so far.
    pub fn abandon_requests(&mut self, is_meant: impl Fn(&Receipt) -> bool) {
        let Some(mut requests) = self.requests.take() else { return };
        if requests.offered.take().is_some() {
            let sent = self.stream.withdraw(&mut self.tcp);
            self.note_taken(&mut requests, sent);
        }
        self.stream.close_targets();
        self.collect_targets(&mut requests);
        abandon_in(&mut requests.reads, &is_meant);
        abandon_in(&mut requests.writes, &is_meant);
        self.requests = (requests.events() != 0).then_some(requests);
        self.touch();
    }

    /// Does all that the requests can do now, and returns what to watch for them.
    pub(super) fn serve_requests(&mut self) -> Needs {
        let Some(mut requests) = self.requests.take() else { return Needs::default() };
        let (before, mut armed) = (requests.events(), None);
        // The bell must be armed before the last try, on the lane that there is after it.
        while armed != Some(self.stream.lane_number()) {
            armed = Some(self.stream.lane_number());
            self.stream.arm(requests.events());
            self.serve_writes(&mut requests);
            self.serve_reads(&mut requests);
        }
        let (events, deadline) = (requests.events(), requests.expiry.filter(|_| requests.offered.is_some()));
        self.requests = (events != 0).then_some(requests);
        if events != before {
            self.notify();
        }
        Needs { tcp: events & self.stream.delegated(), bell: events != 0, seeking: false, deadline }
    }

    fn serve_writes(&mut self, requests: &mut Requests) {
        loop {
            if self.serve_offer(requests) {
                return;
            }
            let Some(write) = requests.writes.front_mut() else { return };
            match self.send_now(&mut write.buffers.clone(), 0) {
                Ok(count) => requests.note_sent(count),
                Err(Errno::AGAIN) => return,
                Err(error) => {
                    if write.done != 0 {
                        self.stream.keep_error(error);
                    }
                    requests.writes.pop_front().into_iter().for_each(|write| write.complete(Err(error)));
                }
            }
        }
    }

    /// Keeps as many writes on offer as the lane takes. Returns whether an offer is open.
    fn serve_offer(&mut self, requests: &mut Requests) -> bool {
        let terms = self.terms(Caller::Asynchronous);
        if let Some(offered) = requests.offered {
            let sent = self.stream.take_sent();
            requests.offered = Some(offered - sent);
            self.note_taken(requests, sent);
        }
        while let Some(next) = requests.unoffered().filter(|next| self.may_offer(next.piece().len())) {
            // SAFETY: a write is completed only once its bytes count as sent, or the offer is withdrawn.
            let len = unsafe {
                match requests.offered {
                    Some(_) => self.stream.extend_offer(&next, terms),
                    None => self.stream.offer(&mut self.tcp, &next, terms).unwrap_or(0),
                }
            };
            if len == 0 {
                break;
            }
            *requests.offered.get_or_insert(0) += len;
        }
        if requests.offered.is_none() {
            return false;
        }
        requests.expiry = self.stream.offer_expiry().filter(|&expiry| expiry > Instant::now());
        if requests.expiry.is_none() {
            let sent = self.stream.withdraw(&mut self.tcp);
            self.note_taken(requests, sent);
            return requests.offered.take() == Some(sent) && sent != 0 && self.serve_offer(requests);
        }
        true
    }

    /// The peer has taken `count` of the bytes on offer.
    fn note_taken(&mut self, requests: &mut Requests, count: usize) {
        if tap::is_on() {
            let mut left = count;
            for write in &requests.writes {
                let step = left.min(write.buffers.remaining());
                self.tap_sent(&write.buffers, step);
                left -= step;
            }
        }
        requests.note_sent(count);
    }

    fn collect_targets(&mut self, requests: &mut Requests) {
        // Once a target is void, so are all after it, and their reads stay as they were.
        while let Some(count) = self.stream.collect_target(&mut self.tcp) {
            requests.targets -= 1;
            if let Some(read) = requests.reads.pop_front_if(|_| count != 0) {
                self.tap_received(&read.buffers.as_source(), count);
                Request { done: count, ..read }.complete(Ok(()));
            }
        }
    }

    fn serve_reads(&mut self, requests: &mut Requests) {
        loop {
            self.collect_targets(requests);
            // SAFETY: a read with a target is completed only once that has been collected.
            let mut open = |read: &Request<Writable>| unsafe { self.stream.open_target(&read.buffers) };
            while requests.reads.get(requests.targets).is_some_and(&mut open) {
                requests.targets += 1;
            }
            if requests.targets != 0 {
                // Opening one takes in completions too.
                let before = requests.targets;
                self.collect_targets(requests);
                if requests.targets == before {
                    return;
                }
                continue;
            }
            let Some(read) = requests.reads.front_mut() else { return };
            let outcome = match self.receive_now(&mut read.buffers, 0) {
                Err(Errno::AGAIN) => return,
                outcome => outcome.map(|count| read.done = count),
            };
            requests.reads.pop_front().into_iter().for_each(|read| read.complete(outcome));
        }
    }
}

fn cancel_in<A>(queue: &mut VecDeque<Request<A>>, begun: usize, is_meant: impl Fn(&Receipt) -> bool) -> Option<bool> {
    let place = queue.iter().position(|request| is_meant(&request.receipt))?;
    let request = (place >= begun && queue[place].done == 0).then(|| queue.remove(place)).flatten();
    Some(request.map(|request| request.complete(Err(CANCELLED))).is_some())
}

fn abandon_in<A>(queue: &mut VecDeque<Request<A>>, is_meant: impl Fn(&Receipt) -> bool) {
    for request in std::mem::take(queue) {
        if is_meant(&request.receipt) { request.complete(Err(CANCELLED)) } else { queue.push_back(request) }
    }
}
