//! The verbs objects of one lane, behind the [`Device`] trait.

#![allow(unsafe_code, reason = "calls the verbs libraries")]

use std::ops::Range;
use std::sync::Arc;

use super::cm::CmId;
use super::maps;
use super::monitor::{Monitor, Ticket};
use super::objects::{Domain, MemoryRegion, MemoryWindow};
use super::queue_pair::QueuePair;
use crate::device::{Access, Completion, Device, Grant, WorkRequest};
use crate::sys::Result;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;

/// The fields drop in this order.
pub struct Verbs {
    pair: QueuePair,
    id: CmId,
    domain: Arc<Domain>,
    monitor: Option<Arc<Monitor>>,
}

impl Verbs {
    /// Makes a queue pair on the identifier's device, on which receives can be posted.
    pub fn new(id: CmId, sends: u32, receives: u32) -> Result<Self> {
        let domain = id.domain()?;
        let pair = QueuePair::new(&domain, sends, receives)?;
        pair.initialise(&id)?;
        Ok(Self { pair, id, domain, monitor: None })
    }

    pub fn id(&self) -> &CmId {
        &self.id
    }

    /// Makes the queue pair ready to send, once the identifier knows its peer.
    pub fn activate(&self) -> Result<()> {
        self.pair.activate(&self.id)
    }
}

impl Device for Verbs {
    type Region = MemoryRegion;
    type Window = MemoryWindow;
    type Monitored = Ticket;

    #[inline]
    fn grant(&self) -> Grant {
        self.pair.grant()
    }

    fn number(&self) -> u32 {
        self.pair.number()
    }

    #[inline]
    fn now(&self) -> Instant {
        Instant::now()
    }

    unsafe fn register(&self, range: Range<usize>, access: Access) -> Result<MemoryRegion> {
        // SAFETY: the caller's promise.
        unsafe { MemoryRegion::new(&self.domain, range, access) }
    }

    fn monitor(&mut self, range: Range<usize>) -> Option<Ticket> {
        if self.monitor.is_none() {
            self.monitor = Monitor::get();
        }
        self.monitor.as_ref()?.add(range)
    }

    fn can_pin(&self, range: &Range<usize>) -> bool {
        !maps::follows_private_file(range)
    }

    fn new_window(&self) -> Option<MemoryWindow> {
        MemoryWindow::new(&self.domain)
    }

    #[inline]
    unsafe fn post(&self, requests: &[WorkRequest]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.pair.post(requests) }
    }

    unsafe fn bind(&self, id: u64, window: &mut MemoryWindow, to: &MemoryRegion, range: Range<usize>) -> Result<u32> {
        // SAFETY: the caller's promise.
        unsafe { self.pair.bind(id, window, to, range) }
    }

    fn invalidate(&self, id: u64, key: u32) -> Result<()> {
        self.pair.invalidate(id, key)
    }

    #[inline]
    unsafe fn post_receive(&self, range: Range<usize>, local_key: u32) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.pair.post_receive(range, local_key) }
    }

    #[inline]
    fn poll(&self) -> impl ExactSizeIterator<Item = Completion> + use<> {
        self.pair.poll()
    }

    fn bell(&self) -> Fd {
        self.pair.bell()
    }

    fn arm(&self) {
        self.pair.arm();
    }

    fn drain_bell(&self) -> bool {
        self.pair.drain_bell()
    }

    fn alarm(&self) -> Fd {
        // Once connected, every rdma_cm event is bad news.
        self.id.channel().fd()
    }

    fn stop(&self) {
        self.pair.stop();
    }
}
