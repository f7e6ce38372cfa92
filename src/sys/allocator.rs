//! The library's own heap.
//!
//! A hook may run inside the program's `malloc`, or in a signal handler that interrupted it, so it cannot call it.
//!
//! Rust aborts when an allocation fails, and a program may well reach its limit and cope. So the heap maps a reserve
//! before the first socket is followed. That takes no memory until the kernel refuses more. From then on it serves the
//! connections that exist, and new ones stay on TCP. A lane that is given up meanwhile donates its address range to the
//! heap, so each hand-back frees memory for the next. An allocation for payload may fail, and cannot take the last of
//! the reserve.
//!
//! mlockall and RLIMIT_AS count the reserve in full. So it starts small, and grows with the connections and their lanes.

#![allow(unsafe_code, reason = "an allocator hands out raw memory")]

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use crate::durations;
use dlmalloc::Dlmalloc;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::clock::Instant;
use super::lock::{Lock, Rank};
use super::shortage::Shortage;
use super::thread::Section;

/// The reserve of a process with a few sockets and no lane.
const SMALLEST_RESERVE: usize = 384 << 10;
const RESERVE_STEP: usize = 128 << 10;
/// Room for a dozen hand-backs of full rings at once, or for thousands of connections.
const LARGEST_RESERVE: usize = 8 << 20;

pub(crate) struct Heap {
    usual: Dlmalloc,
    /// The bytes in use in `usual`, and in the library's mappings. A shortage could ask for as much again.
    in_use: usize,
    reserve: Dlmalloc<Reserve>,
    /// The address of the first donated range, or zero.
    donations: usize,
}

/// The start of a range that a lane has left to the heap.
struct DonatedRange {
    len: usize,
    next: usize,
}

pub(crate) static HEAP: Lock<Heap> = Lock::new(
    Rank::Heap,
    Heap { usual: Dlmalloc::new(), in_use: 0, reserve: Dlmalloc::new_with_allocator(Reserve), donations: 0 },
);

// These change under the heap's lock. The reserve never moves once it is in use, so a thread that frees one of its
// blocks sees the final start and size.
static RESERVE_START: AtomicPtr<u8> = AtomicPtr::new(null_mut());
static RESERVE_SIZE: AtomicUsize = AtomicUsize::new(0);
static IS_RESERVE_IN_USE: AtomicBool = AtomicBool::new(false);
static RESERVE_USED: AtomicUsize = AtomicUsize::new(0);
static STARVED_UNTIL: AtomicU64 = AtomicU64::new(0);

/// Gives dlmalloc the whole reserve, once and for good.
struct Reserve;

// SAFETY: the mapping is fresh, it is never unmapped once it has been given, and nothing else uses it.
unsafe impl dlmalloc::Allocator for Reserve {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let start = RESERVE_START.load(Relaxed);
        let whole = RESERVE_SIZE.load(Relaxed);
        let has_none = start.is_null() || size > whole || IS_RESERVE_IN_USE.swap(true, Release);
        if has_none { (null_mut(), 0, 0) } else { (start, whole, 0) }
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        null_mut()
    }

    fn free_part(&self, _: *mut u8, _: usize, _: usize) -> bool {
        false
    }

    fn free(&self, _: *mut u8, _: usize) -> bool {
        false
    }

    fn can_release_part(&self, _: u32) -> bool {
        false
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        4096
    }
}

/// Whether the reserve has room for one more socket, should the kernel refuse memory.
pub fn has_reserve() -> bool {
    with_heap(|heap| {
        heap.grow_reserve();
        if STARVED_UNTIL.load(Relaxed) != 0 && !is_starved() {
            heap.end_shortage();
        }
    });
    let size = RESERVE_SIZE.load(Relaxed);
    size != 0 && (RESERVE_USED.load(Relaxed) < size / 4 || !is_starved())
}

/// The library has made a mapping of this length, whose contents a hand-back may bring to the heap.
pub(super) fn note_mapping(len: usize) {
    with_heap(|heap| {
        heap.in_use += len;
        heap.grow_reserve();
    });
}

/// Whether the kernel has lately refused the heap memory.
pub fn is_starved() -> bool {
    Shortage::Memory.note_if(matches!(STARVED_UNTIL.load(Relaxed), until @ 1.. if Instant::now().0 < until))
}

fn is_in_reserve(block: *mut u8) -> bool {
    // Pairs with the swap in `Reserve::alloc`, so that the start and the size are the last ones.
    IS_RESERVE_IN_USE.load(Acquire)
        && block.addr().wrapping_sub(RESERVE_START.load(Relaxed).addr()) < RESERVE_SIZE.load(Relaxed)
}

