//! The program's io_uring instances: their layouts, from linux/io_uring.h, and which of them the hooks have seen made.

#![allow(unsafe_code, reason = "reads the program's submission queues")]

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

use once_cell::race::OnceBool;
use rustix::event::{EventfdFlags, eventfd};

use super::fd::{self, Fd};
use super::loader::Object;
use super::lock::{Lock, Rank};
use super::maps::{Area, Backing};
use super::next::Symbol;
use super::thread::Section;

const SETUP_SQPOLL: u32 = 1 << 1;
const SETUP_SQE128: u32 = 1 << 10;
const SETUP_REGISTERED_FD_ONLY: u32 = 1 << 15;
const SETUP_NO_SQARRAY: u32 = 1 << 16;
/// The later flags change how the queue is read.
const KNOWN_SETUP: u32 = (1 << 19) - 1;
const OFFSET_OF_QUEUE: u64 = 0;
const OFFSET_OF_REQUESTS: u64 = 0x1000_0000;

/// `struct io_uring_sqe`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Request {
    pub operation: u8,
    pub flags: u8,
    priority: u16,
    pub fd: Fd,
    pub offset: u64,
    pub address: u64,
    pub len: u32,
    operation_flags: u32,
    user_data: u64,
    buffer_and_personality: u32,
    pub source: Fd,
    more: [u64; 2],
}

const _: () = assert!(size_of::<Request>() == 64);

impl Request {
    /// A request with no arguments, whose completion the program takes for this one's.
    pub fn replacement(&self, operation: u8) -> Self {
        // SAFETY: all zeroes is a request.
        Self { operation, flags: self.flags, user_data: self.user_data, ..unsafe { std::mem::zeroed() } }
    }
}

/// The start of `struct io_uring_params`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Parameters {
    entries: u32,
    _completions: u32,
    flags: u32,
    _others: [u32; 7],
    // Places in the queue's mapping.
    head: u32,
    tail: u32,
    _places: [u32; 4],
    array: u32,
}

impl Parameters {
    /// Otherwise io_uring_setup gives an index into the thread's own table of rings.
    pub fn gives_descriptor(&self) -> bool {
        self.flags & SETUP_REGISTERED_FD_ONLY == 0
    }
}

/// The start of liburing's `struct io_uring`, which is part of its ABI.
#[repr(C)]
pub struct LibraryRing {
    head: usize,
    tail: usize,
    mask: *const u32,
    _counters: [usize; 3],
    array: usize,
    requests: usize,
    /// The requests between these two are filled in, and the kernel has yet to be shown them.
    first_new: u32,
    end_of_new: u32,
    _rest_of_queues: [usize; 15],
    flags: u32,
    pub fd: Fd,
}

const _: () = assert!(std::mem::offset_of!(LibraryRing, flags) == 192);

impl LibraryRing {
    /// Whether the process's liburing has this layout. That of liburing.so.1 is shorter, and differs between releases.
    pub fn is_readable() -> bool {
        static IS_SO: OnceBool = OnceBool::new();
        static SUBMIT: Symbol = Symbol::new("io_uring_submit\0", None);
        /// It came with the layout, in liburing 2.0.
        static WITNESS: Symbol = Symbol::new("__io_uring_sqring_wait\0", None);
        let home = |symbol: &Symbol| Object::at(symbol.address_anywhere()?);
        IS_SO.get_or_init(|| home(&WITNESS).is_some_and(|witness| Some(witness) == home(&SUBMIT)))
    }

    /// # Safety
    /// The ring is set up.
    pub unsafe fn queue(&self) -> Option<Queue> {
        let Self { head, tail, array, requests, flags, .. } = *self;
        // SAFETY: the caller's promise.
        (flags & !KNOWN_SETUP == 0).then(|| Queue { head, tail, array, requests, flags, mask: unsafe { *self.mask } })
    }

    /// The requests that liburing's next submission shows the kernel.
    ///
    /// # Safety
    /// As for [`LibraryRing::queue`].
    pub unsafe fn new_requests(&self) -> impl Iterator<Item = *mut Request> + use<> {
        let (first, count) = (self.first_new, self.end_of_new.wrapping_sub(self.first_new));
        let places = move |queue: Queue| (0..count).map(move |step| queue.request(first.wrapping_add(step)));
        // SAFETY: the caller's promise.
        unsafe { self.queue() }.into_iter().flat_map(places)
    }
}

/// A submission queue, by its addresses in the program's own mappings. One of the library's would keep the ring alive.
#[derive(Clone, Copy)]
pub struct Queue {
    head: usize,
    tail: usize,
    array: usize,
    requests: usize,
    mask: u32,
    flags: u32,
}

impl Queue {
    fn find(inode: u64, Parameters { entries, flags, head, tail, array, .. }: Parameters) -> Option<Self> {
        let areas = Area::all();
        let start = |offset| {
            let is_it = |area: &&Area| (area.backing, area.inode, area.offset) == (Backing::IoUring, inode, offset);
            areas.iter().find(is_it).map(|area| area.range.start)
        };
        let (queue, requests) = (start(OFFSET_OF_QUEUE)?, start(OFFSET_OF_REQUESTS)?);
        let [head, tail, array] = [head, tail, array].map(|place| queue + place as usize);
        Some(Self { head, tail, array, requests, mask: entries - 1, flags })
    }

