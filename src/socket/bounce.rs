//! The buffer through which one step of sendfile or splice copies.

#![allow(unsafe_code, reason = "allocates an uninitialised buffer")]

use std::alloc::{Layout, alloc};
use std::mem::MaybeUninit;

use super::spares::Spares;
use crate::sys::allocator;
use crate::sys::thread::Section;

pub(super) const LARGEST: usize = 1 << 20;
/// Up to this much needs no allocation.
const SMALL: usize = 4 << 10;

type Block = [MaybeUninit<u8>; LARGEST];

/// A buffer that is used again keeps its registration.
static SPARES: Spares<Block, 16> = Spares::new();

/// Lends `work` a buffer of at most `wanted` bytes. Signal handlers wait meanwhile, so `work` must not wait as TCP does.
pub(super) fn with_buffer<T>(wanted: usize, work: impl FnOnce(&mut [MaybeUninit<u8>]) -> T) -> T {
    let _section = Section::enter();
    let Some(mut block) = (wanted > SMALL).then(|| SPARES.take().or_else(new_block)).flatten() else {
        return work(&mut [MaybeUninit::uninit(); SMALL][..wanted.min(SMALL)]);
    };
    let outcome = work(&mut block[..wanted.min(LARGEST)]);
    SPARES.put(block);
    outcome
}

/// `None` while memory is short.
fn new_block() -> Option<Box<Block>> {
    // SAFETY: a block is not empty.
    let block = (!allocator::is_starved()).then(|| unsafe { alloc(Layout::new::<Block>()) })?;
    // SAFETY: the memory has a block's layout, and needs no initialising.
    (!block.is_null()).then(|| unsafe { Box::from_raw(block.cast()) })
}