pub fn page_size() -> usize {
    // SAFETY: getauxval only reads.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// Gives null if the kernel refuses.
fn map(size: usize) -> *mut u8 {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE;
    // SAFETY: the kernel picks a free address.
    unsafe { mm::mmap_anonymous(null_mut(), size, access, flags) }.unwrap_or_default().cast()
}

/// Makes room for `more` bytes of payload, or returns false.
pub fn make_room(bytes: &mut Vec<u8>, more: usize) -> bool {
    let wanted = bytes.len() + more;
    if wanted <= bytes.capacity() {
        return true;
    }
    let mut larger = Vec::new();
    // Payload leaves a quarter of the reserve.
    let takes_floor = |block| is_in_reserve(block) && RESERVE_USED.load(Relaxed) > RESERVE_SIZE.load(Relaxed) / 4 * 3;
    if larger.try_reserve_exact(wanted.max(bytes.capacity() * 2)).is_err() || takes_floor(larger.as_mut_ptr()) {
        return false;
    }
    larger.append(bytes);
    *bytes = larger;
    true
}

/// Frees a mapping. During a shortage the heap gets its addresses, before another thread could.
///
/// # Safety
/// The range is a whole mapping that [`note_mapping`] has counted, and nothing uses it any more.
pub(super) unsafe fn unmap(start: *mut u8, len: usize) {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    with_heap(|heap| heap.in_use -= len);
    // SAFETY: the caller gives up a whole mapping that nothing uses, so it can be replaced or unmapped. The header is
    // written only to the fresh, writable replacement.
    unsafe {
        if len >= LARGE && is_starved() && mm::mmap_anonymous(start.cast(), len, access, flags).is_ok() {
            with_heap(|heap| {
                start.cast::<DonatedRange>().write(DonatedRange { len, next: heap.donations });
                heap.donations = start.expose_provenance();
            });
        } else {
            let _ = mm::munmap(start.cast(), len);
        }
    }
}

impl Heap {
    /// If the kernel refuses, the reserve stays as it is.
    fn grow_reserve(&mut self) {
        let wanted = (SMALLEST_RESERVE + self.in_use / 4 * 5).next_multiple_of(RESERVE_STEP).min(LARGEST_RESERVE);
        let old = RESERVE_START.load(Relaxed);
        let old_size = RESERVE_SIZE.load(Relaxed);
        if wanted <= old_size || IS_RESERVE_IN_USE.load(Relaxed) {
            return;
        }
        // SAFETY: nothing points into a reserve that has never been in use.
        let enlarge = || unsafe { mm::mremap(old.cast(), old_size, wanted, mm::MremapFlags::MAYMOVE) };
        let start = if old.is_null() { map(wanted) } else { enlarge().unwrap_or_default().cast() };
        if !start.is_null() {
            // SAFETY: the advice changes no contents. Without it, one touched byte could cost a huge page.
            let _ = unsafe { mm::madvise(start.cast(), wanted, mm::Advice::LinuxNoHugepage) };
            RESERVE_START.store(start, Relaxed);
            RESERVE_SIZE.store(wanted, Relaxed);
        }
    }

    /// Cuts a large block from the end of a donated range, or gives null. It is freed as any other mapping.
    fn take_donated(&mut self, size: usize) -> *mut u8 {
        let size = size.next_multiple_of(page_size());
        let mut address = self.donations;
        // SAFETY: each donated range is mapped and the heap's own, and keeps its first page.
        while let Some(range) = unsafe { std::ptr::with_exposed_provenance_mut::<DonatedRange>(address).as_mut() } {
            if range.len > size {
                range.len -= size;
                return std::ptr::with_exposed_provenance_mut(address + range.len);
            }
            address = range.next;
        }
        null_mut()
    }

    fn end_shortage(&mut self) {
        STARVED_UNTIL.store(0, Relaxed);
        while self.donations != 0 {
            let start = std::ptr::with_exposed_provenance_mut::<DonatedRange>(self.donations);
            // SAFETY: each donated range is mapped, belongs to the heap, and starts with its header. Blocks that were
            // cut from it lie beyond its length.
            unsafe {
                let DonatedRange { len, next } = start.read();
                self.donations = next;
                let _ = mm::munmap(start.cast(), len);
            }
        }
    }
}

#[cold]
fn take_from_reserve(layout: Layout) -> *mut u8 {
    with_heap(|heap| {
        STARVED_UNTIL.store((Instant::now() + durations::MEMORY_SHORTAGE).0, Relaxed);
        let donated = if is_large(layout) { heap.take_donated(layout.size()) } else { null_mut() };
        if !donated.is_null() {
            return donated;
        }
        // SAFETY: the layout is valid.
        let block = unsafe { heap.reserve.malloc(layout.size(), layout.align()) };
        RESERVE_USED.fetch_add(if block.is_null() { 0 } else { layout.size() }, Relaxed);
        block
    })
}

/// The shim's global allocator.
pub struct Allocator;

fn with_heap<T>(work: impl FnOnce(&mut Heap) -> T) -> T {
    let _section = Section::enter();
    work(&mut HEAP.lock())
}

/// A block of this size has a mapping of its own, so that freeing it gives the memory back.
const LARGE: usize = 32 << 10;

fn is_large(layout: Layout) -> bool {
    layout.size() >= LARGE && layout.align() <= 4096
}

// SAFETY: each block has the layout's size and alignment, and comes from a mapping of its own or from dlmalloc under
// the lock.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let block = match is_large(layout) {
            true => map(layout.size()),
            false => with_heap(|heap| {
                // SAFETY: the layout is valid.
                let block = unsafe { heap.usual.malloc(layout.size(), layout.align()) };
                heap.in_use += if block.is_null() { 0 } else { layout.size() };
                block
            }),
        };
        if block.is_null() { take_from_reserve(layout) } else { block }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is from `alloc` with this layout, and its address and layout lead back to where it came
        // from.
        unsafe {
            match is_large(layout) {
                _ if is_in_reserve(block) => with_heap(|heap| {
                    RESERVE_USED.fetch_sub(layout.size(), Relaxed);
                    heap.reserve.free(block, layout.size(), layout.align());
                }),
                true => _ = mm::munmap(block.cast(), layout.size()),
                false => with_heap(|heap| {
                    heap.in_use -= layout.size();
                    heap.usual.free(block, layout.size(), layout.align());
                }),
            }
        }
    }
}