    fn request(&self, index: u32) -> *mut Request {
        let size = size_of::<Request>() << u32::from(self.flags & SETUP_SQE128 != 0);
        std::ptr::with_exposed_provenance_mut(self.requests + (index & self.mask) as usize * size)
    }

    /// The requests that io_uring_enter would take, if it may take `most`.
    ///
    /// # Safety
    /// The queue stays mapped.
    pub unsafe fn pending(self, most: u32) -> impl Iterator<Item = *mut Request> {
        // SAFETY: the caller's promise. The loads pair with the stores of the program and the kernel.
        let load =
            |address| unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(address)) }.load(Acquire);
        let head = load(self.head);
        let count = load(self.tail).wrapping_sub(head).min(most).min(self.mask + 1);
        let places = (0..count).map(move |step| head.wrapping_add(step) & self.mask);
        let index =
            move |place| if self.flags & SETUP_NO_SQARRAY == 0 { load(self.array + place as usize * 4) } else { place };
        places.map(index).map(move |index| self.request(index))
    }
}

#[derive(Clone, Copy)]
pub enum Ring {
    /// The program has yet to map it.
    Made(Parameters),
    Mapped(Queue),
}

pub(crate) struct Rings {
    by_inode: BTreeMap<u64, Ring>,
    /// How many set-ups have begun, and ended.
    set_ups: (u32, u32),
}

pub(crate) static RINGS: Lock<Rings> = Lock::new(Rank::Rings, Rings { by_inode: BTreeMap::new(), set_ups: (0, 0) });

fn with_rings<T>(work: impl FnOnce(&mut Rings) -> T) -> T {
    let _section = Section::enter();
    work(&mut RINGS.lock())
}

/// A forked child has none of the threads that were setting a ring up.
pub(crate) fn reset_in_child(rings: &mut Rings) {
    rings.set_ups = (0, 0);
}

/// Makes a call that may set a ring up, and [`note`] it.
pub fn during_set_up<T>(call: impl FnOnce() -> T) -> T {
    with_rings(|rings| rings.set_ups.0 += 1);
    let outcome = call();
    with_rings(|rings| rings.set_ups.1 += 1);
    outcome
}

/// Returns whether the new ring's requests can be seen.
pub fn note(fd: Fd, ring: Ring) -> bool {
    /// So many closed rings may be remembered.
    const CROWD: usize = 256;
    let _section = Section::enter();
    // Before Linux 5.12, all rings have the inode that every eventfd has.
    let common =
        fd::TransientFd::open(|| eventfd(0, EventfdFlags::CLOEXEC)).ok().and_then(|event| fd::inode(event.get()));
    let Some(inode) = fd::inode(fd).filter(|&inode| Some(inode) != common) else { return false };
    let (count, is_alone) = with_rings(|rings| (rings.by_inode.len(), rings.set_ups.0 == rings.set_ups.1 + 1));
    if count >= CROWD && count.is_power_of_two() && is_alone {
        let mapped = mapped_rings();
        with_rings(|rings| rings.by_inode.retain(|inode, _| mapped.contains(inode)));
    }
    with_rings(|rings| rings.by_inode.insert(inode, ring));
    // A kernel thread takes the requests of a polled queue with no system call.
    !matches!(ring, Ring::Made(made) if made.flags & (SETUP_SQPOLL | !KNOWN_SETUP) != 0)
}

/// The queue of the ring `fd`, if that is known.
pub fn queue_of(fd: Fd) -> Option<Queue> {
    let (_section, inode) = (Section::enter(), fd::inode(fd)?);
    let queue = match with_rings(|rings| rings.by_inode.get(&inode).copied())? {
        Ring::Mapped(queue) => return Some(queue).filter(|queue| queue.flags & SETUP_SQPOLL == 0),
        Ring::Made(made) if made.flags & (SETUP_SQPOLL | !KNOWN_SETUP) != 0 => return None,
        Ring::Made(made) => Queue::find(inode, made)?,
    };
    with_rings(|rings| rings.by_inode.insert(inode, Ring::Mapped(queue)));
    Some(queue)
}

/// The ring's memory is about to move, so its requests cannot be seen any more.
pub fn forget_place(fd: Fd) {
    with_rings(|rings| fd::inode(fd).and_then(|inode| rings.by_inode.remove(&inode)));
}

fn mapped_rings() -> Vec<u64> {
    Area::all().into_iter().filter(|area| area.backing == Backing::IoUring).map(|area| area.inode).collect()
}

/// Whether the process has a ring that was set up past the hooks, as by a static liburing. `None` while one is being
/// set up.
pub fn has_unknown_ring() -> Option<bool> {
    let mapped = mapped_rings();
    with_rings(|rings| {
        let has_unknown = mapped.iter().any(|inode| !rings.by_inode.contains_key(inode));
        (!has_unknown || rings.set_ups.0 == rings.set_ups.1).then_some(has_unknown)
    })
}
