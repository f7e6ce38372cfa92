//! The program's io_uring instances: how to read their submission queues, and which of them the hooks saw set up.

#![allow(unsafe_code, reason = "reads the program's submission queues")]

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

use linux_raw_sys::io_uring::{
    IORING_OFF_SQ_RING, IORING_OFF_SQES, IORING_SETUP_NO_SQARRAY, IORING_SETUP_SQE128, IORING_SETUP_SQPOLL,
    io_uring_params, io_uring_sqe,
};
use once_cell::race::OnceBool;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io_uring::IoringSqeFlags;

use super::fd::{self, Fd};
use super::loader::Object;
use super::lock::{Lock, Rank};
use super::maps::{Area, Backing};
use super::next::Symbol;
use super::thread::Section;

/// The set-up flags up to IORING_SETUP_CQE_MIXED. Later ones change how the submission queue is read.
const KNOWN_SETUP: u32 = (1 << 19) - 1;

/// A submission queue entry. rustix's type cannot be used, since its opcode is an enum and a program may write any.
#[repr(transparent)]
pub struct Request(io_uring_sqe);

impl Request {
    pub fn opcode(&self) -> u8 {
        self.0.opcode
    }

    pub fn flags(&self) -> IoringSqeFlags {
        IoringSqeFlags::from_bits_retain(self.0.flags)
    }

    pub fn fd(&self) -> Fd {
        Fd(self.0.fd)
    }

    pub fn length(&self) -> u32 {
        self.0.len
    }

    pub fn offset(&self) -> u64 {
        // SAFETY: the entry is initialised, and any bits are a valid `u64`.
        unsafe { self.0.__bindgen_anon_1.off }
    }

    pub fn address(&self) -> u64 {
        // SAFETY: the entry is initialised, and any bits are a valid `u64`.
        unsafe { self.0.__bindgen_anon_2.addr }
    }

    /// The descriptor that a splice reads from.
    pub fn splice_source(&self) -> Fd {
        // SAFETY: the entry is initialised, and any bits are a valid `i32`.
        Fd(unsafe { self.0.__bindgen_anon_5.splice_fd_in })
    }

    pub fn set_length(&mut self, length: u32) {
        self.0.len = length;
    }

    pub fn set_offset(&mut self, offset: u64) {
        self.0.__bindgen_anon_1.off = offset;
    }

    /// Turns it into another operation with `address` as its only argument. The flags and the user data stay, so the
    /// program takes the completion for that of its own request.
    pub fn replace(&mut self, opcode: u8, address: u64) {
        // SAFETY: an entry holds only integers, so all zeroes is valid.
        let empty = unsafe { std::mem::zeroed() };
        self.0 = io_uring_sqe { opcode, flags: self.0.flags, user_data: self.0.user_data, ..empty };
        self.0.__bindgen_anon_2.addr = address;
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
    /// liburing's `sqe_head` and `sqe_tail`: the requests between them are filled in, but not yet submitted.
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
        static IS_READABLE: OnceBool = OnceBool::new();
        static SUBMIT: Symbol = Symbol::new("io_uring_submit\0", None);
        /// This function and this layout both first appeared in liburing 2.0.
        static SINCE_2_0: Symbol = Symbol::new("__io_uring_sqring_wait\0", None);
        let home = |symbol: &Symbol| Object::at(symbol.address_anywhere()?);
        IS_READABLE.get_or_init(|| home(&SINCE_2_0).is_some_and(|object| Some(object) == home(&SUBMIT)))
    }

    /// # Safety
    /// The ring is set up.
    pub unsafe fn queue(&self) -> Option<Queue> {
        let Self { head, tail, array, requests, flags, .. } = *self;
        // SAFETY: in a ring that is set up, `mask` points into the mapped submission queue.
        (flags & !KNOWN_SETUP == 0).then(|| Queue { head, tail, array, requests, flags, mask: unsafe { *self.mask } })
    }

    /// The requests that liburing's next submission passes to the kernel.
    ///
    /// # Safety
    /// The ring is set up.
    pub unsafe fn new_requests(&self) -> impl Iterator<Item = *mut Request> + use<> {
        let first = self.first_new;
        let count = self.end_of_new.wrapping_sub(self.first_new);
        let places = move |queue: Queue| (0..count).map(move |step| queue.request(first.wrapping_add(step)));
        // SAFETY: the ring is set up, which is all that `queue` needs.
        unsafe { self.queue() }.into_iter().flat_map(places)
    }
}

