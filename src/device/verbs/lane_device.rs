//! The verbs objects of one lane, behind the [`Device`] trait.

#![allow(unsafe_code, reason = "calls the verbs libraries")]

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use super::cm::CmId;
use super::context::Context;
use super::maps;
use super::monitor::{Monitor, Ticket};
use super::objects::{Domain, MemoryRegion, MemoryWindow};
use super::queue_pair::QueuePair;
use crate::device::{Access, Completion, Device, Grant, WorkRequest};
use crate::sys::clock::Instant;
use crate::sys::epoll::{self, EpollFlags};
use crate::sys::fd::Fd;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, Result};

/// The fields drop in this order.
pub struct Verbs {
    pair: QueuePair,
    attachment: Option<Attachment>,
    domain: Arc<Domain>,
    monitor: Option<Arc<Monitor>>,
    state: Cell<State>,
    /// How many tries since its last connection the peer has rejected as stale, because it still knew the queue pair's
    /// number.
    stale_tries: Cell<u32>,
}

/// What belongs to the connection that the queue pair serves now.
struct Attachment {
    id: CmId,
    /// An epoll set that holds the completion channel. A lane's bell is added to other epoll sets, and only closing it
    /// removes it from all of them. The channel itself outlives the lane, so it cannot be the bell.
    bell: PrivateFd,
    /// How the peer knows this end.
    number: u32,
    /// Keeps the host's TCP off the port that an iWARP card uses.
    _port: Option<PrivateFd>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    New,
    /// A peer may reach it.
    Active,
    /// No peer can reach it: it is waiting for one, or has stopped.
    Idle,
}

impl Verbs {
    pub fn new(device: Arc<Context>, wanted: Grant) -> Result<Self> {
        let domain = Domain::new(device)?;
        Ok(Self {
            pair: QueuePair::new(&domain, wanted)?,
            attachment: None,
            domain,
            monitor: None,
            state: State::New.into(),
            stale_tries: 0.into(),
        })
    }

    pub fn is_on(&self, device: &Arc<Context>) -> bool {
        Arc::ptr_eq(&self.domain.device, device)
    }

    /// Resets the queue pair, and brings it to INIT for an identifier on its device. Receives can then be posted.
    pub fn initialise(&mut self, id: &CmId) -> Result<()> {
        if self.state.replace(State::Idle) != State::New {
            self.pair.reset()?;
        }
        self.pair.initialise(id)
    }

    pub fn attach(&mut self, id: CmId) -> Result<()> {
        let bell = epoll::create()?;
        epoll::add(bell.get(), self.pair.bell(), EpollFlags::IN, 0)?;
        self.attachment = Some(Attachment { id, bell, number: self.pair.number(), _port: None });
        Ok(())
    }

