//! The library's own heap.
//!
//! A hook may run inside the program's `malloc`, or in a signal handler that interrupted it, so it cannot call it.

use std::alloc::{GlobalAlloc, Layout};

use dlmalloc::Dlmalloc;

use super::lock::Lock;
use super::syscall;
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
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: see above.
        unsafe {
            match is_large(layout) {
                true => syscall!(SYS_mmap, 0, layout.size(), access, flags, usize::MAX).unwrap_or(0) as *mut u8,
                false => with_heap(|heap| heap.malloc(layout.size(), layout.align())),
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: see above.
        unsafe {
            match is_large(layout) {
                true => _ = syscall!(SYS_munmap, block, layout.size()),
                false => with_heap(|heap| heap.free(block, layout.size(), layout.align())),
            }
        }
    }
}
