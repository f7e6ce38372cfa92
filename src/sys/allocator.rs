//! The library's own heap.
//!
//! A hook may run inside the program's `malloc`, or in a signal handler that interrupted it, so it cannot call it.

use std::alloc::{GlobalAlloc, Layout};

use dlmalloc::Dlmalloc;

use super::lock::Lock;
use super::task::Section;

pub(crate) static HEAP: Lock<Dlmalloc> = Lock::new(Dlmalloc::new());

/// The shim's global allocator.
pub struct Allocator;

fn with_heap<T>(work: impl FnOnce(&mut Dlmalloc) -> T) -> T {
    let _section = Section::enter();
    work(&mut HEAP.lock())
}

// SAFETY: each method forwards its caller's promises to dlmalloc, under the lock.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        with_heap(|heap| unsafe { heap.malloc(layout.size(), layout.align()) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: see above.
        with_heap(|heap| unsafe { heap.free(block, layout.size(), layout.align()) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: see above.
        with_heap(|heap| unsafe { heap.realloc(block, layout.size(), layout.align(), size) })
    }
}
