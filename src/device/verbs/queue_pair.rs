//! An RC queue pair with its completion queue and channel.

#![allow(unsafe_code, reason = "calls the verbs libraries")]

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rdma_sys::{
    ibv_access_flags, ibv_comp_channel, ibv_cq, ibv_qp, ibv_qp_attr, ibv_qp_attr_mask, ibv_qp_init_attr, ibv_qp_state,
    ibv_qp_type, ibv_recv_wr, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wc, ibv_wc_flags, ibv_wc_status, ibv_wr_opcode,
};

use super::cm::CmId;
use super::library::{created, functions, make_private, succeeded};
use super::objects::{Domain, MemoryRegion, MemoryWindow};
use crate::device::{BATCH, Completion, Grant, LONGEST_CHAIN, WorkRequest};
use crate::sys::fd::Fd;
use crate::sys::private::PrivateFd;
use crate::sys::transient::TransientNumbers;
use crate::sys::{Errno, Result, fd, process};

/// The acknowledgement time-out is 4.096 µs times two to this power, for each of seven tries. A card keeps the fabric's
/// own value up to this limit, which outlasts a storm of pause frames and still finds a dead link in 4 s.
const LONGEST_ACK_TIMEOUT: u8 = 17;
/// Soft-RoCE has no flow control, and loses packets in any burst. A dead link shows in half a second; 10 gives false failures.
const SOFTWARE_ACK_TIMEOUT: u8 = 14;
/// The id of every receive. Requests count theirs up from zero.
const RECEIVE: u64 = u64::MAX;

pub struct QueuePair {
    qp: *mut ibv_qp,
    cq: *mut ibv_cq,
    channel: *mut ibv_comp_channel,
    bell: Option<PrivateFd>,
    grant: Grant,
    chains_empty_requests: bool,
    _domain: Arc<Domain>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    pub fn new(domain: &Arc<Domain>, mut grant: Grant) -> Result<Self> {
        /// How many have been made. It guards no other memory.
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let verbs = functions();
        let context = domain.device.context;
        let provider = domain.device.provider;
        grant.is_software = provider.is_software;
        if !provider.sends_inline {
            grant.inline = 0;
        }
        if grant.is_software || grant.fabric.is_iwarp() {
            grant.extra_receives = 0;
        }
        let entries = grant.fabric.entries_per_request();
        let sends = grant.send_depth();
        let receives = grant.receive_depth();
        let mut pair = Self {
            qp: null_mut(),
            cq: null_mut(),
            channel: null_mut(),
            bell: None,
            grant,
            chains_empty_requests: provider.chains_empty_requests,
            _domain: domain.clone(),
        };
        // SAFETY: each object is made from live ones, and `pair` destroys what exists if a later step fails.
        unsafe {
            let numbers = TransientNumbers::begin();
            pair.channel = created((verbs.ibv_create_comp_channel)(context))?;
            pair.bell = Some(make_private(&mut (*pair.channel).fd)?);
            drop(numbers);
            fd::set_nonblocking(pair.bell(), true)?;
            // Each vector has an interrupt of its own, and the process's lanes are spread over them.
            let vector =
                (process::id() as usize + COUNT.fetch_add(1, Relaxed)) % (*context).num_comp_vectors.max(1) as usize;
            pair.cq = created((verbs.ibv_create_cq)(
                context,
                (sends + receives) as i32,
                null_mut(),
                pair.channel,
                vector as i32,
            ))?;
        }
        // No call tells a device's inline limit. Some refuse a larger request, and others lower it.
        for inline in [grant.inline, 96, 80, 48, 32, 0].into_iter().filter(|&inline| inline <= grant.inline) {
            // SAFETY: all zeroes is a valid `ibv_qp_init_attr`.
            let mut wanted: ibv_qp_init_attr = unsafe { std::mem::zeroed() };
            wanted.send_cq = pair.cq;
            wanted.recv_cq = pair.cq;
            wanted.qp_type = ibv_qp_type::IBV_QPT_RC;
            wanted.cap.max_send_wr = sends;
            wanted.cap.max_recv_wr = receives;
            wanted.cap.max_send_sge = 1;
            wanted.cap.max_recv_sge = 1;
            wanted.cap.max_inline_data = inline;
            // SAFETY: the domain and the queue are live.
            pair.qp = unsafe { (verbs.ibv_create_qp)(domain.pd, &mut wanted) };
            if !pair.qp.is_null() {
                pair.grant.inline = inline.min(wanted.cap.max_inline_data);
                pair.grant.sends = sends.min(wanted.cap.max_send_wr) / entries;
                return Ok(pair);
            }
        }
        Err(Errno::last())
    }

