//! What is kept between lanes, since a card takes milliseconds to make it: open devices, and spare queue pairs with their
//! rings. A spare serves only the peer that it was made for.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::device::verbs::{self, Context, Verbs};
use crate::lane::rdma::{PooledResources, Resources};
use crate::link::Link;
use crate::sys::clock::Instant;
use crate::sys::eventfd::EventFd;
use crate::sys::fd::Fd;
use crate::sys::lock::{Lock, Rank};

/// How long a spare is kept. It holds pinned memory and a descriptor.
const SHELF_LIFE: Duration = Duration::from_secs(2);
const MOST_SPARES: usize = 64;

struct Spare {
    resources: Resources<Verbs>,
    link: Arc<Link>,
    expiry: Instant,
}

/// It belongs to the thread that makes lanes, and goes with it. Nothing is destroyed under its locks.
pub struct Stock {
    devices: Lock<Vec<Arc<Context>>>,
    /// The oldest is first.
    spares: Lock<Vec<Spare>>,
    /// Set when [`Stock::tend`] has something new to time.
    wake: Option<Arc<EventFd>>,
}

impl Default for Stock {
    fn default() -> Self {
        Self { devices: Lock::new(Rank::Devices, Vec::new()), spares: Lock::new(Rank::Spares, Vec::new()), wake: None }
    }
}

impl Stock {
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

    /// Gives the oldest of the largest, since the peer is likeliest to be done with that.
    pub(super) fn take(&self, link: &Arc<Link>, device: &Arc<Context>) -> Option<Resources<Verbs>> {
        let mut spares = self.spares.lock();
        let fits =
            |(_, spare): &(usize, &Spare)| Arc::ptr_eq(&spare.link, link) && spare.resources.device.is_on(device);
        let (place, _) =
            spares.iter().enumerate().filter(fits).rev().max_by_key(|(_, spare)| spare.resources.ring_size())?;
        Some(spares.remove(place).resources)
    }

    /// The parts come back here once their lane, or their try at one, is over.
    pub(super) fn lend(self: &Arc<Self>, resources: Resources<Verbs>, link: Arc<Link>) -> PooledResources<Verbs> {
        let stock = Arc::downgrade(self);
        PooledResources::new(resources, move |resources| Self::take_back(&stock, resources, link))
    }

    fn take_back(stock: &Weak<Self>, mut resources: Resources<Verbs>, link: Arc<Link>) {
        let Some(stock) = stock.upgrade() else { return };
        resources.device.detach();
        // A device that is no longer kept may be on its way out.
        if !resources.device.is_reusable() || !stock.devices.lock().iter().any(|device| resources.device.is_on(device))
        {
            return;
        }
        let mut spares = stock.spares.lock();
        spares.push(Spare { resources, link, expiry: Instant::now() + SHELF_LIFE });
        if spares.len() == 1 || spares.len() > MOST_SPARES {
            stock.wake.iter().for_each(|wake| wake.set());
        }
    }

    /// Destroys the spares, to free their memory and descriptors. Returns whether there were any.
    pub fn free_spares(&self) -> bool {
        let spares = std::mem::take(&mut *self.spares.lock());
        !spares.is_empty()
    }

    /// Lets go of everything. Returns whether there was anything.
    pub(super) fn clear(&self) -> bool {
        let devices = std::mem::take(&mut *self.devices.lock());
        self.free_spares() || !devices.is_empty()
    }

    /// Call [`Stock::handle_alarm`] when one of these is readable.
    pub fn alarms(&self) -> Vec<Fd> {
        verbs::removal_alarms()
    }

    pub fn handle_alarm(&self) {
        if verbs::note_removals() {
            self.clear();
        }
    }

    /// Destroys one spare that is due, and says when to call again.
    pub fn tend(&self, now: Instant) -> Option<Instant> {
        let mut spares = self.spares.lock();
        let due =
            |spares: &[Spare]| spares.first().map(|first| if spares.len() > MOST_SPARES { now } else { first.expiry });
        let expired = due(&spares).is_some_and(|time| time <= now).then(|| spares.remove(0));
        let next = due(&spares);
        drop(spares);
        drop(expired);
        next
    }
}
