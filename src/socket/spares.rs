//! Things that are costly to make, kept for the next thread that needs one for a moment.

#![allow(unsafe_code, reason = "keeps boxes with no lock")]

use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Putting one in a place (`Release`) pairs with taking it.
pub(super) struct Spares<T: Send, const PLACES: usize>([AtomicPtr<T>; PLACES]);

impl<T: Send, const PLACES: usize> Spares<T, PLACES> {
    pub const fn new() -> Self {
        Self([const { AtomicPtr::new(null_mut()) }; PLACES])
    }

    pub fn take(&self) -> Option<Box<T>> {
        let filled = self.0.iter().filter(|place| !place.load(Relaxed).is_null());
        let spare = filled.map(|place| place.swap(null_mut(), Acquire)).find(|spare| !spare.is_null())?;
        // SAFETY: the pointer is from `Box::into_raw`, and the swap has given it to this thread alone.
        Some(unsafe { Box::from_raw(spare) })
    }

    /// Drops it if every place is taken.
    pub fn put(&self, spare: Box<T>) {
        let spare = Box::into_raw(spare);
        if !self.0.iter().any(|place| place.compare_exchange(null_mut(), spare, Release, Relaxed).is_ok()) {
            // SAFETY: no place has got the pointer.
            drop(unsafe { Box::from_raw(spare) });
        }
    }
}
