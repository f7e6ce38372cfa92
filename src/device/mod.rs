//! An RDMA device, as one lane sees it: a protection domain, and an RC queue pair with its completions.
//!
//! [`verbs`] is the real one. The simulator and a fuzzer bring their own.

pub mod verbs;

use std::ops::Range;

use crate::sys::Result;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::poll::{self, Events};
use crate::wire::rdma::SELF_TEST_RECEIVES;

/// The most completions in one [`Device::poll`].
pub const BATCH: usize = 8;
/// The most requests in one [`Device::post`].
pub const LONGEST_CHAIN: usize = 32;

/// The kind of network under a device. Verbs has no capability flags for the differences between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    InfiniBand,
    Roce,
    Iwarp,
}

impl Fabric {
    /// iWARP devices have only writes, sends and reads in common, with no immediate data. They may complete a request
    /// that has not arrived, and none of them notices a dead link in good time.
    #[inline]
    pub const fn is_iwarp(self) -> bool {
        matches!(self, Self::Iwarp)
    }

    /// The most send queue entries that one of the lane's requests takes.
    #[inline]
    pub const fn entries_per_request(self) -> u32 {
        if self.is_iwarp() { 3 } else { 1 }
    }
}

/// The queue sizes and limits that the device has granted, which can differ from those that it was asked for.
#[derive(Clone, Copy, Debug)]
pub struct Grant {
    pub fabric: Fabric,
    /// How many of the lane's requests the send queue holds.
    pub sends: u32,
    /// How many receives the lane keeps posted.
    pub receives: u32,
    /// How many receives the queue holds beyond those, for zero copy.
    pub extra_receives: u32,
    /// The longest request that is copied while it is posted, and so needs no registered memory.
    pub inline: u32,
    /// Whether a processor does the device's work, as for Soft-RoCE. Each request is then expensive, and may be
    /// repeated.
    pub is_software: bool,
}

impl Grant {
    /// The number of entries in the send queue.
    pub fn send_depth(self) -> u32 {
        self.sends * self.fabric.entries_per_request()
    }

    /// The number of entries in the receive queue.
    pub fn receive_depth(self) -> u32 {
        SELF_TEST_RECEIVES + self.receives + self.extra_receives
    }
}

/// What the device may do with registered memory. It may always read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Posted receives may write to it.
    LocalWrite,
    /// As `LocalWrite`, and memory windows can be bound to it, if the device has them.
    Windows,
    /// The peer may write to it.
    RemoteWrite,
    /// The peer may also read it.
    Remote,
}

/// The lkey and the rkey of registered memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Keys {
    pub local: u32,
    pub remote: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct WorkRequest {
    /// Comes back in the completion, if it is signalled.
    pub id: u64,
    pub is_signalled: bool,
    pub start: usize,
    pub len: u32,
    pub local_key: u32,
    /// The address and key to write to. Without them the request is a send.
    pub remote: Option<(u64, u32)>,
    /// A request with immediate data uses up one of the peer's receives.
    pub immediate: Option<u32>,
    /// It reads from the peer, whose device answers once all earlier requests have arrived.
    pub is_read: bool,
}

/// It has no opcode, since some providers report writes as sends, and others sends as writes.
#[derive(Clone, Copy, Debug)]
pub enum Completion {
    /// All requests up to this one are done.
    Sent { id: u64 },
    /// One of the peer's requests has used up a receive.
    Arrived { len: u32, immediate: Option<u32> },
    /// On iWARP, the peer's hanging up does this too.
    Failed,
}

/// Registered memory. Dropping it revokes the peer's access.
pub trait Region: Send + Sync {
    fn keys(&self) -> Keys;
}

/// A buffer whose pages are monitored, so that its registration can be used again.
pub trait Monitored: Send + Sync {
    /// Whether the buffer is known to have changed. It makes no system call, and may lag.
    fn is_void(&self) -> bool;
    /// Whether the buffer still has the pages that it had at first.
    fn is_valid(&self) -> bool;
}

/// No method waits for the peer or the network. Dropping it ends all of the device's access to memory.
#[allow(unsafe_code, reason = "its callers lend memory to the device")]
pub trait Device: Send + 'static {
    type Region: Region;
    /// A type 2 memory window: the peer's access to part of a region, which one request opens and another ends.
    type Window: Send;
    type Monitored: Monitored;

    fn grant(&self) -> Grant;
    /// The number by which the peer's device knows this end.
    fn number(&self) -> u32;
    fn now(&self) -> Instant;

    /// # Safety
    /// While the region exists, the device may access the memory as `access` allows.
    unsafe fn register(&self, range: Range<usize>, access: Access) -> Result<Self::Region>;
    /// `None` for memory that can change unnoticed.
    fn monitor(&mut self, range: Range<usize>) -> Option<Self::Monitored>;
    /// Whether the program's buffers may be registered at all.
    fn takes_buffers(&self) -> bool;
    /// Whether the memory can be pinned without changing what the program sees in it.
    fn can_pin(&self, range: &Range<usize>) -> bool;
    /// `None` if the device has no windows, or none to spare.
    fn new_window(&self) -> Option<Self::Window>;

    /// Posts up to [`LONGEST_CHAIN`] requests with one doorbell.
    ///
    /// # Safety
    /// Unless it is inline, each request's memory stays readable, and registered under its key, until it completes.
    unsafe fn post(&self, requests: &[WorkRequest]) -> Result<()>;
    /// Lets the peer write to `range` under the key that it returns. It gives no completion.
    ///
    /// # Safety
    /// The region outlives the binding, and the peer may write to the range until then.
    unsafe fn bind(&self, id: u64, window: &mut Self::Window, to: &Self::Region, range: Range<usize>) -> Result<u32>;
    /// Invalidates a window's key. That has taken effect once the request completes.
    fn invalidate(&self, id: u64, key: u32) -> Result<()>;
    /// Posts up to [`LONGEST_CHAIN`] receives, each a buffer with its key.
    ///
    /// # Safety
    /// Each stays writable, and registered under its key, until it completes or the device stops.
    unsafe fn post_receives(&self, buffers: impl Iterator<Item = (Range<usize>, u32)>) -> Result<()>;
    /// Takes a batch of completions, with no system call.
    fn poll(&self) -> impl ExactSizeIterator<Item = Completion> + use<Self>;

    /// Readable once a completion has come after [`Device::arm`].
    fn bell(&self) -> Fd;
    fn arm(&self);
    /// Takes one event from the completion channel, and returns whether there was one.
    fn take_bell_event(&self) -> bool;
    /// Readable once the peer has disconnected, or the device is being removed.
    fn alarm(&self) -> Fd;
    fn is_alarmed(&self) -> bool {
        !poll::now(self.alarm(), Events::IN).is_empty()
    }
    /// From here on the alarm also rings the bell, so that a waiter hears of it without the background thread.
    fn ring_on_alarm(&self) {}
    /// Ends all access to local memory. Unfinished requests complete as failed.
    fn stop(&self);
}
