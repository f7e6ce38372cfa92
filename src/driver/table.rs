//! From a descriptor's number to what the library knows of it, with no lock.

use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr};

use super::pool::Slot;
use super::{Handle, Held};
use crate::sys::private::FD_LIMIT;
use crate::sys::thread::Thread;

/// Storing a slot (`Release`) pairs with the `Acquire` in [`entry`], which makes the slot's lock visible.
static TABLE: [AtomicPtr<Slot>; FD_LIMIT] = [const { AtomicPtr::new(null_mut()) }; FD_LIMIT];
/// No entry lies above this. It only bounds searches.
static HIGHEST: AtomicI32 = AtomicI32::new(-1);

const EPOLL: *mut Slot = std::ptr::without_provenance_mut(1);

#[derive(Clone, Copy)]
pub enum Entry {
    Socket(Handle),
    Epoll,
}

/// The one test that calls on all other descriptors pay for.
#[inline]
pub fn is_tracked(fd: RawFd) -> bool {
    TABLE.get(fd as usize).is_some_and(|cell| !cell.load(Relaxed).is_null())
}

/// Calls from the library's own dependencies find nothing.
#[inline]
pub fn entry(fd: RawFd) -> Option<Entry> {
    match TABLE.get(fd as usize)?.load(Acquire) {
        slot if slot.is_null() || Thread::current().is_inside() => None,
        EPOLL => Some(Entry::Epoll),
        // SAFETY: slots are never freed.
        slot => Some(Entry::Socket(Handle::of(unsafe { &*slot }))),
    }
}

/// Locks the connection behind `fd`, as [`Handle::lock`] does.
#[inline(always)]
pub fn lock(fd: RawFd) -> Option<Held> {
    loop {
        let Entry::Socket(handle) = entry(fd)? else { return None };
        let held = handle.lock();
        // An entry is cleared under its connection's lock, so a match here lasts as long as the lock is held.
        if std::ptr::eq(TABLE[fd as usize].load(Relaxed), handle.slot) && (held.is_some() || handle.is_current()) {
            return held;
        }
    }
}

pub fn can_track(fd: RawFd) -> bool {
    (fd as usize) < FD_LIMIT
}

fn store(fd: RawFd, value: *mut Slot) {
    HIGHEST.fetch_max(fd, Relaxed);
    TABLE[fd as usize].store(value, Release);
}

/// Leaves the entry alone if the number has been given to something else already.
fn clear(fd: RawFd, value: *mut Slot) {
    let _ = TABLE[fd as usize].compare_exchange(value, null_mut(), AcqRel, Relaxed);
}

pub fn set_socket(fd: RawFd, handle: Handle) {
    store(fd, std::ptr::from_ref(handle.slot).cast_mut());
}

pub fn clear_socket(fd: RawFd, handle: Handle) {
    clear(fd, std::ptr::from_ref(handle.slot).cast_mut());
}

pub fn set_epoll(fd: RawFd) {
    store(fd, EPOLL);
}

pub fn clear_epoll(fd: RawFd) {
    clear(fd, EPOLL);
}

/// The tracked descriptors from `first` to `last`.
pub fn within(first: RawFd, last: RawFd) -> impl Iterator<Item = RawFd> {
    (first..=last.min(HIGHEST.load(Relaxed))).filter(|&fd| is_tracked(fd))
}
