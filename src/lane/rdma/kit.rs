//! The dear parts of a lane: its queue pair and its registered memory. They can serve one connection after another.

#![allow(unsafe_code, reason = "moves the parts out when it is dropped")]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use super::memory::Memory;
use super::shape::Shape;
use crate::device::Device;
use crate::sys::Result;

/// The fields drop in this order.
pub struct Parts<D: Device> {
    pub device: D,
    pub(super) memory: Memory<D>,
}

impl<D: Device> Parts<D> {
    /// `budget` is the most that all of the process's lanes may pin.
    pub fn new(device: D, shape: Shape, budget: usize) -> Result<Self> {
        // SAFETY: the device is the first field.
        let memory = unsafe { Memory::new(&device, shape, budget) }?;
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

/// Parts that go to their keeper once their lane is done with them.
pub struct Kit<D: Device>(ManuallyDrop<(Parts<D>, Keeper<D>)>);

type Keeper<D> = Box<dyn FnOnce(Parts<D>) + Send>;

impl<D: Device> Kit<D> {
    pub fn new(parts: Parts<D>, keeper: impl FnOnce(Parts<D>) + Send + 'static) -> Self {
        Self(ManuallyDrop::new((parts, Box::new(keeper))))
    }
}

impl<D: Device> Deref for Kit<D> {
    type Target = Parts<D>;

    #[inline]
    fn deref(&self) -> &Parts<D> {
        &self.0.0
    }
}

impl<D: Device> DerefMut for Kit<D> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Parts<D> {
        &mut self.0.0
    }
}

impl<D: Device> Drop for Kit<D> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let (parts, keeper) = unsafe { ManuallyDrop::take(&mut self.0) };
        keeper(parts);
    }
}
