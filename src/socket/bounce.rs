//! The buffer through which sendfile and splice copy.

#![allow(unsafe_code, reason = "keeps an uninitialised buffer between calls")]

use std::alloc::{Layout, alloc, dealloc};
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::AcqRel;

use crate::sys::allocator;

pub(super) const LARGEST: usize = 1 << 20;
/// Up to this much needs no allocation.
const SMALL: usize = 4 << 10;

/// Lends `work` a buffer for `wanted` bytes. It may be shorter.
pub(super) fn with_buffer<T>(wanted: usize, work: impl FnOnce(&mut [MaybeUninit<u8>]) -> T) -> T {
    let (mut small, mut large) = ([MaybeUninit::uninit(); SMALL], (wanted > SMALL).then(Bounce::take).flatten());
    work(large.as_mut().map_or(&mut small[..], Bounce::bytes))
}

type Block = [MaybeUninit<u8>; LARGEST];

/// A buffer that is used again, so that its registration is too. Putting it there (`Release`) pairs with taking it.
static SPARE: AtomicPtr<Block> = AtomicPtr::new(null_mut());

struct Bounce(NonNull<Block>);

impl Bounce {
    /// `None` while memory is short.
    fn take() -> Option<Self> {
        // SAFETY: a block is not empty.
        let fresh = || NonNull::new(unsafe { alloc(Layout::new::<Block>()) }.cast());
        NonNull::new(SPARE.swap(null_mut(), AcqRel)).or_else(|| (!allocator::is_starved()).then(fresh)?).map(Self)
    }

    fn bytes(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the block is this buffer's alone, and needs no initialising.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Bounce {
    fn drop(&mut self) {
        if let Some(displaced) = NonNull::new(SPARE.swap(self.0.as_ptr(), AcqRel)) {
            // SAFETY: it came from `take`, and nobody has it now.
            unsafe { dealloc(displaced.as_ptr().cast(), Layout::new::<Block>()) };
        }
    }
}
