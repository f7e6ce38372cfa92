//! From a descriptor's number to what the library knows of it, with no lock.

#![allow(unsafe_code, reason = "the table holds raw pointers to slots")]

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr};

use once_cell::race::OnceBox;

use super::pool::Slot;
use super::{Handle, Locked, vforked};
use crate::sys::extent::FD_LIMIT;
use crate::sys::fd::Fd;
use crate::sys::thread::Thread;

/// Storing a slot (`Release`) pairs with the `Acquire` in [`raw_entry`], which makes the slot's lock visible.
type Cell = AtomicPtr<Slot>;

/// Higher numbers get their cells a block at a time, since mlockall and RLIMIT_AS count even untouched addresses.
const LOW: usize = 16 << 10;
const BLOCK: usize = 4 << 10;

static LOW_CELLS: [Cell; LOW] = [const { AtomicPtr::new(null_mut()) }; LOW];
static BLOCKS: [OnceBox<[Cell; BLOCK]>; FD_LIMIT / BLOCK] = [const { OnceBox::new() }; FD_LIMIT / BLOCK];
/// No entry lies above this. It only bounds searches.
static HIGHEST: AtomicI32 = AtomicI32::new(-1);

const EPOLL: *mut Slot = std::ptr::without_provenance_mut(1);

#[derive(Clone, Copy)]
pub enum Entry {
    Socket(Handle),
    Epoll,
}

#[inline(always)]
fn cell(fd: Fd) -> Option<&'static Cell> {
    let index = fd.index();
    LOW_CELLS.get(index).or_else(|| Some(&BLOCKS.get(index / BLOCK)?.get()?[index % BLOCK]))
}

#[cold]
fn new_cell(fd: Fd) -> &'static Cell {
    // An array would be made on the stack, which may be a small one.
    let block =
        || Vec::from_iter((0..BLOCK).map(|_| Cell::default())).try_into().expect("it has the length of a block");
    &BLOCKS[fd.index() / BLOCK].get_or_init(block)[fd.index() % BLOCK]
}

/// The one test that calls on all other descriptors pay for.
#[inline]
pub fn is_tracked(fd: Fd) -> bool {
    cell(fd).is_some_and(|cell| !cell.load(Relaxed).is_null())
}

#[inline]
fn raw_entry(cell: &Cell) -> Option<Entry> {
    match cell.load(Acquire) {
        slot if slot.is_null() || Thread::current().is_inside() => None,
        EPOLL => Some(Entry::Epoll),
        // SAFETY: slots are never freed.
        slot => Some(Entry::Socket(Handle::of(unsafe { &*slot }))),
    }
}

/// Calls from the library's own dependencies find nothing, and nor does a child of vfork.
#[inline]
pub fn entry(fd: Fd) -> Option<Entry> {
    entry_in(cell(fd)?, fd)
}

#[inline]
fn entry_in(cell: &Cell, fd: Fd) -> Option<Entry> {
    raw_entry(cell).filter(|_| !escapes_in_vfork_child(fd))
}

/// Returns whether the caller is such a child, and if so gets `fd` ready for use by the kernel alone.
#[inline]
pub fn escapes_in_vfork_child(fd: Fd) -> bool {
    let is_child = vforked::is_child();
    if is_child && let Some(Entry::Socket(handle)) = cell(fd).and_then(raw_entry) {
        vforked::request_escape(handle, fd);
    }
    is_child
}

/// Locks the connection behind `fd`, as [`Handle::lock`] does.
#[inline(always)]
pub fn lock(fd: Fd) -> Option<Locked> {
    let cell = cell(fd)?;
    loop {
        let Entry::Socket(handle) = entry_in(cell, fd)? else { return None };
        let locked = handle.lock();
        // An entry is cleared under its connection's lock, so a match here lasts as long as the lock is held.
        if std::ptr::eq(cell.load(Relaxed), handle.slot) && (locked.is_some() || handle.is_current()) {
            return locked;
        }
    }
}

/// The connection behind `fd`. It may have ended by the time that it is locked.
#[inline]
pub fn handle(fd: Fd) -> Option<Handle> {
    if let Entry::Socket(handle) = entry(fd)? { Some(handle) } else { None }
}

/// Makes a fresh connection for the socket `fd`.
pub fn insert(fd: Fd, options: super::Options) -> Locked {
    let locked = Handle::create(fd, options);
    set_socket(fd, locked.handle());
    locked
}

pub fn can_track(fd: Fd) -> bool {
    fd.index() < FD_LIMIT
}

fn store(fd: Fd, value: *mut Slot) {
    HIGHEST.fetch_max(fd.0, Relaxed);
    cell(fd).unwrap_or_else(|| new_cell(fd)).store(value, Release);
}

/// Leaves the entry alone if the number has been given to something else already.
fn clear(fd: Fd, value: *mut Slot) {
    let _ = cell(fd).map(|cell| cell.compare_exchange(value, null_mut(), AcqRel, Relaxed));
}

pub(super) fn set_socket(fd: Fd, handle: Handle) {
    store(fd, std::ptr::from_ref(handle.slot).cast_mut());
}

pub(super) fn clear_socket(fd: Fd, handle: Handle) {
    clear(fd, std::ptr::from_ref(handle.slot).cast_mut());
}

pub(super) fn set_epoll(fd: Fd) {
    store(fd, EPOLL);
}

pub(super) fn clear_epoll(fd: Fd) {
    clear(fd, EPOLL);
}

/// The descriptors of all connections.
pub fn sockets() -> impl Iterator<Item = Fd> {
    within(Fd(0), Fd(i32::MAX)).filter(|&fd| cell(fd).is_some_and(|cell| cell.load(Relaxed) != EPOLL))
}

/// The tracked descriptors from `first` to `last`.
pub fn within(first: Fd, last: Fd) -> impl Iterator<Item = Fd> {
    (first.0..=last.0.min(HIGHEST.load(Relaxed))).map(Fd).filter(|&fd| is_tracked(fd))
}
