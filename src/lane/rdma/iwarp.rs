//! The lane's requests and completions, on iWARP, which has writes, sends and reads but no immediate data.
//!
//! | The lane's request | What the device gets |
//! |---|---|
//! | A write with immediate data | The write, and a send of an [`Envelope`]. A few bytes go in the envelope alone. |
//! | A message | An envelope that holds it |
//! | Any that is signalled | The same, and a signalled read of one byte, whose completion means that all has arrived |

#![allow(unsafe_code, reason = "the device reads the memory that is posted")]

use zerocopy::FromZeros;

use super::{Rdma, Resources, Violation};
use crate::device::{Device, LONGEST_CHAIN, WorkRequest};
use crate::durations;
use crate::sys::Result;
use crate::wire::iwarp::Envelope;
use crate::wire::rdma::{Immediate, Remote};

/// The most requests that go with one doorbell, unless it is for a direct receive.
pub(super) const BATCH: usize = 4;
/// The id of a request whose completion says nothing of its arrival.
pub(super) const UNCONFIRMED: u64 = 0;

/// Posts up to [`BATCH`] of the lane's requests, on any device. `peers` is the peer's ring.
///
/// # Safety
/// As for [`Device::post`].
#[inline]
pub(super) unsafe fn post<D: Device>(resources: &Resources<D>, peers: Remote, requests: &[WorkRequest]) -> Result<()> {
    let is_iwarp = resources.device.grant().fabric.is_iwarp();
    // SAFETY: the caller keeps each request's memory readable and registered until it completes.
    unsafe { if is_iwarp { post_on_iwarp(resources, peers, requests) } else { resources.device.post(requests) } }
}

/// # Safety
/// As for [`Device::post`].
unsafe fn post_on_iwarp<D: Device>(resources: &Resources<D>, peers: Remote, requests: &[WorkRequest]) -> Result<()> {
    let mut envelopes = <[Envelope; BATCH]>::new_zeroed();
    let mut chain = [WorkRequest::default(); LONGEST_CHAIN];
    let mut count = 0;
    let mut add = |request| {
        chain[count] = request;
        count += 1;
    };
    let room = Envelope::LEN.min(resources.device.grant().inline as usize) - Envelope::HEAD;
    for (&request, envelope) in requests.iter().zip(&mut envelopes) {
        let WorkRequest { start, len, immediate, .. } = request;
        let is_enclosed = immediate.is_some() && len as usize <= room;
        if len != 0 && !is_enclosed {
            // siw sends an unsignalled write straight from its pages, even after the queue pair has stopped. By then
            // the program may have changed its buffer.
            add(WorkRequest { id: UNCONFIRMED, is_signalled: immediate.is_none(), immediate: None, ..request });
        }
        if let Some(immediate) = immediate {
            let enclosed = if is_enclosed { len as usize } else { 0 };
            // SAFETY: the caller keeps the request's memory readable, and `enclosed` is at most the body's length.
            unsafe { std::ptr::copy_nonoverlapping(start as *const u8, envelope.body.as_mut_ptr(), enclosed) };
            envelope.immediate.set(immediate);
            envelope.content.set(if is_enclosed { Envelope::ENCLOSED | len } else { len });
            let start = std::ptr::from_mut(envelope) as usize;
            let len = (Envelope::HEAD + enclosed) as u32;
            add(WorkRequest { start, len, ..WorkRequest::default() });
        }
        if request.is_signalled {
            // siw can end the connection over a read of no bytes, if it is sending when that comes.
            let (start, local_key) = resources.memory.scratch();
            add(WorkRequest {
                start,
                len: 1,
                local_key,
                remote: Some((peers.address, peers.key)),
                immediate: None,
                is_read: true,
                ..request
            });
        }
    }
    // SAFETY: envelopes go inline, and the scratch byte outlives the device. The caller keeps the other memory readable
    // and registered.
    unsafe { resources.device.post(&chain[..count]) }
}

impl<D: Device> Rdma<D> {
    #[inline]
    pub(super) fn is_iwarp(&self) -> bool {
        self.traits.kind.fails_silently
    }

    /// Puts enclosed payload in the ring. Gives the length and the immediate data that another device would have reported.
    pub(super) fn open_envelope(&mut self) -> std::result::Result<(u32, u32), Violation> {
        let envelope = self.resources.memory.envelope(self.receives.next_slot);
        let (len, enclosed) = envelope.open().ok_or(Violation::BadMessage)?;
        let bits = envelope.immediate.get();
        if !Immediate::decode(bits).is_send {
            if self.available() + enclosed.len() > self.traits.capacity {
                return Err(Violation::RingOverrun);
            }
            self.incoming.put_slice(self.arrived, enclosed);
        }
        Ok((len, bits))
    }

    pub(super) fn time_silence(&mut self) {
        let now = self.resources.device.now();
        self.silent_since = (!self.requests.are_done()).then(|| self.silent_since.unwrap_or(now));
    }

    /// Fails the lane if a read has had no answer for too long. Other fabrics' devices time out by themselves.
    pub(super) fn end_long_silence(&mut self) {
        let now = self.resources.device.now();
        let is_overdue = |lane: &Self| lane.silent_since.is_some_and(|since| now >= since + durations::LONGEST_SILENCE);
        // This process may have been stopped while the answer came.
        if is_overdue(self) {
            self.poll_completions();
        }
        if is_overdue(self) && !self.requests.are_done() && self.fault.is_empty() {
            self.resources.device.stop();
            self.fail_path();
        }
    }
}
