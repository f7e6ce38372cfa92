//! The library's own heap.
//!
//! A hook may run inside the program's `malloc`, or in a signal handler that interrupted it, so it cannot call it.

#![allow(unsafe_code, reason = "an allocator hands out raw memory")]

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::null_mut;

use dlmalloc::Dlmalloc;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::lock::Lock;
use super::thread::Section;

pub(crate) static HEAP: Lock<Dlmalloc> = Lock::new(Dlmalloc::new());

/// The shim's global allocator.
pub struct Allocator;

fn with_heap<T>(work: impl FnOnce(&mut Dlmalloc) -> T) -> T {
    let _section = Section::enter();
    work(&mut HEAP.lock())
}

/// A block of this size has a mapping of its own, so that freeing it gives the memory back.
const LARGE: usize = 32 << 10;

fn is_large(layout: Layout) -> bool {
    layout.size() >= LARGE && layout.align() <= 4096
}

// SAFETY: each method forwards its caller's promises to the kernel, or to dlmalloc under the lock.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        // SAFETY: see above.
        unsafe {
            match is_large(layout) {
                true => mm::mmap_anonymous(null_mut(), layout.size(), access, flags).unwrap_or_default().cast(),
                false => with_heap(|heap| heap.malloc(layout.size(), layout.align())),
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: see above.
        unsafe {
            match is_large(layout) {
                true => _ = mm::munmap(block.cast(), layout.size()),
                false => with_heap(|heap| heap.free(block, layout.size(), layout.align())),
            }
        }
    }
}