    #[inline]
    pub fn grant(&self) -> Grant {
        self.grant
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.qp).qp_num }
    }

    /// Enters INIT, where receives can be posted.
    pub fn initialise(&self, id: &CmId) -> Result<()> {
        self.enter(id, ibv_qp_state::IBV_QPS_INIT, u8::MAX)
    }

    /// Goes on to RTS. It sets INIT again first, since only now does rdma_cm give the access flags.
    pub fn activate(&self, id: &CmId, mtu: u8) -> Result<()> {
        [ibv_qp_state::IBV_QPS_INIT, ibv_qp_state::IBV_QPS_RTR, ibv_qp_state::IBV_QPS_RTS]
            .into_iter()
            .try_for_each(|state| self.enter(id, state, mtu))
    }

    fn enter(&self, id: &CmId, state: ibv_qp_state::Type, mtu: u8) -> Result<()> {
        let (mut attributes, mask) = id.queue_pair_attributes(state)?;
        // The pause before a retry when the peer has no receive posted: 12 means 0.64 ms, and rdma_cm's default is 655
        // ms.
        attributes.min_rnr_timer = 12;
        attributes.timeout =
            if self.grant.is_software { SOFTWARE_ACK_TIMEOUT } else { attributes.timeout.min(LONGEST_ACK_TIMEOUT) };
        // On RoCE, rdma_cm takes it from the dialling end alone.
        attributes.path_mtu = attributes.path_mtu.min(mtu.into());
        attributes.qp_access_flags &= ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
        if self.grant.fabric.is_iwarp() {
            // The peer can read only the ring that it writes itself.
            attributes.qp_access_flags =
                (ibv_access_flags::IBV_ACCESS_REMOTE_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_READ).0;
        }
        // SAFETY: the queue pair is live.
        succeeded(unsafe { (functions().ibv_modify_qp)(self.qp, &mut attributes, mask) })
    }

    fn force(&self, qp_state: ibv_qp_state::Type) -> Result<()> {
        // SAFETY: all zeroes is a valid `ibv_qp_attr`.
        let mut attributes = ibv_qp_attr { qp_state, ..unsafe { std::mem::zeroed() } };
        // SAFETY: the queue pair is live.
        succeeded(unsafe {
            (functions().ibv_modify_qp)(self.qp, &mut attributes, ibv_qp_attr_mask::IBV_QP_STATE.0 as i32)
        })
    }

    pub fn stop(&self) {
        let _ = self.force(ibv_qp_state::IBV_QPS_ERR);
    }

    /// Forgets its peer, its requests and their completions.
    pub fn reset(&self) -> Result<()> {
        self.force(ibv_qp_state::IBV_QPS_RESET)?;
        // A queue that has overrun reports a failure for ever.
        let is_empty = (0..=self.grant.send_depth() + self.grant.receive_depth()).any(|_| self.poll().len() == 0);
        self.take_bell_event();
        if is_empty { Ok(()) } else { Err(Errno(libc::EIO)) }
    }

    /// # Safety
    /// As for [`crate::device::Device::post`].
    #[inline]
    pub unsafe fn post(&self, requests: &[WorkRequest]) -> Result<()> {
        let may_follow =
            |last: &WorkRequest, next: &WorkRequest| self.chains_empty_requests || last.len == 0 || next.len != 0;
        // SAFETY: the caller keeps each request's memory readable and registered until it completes.
        requests.chunk_by(may_follow).try_for_each(|chain| unsafe { self.post_chain(chain) })
    }

    /// # Safety
    /// As for [`crate::device::Device::post`].
    #[inline]
    unsafe fn post_chain(&self, requests: &[WorkRequest]) -> Result<()> {
        let mut pieces = [const { MaybeUninit::<ibv_sge>::uninit() }; LONGEST_CHAIN];
        let mut chain = [const { MaybeUninit::<ibv_send_wr>::uninit() }; LONGEST_CHAIN];
        let mut next = null_mut();
        for ((request, piece), slot) in requests.iter().zip(&mut pieces).zip(&mut chain).rev() {
            // SAFETY: all zeroes is a valid `ibv_send_wr`.
            let work = slot.write(unsafe { std::mem::zeroed() });
            work.sg_list =
                piece.write(ibv_sge { addr: request.start as u64, length: request.len, lkey: request.local_key });
            work.wr_id = request.id;
            work.next = next;
            work.num_sge = i32::from(request.len != 0);
            work.opcode = match (request.remote, request.immediate) {
                _ if request.is_read => ibv_wr_opcode::IBV_WR_RDMA_READ,
                (Some(_), Some(_)) => ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM,
                (Some(_), None) => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
                (None, Some(_)) => ibv_wr_opcode::IBV_WR_SEND_WITH_IMM,
                (None, None) => ibv_wr_opcode::IBV_WR_SEND,
            };
            work.imm_data_invalidated_rkey_union.imm_data = request.immediate.unwrap_or(0).to_be();
            let (address, key) = request.remote.unwrap_or_default();
            work.wr.rdma.remote_addr = address;
            work.wr.rdma.rkey = key;
            if request.is_signalled {
                work.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            }
            if (1..=self.grant.inline).contains(&request.len) && !request.is_read {
                work.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
            }
            next = work;
        }
        // SAFETY: the chain is well formed, and the caller keeps each request's memory readable and registered until it
        // completes.
        succeeded(unsafe { rdma_sys::ibv_post_send(self.qp, next, &mut null_mut()) })
    }

    fn post_local(&self, id: u64, opcode: ibv_wr_opcode::Type, describe: impl FnOnce(&mut ibv_send_wr)) -> Result<()> {
        // SAFETY: all zeroes is a valid `ibv_send_wr`.
        let mut work = ibv_send_wr { wr_id: id, opcode, ..unsafe { std::mem::zeroed() } };
        describe(&mut work);
        // SAFETY: the request names only live objects.
        succeeded(unsafe { rdma_sys::ibv_post_send(self.qp, &mut work, &mut null_mut()) })
    }

    /// # Safety
    /// As for [`crate::device::Device::bind`].
    pub unsafe fn bind(
        &self,
        id: u64,
        window: &mut MemoryWindow,
        region: &MemoryRegion,
        range: Range<usize>,
    ) -> Result<u32> {
        // Only the key's low byte is ours to choose, and libibverbs leaves it to its caller to record the new key.
        let rkey = window.key() & !0xff | window.key().wrapping_add(1) & 0xff;
        let addr = range.start as u64;
        let length = range.len() as u64;
        let mw_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
        let bind_info = rdma_sys::ibv_mw_bind_info { mr: region.mr, addr, length, mw_access_flags };
        self.post_local(id, ibv_wr_opcode::IBV_WR_BIND_MW, |work| {
            work.bind_mw_tso_union.bind_mw = rdma_sys::bind_mw_t { mw: window.mw, rkey, bind_info };
        })?;
        // SAFETY: the window is live.
        unsafe { (*window.mw).rkey = rkey };
        Ok(rkey)
    }

    pub fn invalidate(&self, id: u64, key: u32) -> Result<()> {
        self.post_local(id, ibv_wr_opcode::IBV_WR_LOCAL_INV, |work| {
            work.imm_data_invalidated_rkey_union.invalidated_rkey = key;
            work.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
        })
    }

    /// # Safety
    /// As for [`crate::device::Device::post_receives`].
    #[inline]
    pub unsafe fn post_receives(&self, buffers: impl Iterator<Item = (Range<usize>, u32)>) -> Result<()> {
        let mut chain = [const { MaybeUninit::<(ibv_recv_wr, ibv_sge)>::uninit() }; LONGEST_CHAIN];
        let mut first = null_mut();
        let mut link = &raw mut first;
        for ((range, lkey), slot) in buffers.zip(&mut chain) {
            let piece = ibv_sge { addr: range.start as u64, length: range.len() as u32, lkey };
            let (work, piece) =
                slot.write((ibv_recv_wr { wr_id: RECEIVE, next: null_mut(), sg_list: null_mut(), num_sge: 1 }, piece));
            work.sg_list = piece;
            let work = std::ptr::from_mut(work);
            // SAFETY: both point into the chain, or to its head.
            link = unsafe {
                *link = work;
                &raw mut (*work).next
            };
        }
        // SAFETY: the chain is well formed, and the caller keeps each buffer writable and registered until it
        // completes.
        succeeded(unsafe { rdma_sys::ibv_post_recv(self.qp, first, &mut null_mut()) })
    }

    #[inline]
    pub fn poll(&self) -> impl ExactSizeIterator<Item = Completion> + use<> {
        let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
        // SAFETY: the queue is live, and the batch has room.
        let count = unsafe { rdma_sys::ibv_poll_cq(self.cq, BATCH as i32, batch.as_mut_ptr().cast()) };
        (0..if count < 0 { 1 } else { count as usize }).map(move |index| match count {
            ..0 => Completion::Failed,
            // SAFETY: the call filled `count` entries.
            _ => decode(unsafe { batch[index].assume_init_ref() }),
        })
    }

    pub fn bell(&self) -> Fd {
        self.bell.as_ref().map_or(Fd::NONE, PrivateFd::get)
    }

    pub fn arm(&self) {
        // SAFETY: the queue is live.
        unsafe { rdma_sys::ibv_req_notify_cq(self.cq, 0) };
    }

    pub fn take_bell_event(&self) -> bool {
        // SAFETY: the channel is live and does not block. Its only queue is ours.
        unsafe {
            let rang = (functions().ibv_get_cq_event)(self.channel, &mut null_mut(), &mut null_mut()) == 0;
            if rang {
                (functions().ibv_ack_cq_events)(self.cq, 1);
            }
            rang
        }
    }
}

#[inline]
fn decode(done: &ibv_wc) -> Completion {
    // SAFETY: both members of the union are 32-bit integers.
    let immediate = u32::from_be(unsafe { done.imm_data_invalidated_rkey_union.imm_data });
    let has_immediate = done.wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
    match done.status {
        ibv_wc_status::IBV_WC_SUCCESS if done.wr_id == RECEIVE => {
            Completion::Arrived { len: done.byte_len, immediate: has_immediate.then_some(immediate) }
        }
        ibv_wc_status::IBV_WC_SUCCESS => Completion::Sent { id: done.wr_id },
        _ => Completion::Failed,
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let verbs = functions();
        // SAFETY: each object is live or null, and goes before those that it uses.
        unsafe {
            if !self.qp.is_null() {
                (verbs.ibv_destroy_qp)(self.qp);
            }
            if !self.cq.is_null() {
                (verbs.ibv_destroy_cq)(self.cq);
            }
            if self.bell.is_some() {
                // The descriptor stays hidden until its owner closes it.
                (*self.channel).fd = -1;
            }
            if !self.channel.is_null() {
                (verbs.ibv_destroy_comp_channel)(self.channel);
            }
        }
    }
}
