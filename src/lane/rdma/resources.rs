//! The parts of a lane that are slow to make: its queue pair and its registered memory. They can serve one connection
//! after another.

#![allow(unsafe_code, reason = "moves the parts out when it is dropped")]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use super::memory::Memory;
use super::size::LaneSize;
use crate::device::Device;
use crate::sys::Result;

/// The fields drop in this order.
pub struct Resources<D: Device> {
    pub device: D,
    pub(super) memory: Memory<D>,
}

impl<D: Device> Resources<D> {
    /// `budget` is the most that all of the process's lanes may pin.
    pub fn new(device: D, lane_size: LaneSize, budget: usize) -> Result<Self> {
        // SAFETY: the device is the first field, so it is dropped before the memory.
        let memory = unsafe { Memory::new(&device, lane_size, budget) }?;
        Ok(Self { device, memory })
    }

    pub fn ring_size(&self) -> usize {
        self.memory.ring_size()
    }

    /// Clears all that the last peer has written. The device must have no peer.
    pub fn wipe(&mut self) {
        self.memory.wipe();
    }
}

/// Resources that go back to their pool, by a callback, when they are dropped.
pub struct PooledResources<D: Device>(ManuallyDrop<(Resources<D>, Recycler<D>)>);

type Recycler<D> = Box<dyn FnOnce(Resources<D>) + Send>;

impl<D: Device> PooledResources<D> {
    pub fn new(resources: Resources<D>, recycle: impl FnOnce(Resources<D>) + Send + 'static) -> Self {
        Self(ManuallyDrop::new((resources, Box::new(recycle))))
    }
}

impl<D: Device> Deref for PooledResources<D> {
    type Target = Resources<D>;

    #[inline]
    fn deref(&self) -> &Resources<D> {
        &self.0.0
    }
}

impl<D: Device> DerefMut for PooledResources<D> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Resources<D> {
        &mut self.0.0
    }
}

impl<D: Device> Drop for PooledResources<D> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let (resources, recycle) = unsafe { ManuallyDrop::take(&mut self.0) };
        recycle(resources);
    }
}
