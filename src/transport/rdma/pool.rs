//! Keeps open devices, and idle queue pairs with their rings, since a card takes milliseconds to make them. A queue
//! pair is reused only for the peer that it was made for.

use std::sync::{Arc, Weak};

use crate::device::verbs::{self, Context, Verbs};
use crate::durations;
use crate::lane::rdma::{PooledResources, Resources};
use crate::link::{Link, LinkUse};
use crate::sys::clock::Instant;
use crate::sys::eventfd::EventFd;
use crate::sys::fd::Fd;
use crate::sys::lock::{Lock, Rank};

const MOST_IDLE: usize = 64;

struct IdleQueuePair {
    resources: Resources<Verbs>,
    link: Arc<Link>,
    expiry: Instant,
}

/// It belongs to the thread that makes lanes, and goes with it. Nothing is destroyed under its locks.
pub struct QueuePairPool {
    devices: Lock<Vec<Arc<Context>>>,
    /// The oldest is first.
    idle: Lock<Vec<IdleQueuePair>>,
    /// Set when [`QueuePairPool::expire`] has something new to time.
    wake: Option<Arc<EventFd>>,
}

impl Default for QueuePairPool {
    fn default() -> Self {
        Self {
            devices: Lock::new(Rank::Devices, Vec::new()),
            idle: Lock::new(Rank::IdleQueuePairs, Vec::new()),
            wake: None,
        }
    }
}

impl QueuePairPool {
    pub fn new(wake: Arc<EventFd>) -> Self {
        Self { wake: Some(wake), ..Self::default() }
    }

    pub(super) fn keep_open(&self, device: &Arc<Context>) {
        let mut devices = self.devices.lock();
        if !devices.iter().any(|open| Arc::ptr_eq(open, device)) {
            devices.push(device.clone());
        }
    }

    pub(super) fn has_open_device(&self) -> bool {
        !self.devices.lock().is_empty()
    }

    /// Gives the idle queue pair with the largest rings. Among equals it is the oldest, which the peer is likeliest to
    /// have forgotten.
    pub(super) fn take(&self, link: &Arc<Link>, device: &Arc<Context>) -> Option<Resources<Verbs>> {
        let mut idle = self.idle.lock();
        let fits = |(_, pooled): &(usize, &IdleQueuePair)| {
            Arc::ptr_eq(&pooled.link, link) && pooled.resources.device.is_on(device)
        };
        let (place, _) =
            idle.iter().enumerate().filter(fits).rev().max_by_key(|(_, pooled)| pooled.resources.ring_size())?;
        Some(idle.remove(place).resources)
    }

    /// The resources come back to the pool once their lane, or their rendezvous, is over. `link_use` ends then.
    pub(super) fn lend(
        self: &Arc<Self>,
        resources: Resources<Verbs>,
        link: Arc<Link>,
        link_use: Option<Arc<LinkUse>>,
    ) -> PooledResources<Verbs> {
        let pool = Arc::downgrade(self);
        PooledResources::new(resources, move |resources| {
            drop(link_use);
            Self::take_back(&pool, resources, link);
        })
    }

    fn take_back(pool: &Weak<Self>, mut resources: Resources<Verbs>, link: Arc<Link>) {
        let Some(pool) = pool.upgrade() else { return };
        resources.device.detach();
        // A device that is no longer kept may be about to be removed.
        if !resources.device.is_reusable() || !pool.devices.lock().iter().any(|device| resources.device.is_on(device)) {
            return;
        }
        let mut idle = pool.idle.lock();
        idle.push(IdleQueuePair { resources, link, expiry: Instant::now() + durations::IDLE_QUEUE_PAIR_LIFE });
        if let Some(wake) = &pool.wake
            && (idle.len() == 1 || idle.len() > MOST_IDLE)
        {
            wake.set();
        }
    }

    /// Destroys the idle queue pairs, to free their memory and descriptors. Returns whether there were any.
    pub fn free_idle(&self) -> bool {
        let idle = std::mem::take(&mut *self.idle.lock());
        !idle.is_empty()
    }

    /// Lets go of everything. Returns whether there was anything.
    pub(super) fn clear(&self) -> bool {
        let devices = std::mem::take(&mut *self.devices.lock());
        self.free_idle() || !devices.is_empty()
    }

    /// Call [`QueuePairPool::handle_alarm`] when one of these is readable.
    pub fn alarms(&self) -> Vec<Fd> {
        verbs::removal_alarms()
    }

    pub fn handle_alarm(&self) {
        if verbs::note_removals() {
            self.clear();
        }
    }

    /// Destroys one idle queue pair that has expired, and says when to call again.
    pub fn expire(&self, now: Instant) -> Option<Instant> {
        let mut idle = self.idle.lock();
        let due =
            |idle: &[IdleQueuePair]| idle.first().map(|first| if idle.len() > MOST_IDLE { now } else { first.expiry });
        let expired = due(&idle).is_some_and(|time| time <= now).then(|| idle.remove(0));
        let next = due(&idle);
        drop(idle);
        drop(expired);
        next
    }
}