    /// Its device's name.
    pub fn name(&self) -> String {
        self.domain.device.folder().file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Dials the peer that its identifier has resolved.
    pub fn connect(&self, hello: &[u8]) -> Result<()> {
        self.id()?.connect(self.pair.number(), self.reads(), hello)
    }

    /// Accepts the request that its identifier has come with.
    pub fn accept(&self, hello: &[u8]) -> Result<()> {
        self.id()?.accept(self.pair.number(), self.reads(), hello)
    }

    /// How many reads may be under way. Only iWARP has any, to confirm arrivals.
    fn reads(&self) -> u8 {
        const WANTED: u8 = 32;
        if self.grant().fabric.is_iwarp() { WANTED.min(self.domain.device.most_reads) } else { 0 }
    }

    /// For an iWARP connection, whose peer knows this end by `number`. The kernel itself makes the queue pair ready.
    pub fn activate_iwarp(&mut self, number: u32, port: PrivateFd) {
        self.state.set(State::Active);
        if let Some(attachment) = &mut self.attachment {
            attachment.number = number;
            attachment._port = Some(port);
        }
    }

    /// Ends its connection, and keeps the queue pair.
    pub fn detach(&mut self) {
        self.stop();
        self.attachment = None;
        self.monitor = None;
    }

    pub fn note_staleness(&self) {
        self.stale_tries.update(|tries| tries + 1);
    }

    pub fn note_connection(&self) {
        self.stale_tries.set(0);
    }

    /// A peer soon forgets an old connection, unless its process has stopped.
    pub fn is_reusable(&self) -> bool {
        const MOST_STALE_TRIES: u32 = 5;
        self.stale_tries.get() < MOST_STALE_TRIES
            && self.domain.device.provider.resets_queue_pairs
            && !self.grant().fabric.is_iwarp()
    }

    pub fn id(&self) -> Result<&CmId> {
        self.attachment.as_ref().map(|attachment| &attachment.id).ok_or(Errno(libc::ENOTCONN))
    }

    /// Makes the queue pair ready to send, once the identifier knows its peer. Its packets are no larger than `mtu`.
    pub fn activate(&self, mtu: u8) -> Result<()> {
        self.state.set(State::Active);
        self.pair.activate(self.id()?, mtu)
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
        self.attachment.as_ref().map_or(0, |attachment| attachment.number)
    }

    #[inline]
    fn now(&self) -> Instant {
        Instant::now()
    }

    unsafe fn register(&self, range: Range<usize>, access: Access) -> Result<MemoryRegion> {
        // SAFETY: the caller lets the device access the range for as long as the region exists.
        unsafe { MemoryRegion::new(&self.domain, range, access) }
    }

    fn monitor(&mut self, range: Range<usize>) -> Option<Ticket> {
        if self.monitor.is_none() {
            self.monitor = Monitor::get();
        }
        self.monitor.as_ref()?.add(range)
    }

    fn takes_buffers(&self) -> bool {
        // A child that is forked meanwhile would lack the pages, and all else that lies on them.
        !self.domain.device.withholds_pages
    }

    fn can_pin(&self, range: &Range<usize>) -> bool {
        !maps::follows_private_file(range)
    }

    fn new_window(&self) -> Option<MemoryWindow> {
        MemoryWindow::new(&self.domain)
    }

    #[inline]
    unsafe fn post(&self, requests: &[WorkRequest]) -> Result<()> {
        // SAFETY: the caller keeps each request's memory readable and registered until it completes.
        unsafe { self.pair.post(requests) }
    }

    unsafe fn bind(&self, id: u64, window: &mut MemoryWindow, to: &MemoryRegion, range: Range<usize>) -> Result<u32> {
        // SAFETY: the caller keeps the region alive, and the range open to the peer, while the window is bound.
        unsafe { self.pair.bind(id, window, to, range) }
    }

    fn invalidate(&self, id: u64, key: u32) -> Result<()> {
        self.pair.invalidate(id, key)
    }

    #[inline]
    unsafe fn post_receives(&self, buffers: impl Iterator<Item = (Range<usize>, u32)>) -> Result<()> {
        // SAFETY: the caller keeps each buffer writable and registered until it completes or the device stops.
        unsafe { self.pair.post_receives(buffers) }
    }

    #[inline]
    fn poll(&self) -> impl ExactSizeIterator<Item = Completion> + use<> {
        self.pair.poll()
    }

    fn bell(&self) -> Fd {
        self.attachment.as_ref().map_or(Fd::NONE, |attachment| attachment.bell.get())
    }

    fn arm(&self) {
        self.pair.arm();
    }

    fn take_bell_event(&self) -> bool {
        self.pair.take_bell_event()
    }

    fn alarm(&self) -> Fd {
        // Once connected, every rdma_cm event means that the connection has ended.
        self.id().map_or(Fd::NONE, |id| id.channel().fd())
    }

    fn ring_on_alarm(&self) {
        // If the kernel refuses, the background thread still watches the alarm itself.
        let _ = epoll::add(self.bell(), self.alarm(), EpollFlags::IN, 0);
    }

    fn stop(&self) {
        if self.state.get() == State::Active {
            self.pair.stop();
            self.state.set(State::Idle);
        }
    }
}