/// A submission queue, by its addresses in the program's own mappings. A mapping of the library's own would keep
/// the ring alive after the program had closed it.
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
    fn find(inode: u64, made: io_uring_params) -> Option<Self> {
        let areas = Area::all();
        let start = |offset| {
            let is_it = |area: &&Area| (area.backing, area.inode, area.offset) == (Backing::IoUring, inode, offset);
            areas.iter().find(is_it).map(|area| area.range.start)
        };
        let queue = start(IORING_OFF_SQ_RING.into())?;
        let requests = start(IORING_OFF_SQES.into())?;
        let [head, tail, array] =
            [made.sq_off.head, made.sq_off.tail, made.sq_off.array].map(|offset| queue + offset as usize);
        Some(Self { head, tail, array, requests, mask: made.sq_entries - 1, flags: made.flags })
    }

    fn request(&self, index: u32) -> *mut Request {
        let size = size_of::<Request>() << u32::from(self.flags & IORING_SETUP_SQE128 != 0);
        std::ptr::with_exposed_provenance_mut(self.requests + (index & self.mask) as usize * size)
    }

    /// The requests that io_uring_enter would submit, given `most` as its `to_submit`.
    ///
    /// # Safety
    /// The queue stays mapped.
    pub unsafe fn pending(self, most: u32) -> impl Iterator<Item = *mut Request> {
        // SAFETY: each address is that of an aligned `u32` in the queue, which stays mapped. Acquire pairs with the
        // program's release of the tail, and the kernel's of the head.
        let load =
            |address| unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(address)) }.load(Acquire);
        let head = load(self.head);
        let count = load(self.tail).wrapping_sub(head).min(most).min(self.mask + 1);
        let places = (0..count).map(move |step| head.wrapping_add(step) & self.mask);
        let index = move |place| {
            if self.flags & IORING_SETUP_NO_SQARRAY == 0 { load(self.array + place as usize * 4) } else { place }
        };
        places.map(index).map(move |index| self.request(index))
    }
}

#[derive(Clone, Copy)]
pub enum Ring {
    /// The program has yet to map it.
    Made(io_uring_params),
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

/// Records a new ring. Returns whether the hooks will be able to read its requests.
pub fn note(fd: Fd, ring: Ring) -> bool {
    /// From this many entries on, those of closed rings are removed each time that the table doubles.
    const PRUNE_FROM: usize = 256;
    let _section = Section::enter();
    // Before Linux 5.12, all rings have the inode that every eventfd has.
    let common =
        fd::TransientFd::open(|| eventfd(0, EventfdFlags::CLOEXEC)).ok().and_then(|event| fd::inode(event.get()));
    let Some(inode) = fd::inode(fd).filter(|&inode| Some(inode) != common) else { return false };
    let (count, is_alone) = with_rings(|rings| (rings.by_inode.len(), rings.set_ups.0 == rings.set_ups.1 + 1));
    if count >= PRUNE_FROM && count.is_power_of_two() && is_alone {
        let mapped = mapped_rings();
        with_rings(|rings| rings.by_inode.retain(|inode, _| mapped.contains(inode)));
    }
    with_rings(|rings| rings.by_inode.insert(inode, ring));
    // A kernel thread takes the requests of a polled queue with no system call.
    !matches!(ring, Ring::Made(made) if made.flags & (IORING_SETUP_SQPOLL | !KNOWN_SETUP) != 0)
}

/// The queue of the ring `fd`, if that is known.
pub fn queue_of(fd: Fd) -> Option<Queue> {
    let _section = Section::enter();
    let inode = fd::inode(fd)?;
    let queue = match with_rings(|rings| rings.by_inode.get(&inode).copied())? {
        Ring::Mapped(queue) => return Some(queue).filter(|queue| queue.flags & IORING_SETUP_SQPOLL == 0),
        Ring::Made(made) if made.flags & (IORING_SETUP_SQPOLL | !KNOWN_SETUP) != 0 => return None,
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
