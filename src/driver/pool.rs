//! Where connections live. A slot is reused but never freed, so a stale handle is safe to hold.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::Connection;
use crate::sys::lock::{Guard, Lock};
use crate::sys::thread::Section;

pub struct Slot {
    connection: Lock<Option<Connection>>,
    /// Changes, under the lock, when a connection ends. Without the lock it is a hint.
    generation: AtomicU32,
    /// Whether the connection is open, as of the last unlock. It guards no other memory.
    is_followed: AtomicBool,
    index: u32,
}

struct Pool {
    slots: Vec<&'static Slot>,
    free: Vec<&'static Slot>,
}

static POOL: Lock<Pool> = Lock::new(Pool { slots: Vec::new(), free: Vec::new() });

/// Whether a connection has ever been made. It guards no other memory.
static IS_USED: AtomicBool = AtomicBool::new(false);

pub fn is_unused() -> bool {
    !IS_USED.load(Relaxed)
}

/// Names one connection, which may have ended since.
#[derive(Clone, Copy)]
pub struct Handle {
    pub(super) slot: &'static Slot,
    generation: u32,
}

impl Handle {
    pub fn create(connection: Connection) -> Held {
        let _section = Section::enter();
        IS_USED.store(true, Relaxed);
        let slot = {
            let mut pool = POOL.lock();
            pool.free.pop().unwrap_or_else(|| {
                let slot = Slot {
                    connection: Lock::new(None),
                    generation: AtomicU32::new(0),
                    is_followed: AtomicBool::new(false),
                    index: pool.slots.len() as u32,
                };
                let slot = &*Box::leak(Box::new(slot));
                pool.slots.push(slot);
                slot
            })
        };
        let mut held = Held::of(slot);
        *held.content_mut() = Some(connection);
        held
    }

    /// Whatever lives at `index` now. A forked child has the same indexes as its parent.
    pub fn at(index: u32) -> Option<Self> {
        let _section = Section::enter();
        POOL.lock().slots.get(index as usize).copied().map(Self::of)
    }

    #[inline]
    pub(super) fn of(slot: &'static Slot) -> Self {
        Self { slot, generation: slot.generation.load(Relaxed) }
    }

    pub fn index(self) -> u32 {
        self.slot.index
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.slot.generation.load(Relaxed) == self.generation
    }

    /// [`Connection::is_open`], without the lock.
    #[inline]
    pub fn is_followed(self) -> bool {
        self.slot.is_followed.load(Relaxed)
    }

    /// Locks the connection. If forked processes share it, its stream may be out of date, and must not be used.
    #[inline]
    pub fn lock(self) -> Option<Held> {
        let held = Held::of(self.slot);
        (self.is_current() && held.content().is_some()).then_some(held)
    }

    /// Locks the connection for use, and waits for any other process to let go of it.
    #[inline]
    pub fn claim(self) -> Option<Held> {
        self.lock()?.claimed()
    }
}

/// A locked connection. Unlocking it passes its changes on to all who watch it.
///
/// It is two words and no guard, so that it stays in registers on the data path.
pub struct Held {
    /// Its lock is held.
    slot: &'static Slot,
    _section: Section,
}

impl Held {
    #[inline]
    fn of(slot: &'static Slot) -> Self {
        let section = Section::enter();
        slot.connection.hold();
        Self { slot, _section: section }
    }

    #[inline]
    fn content(&self) -> &Option<Connection> {
        // SAFETY: the lock is held for as long as `self` is borrowed.
        unsafe { &*self.slot.connection.value() }
    }

    #[inline]
    fn content_mut(&mut self) -> &mut Option<Connection> {
        // SAFETY: as above.
        unsafe { &mut *self.slot.connection.value() }
    }

    #[inline]
    pub fn handle(&self) -> Handle {
        Handle::of(self.slot)
    }

    /// As [`Handle::claim`], which may unlock meanwhile.
    #[inline]
    pub fn claimed(self) -> Option<Self> {
        if self.is_ours() { Some(self) } else { super::share::claim(self) }
    }

    /// Brings the epoll registrations up to date before the lock is given up.
    #[inline]
    pub fn follow_interests(&mut self) {
        if self.has_news() {
            self.update_interests();
        }
    }
}

impl Slot {
    /// Passes the connection's news on, and unlocks it.
    #[cold]
    fn publish(&'static self, mut guard: Guard<'_, Option<Connection>>) {
        let has_ended = guard.as_mut().is_some_and(|connection| connection.publish(Handle::of(self)));
        if has_ended {
            *guard = None;
            self.generation.fetch_add(1, Relaxed);
        }
        self.is_followed.store(guard.as_ref().is_some_and(Connection::is_open), Relaxed);
        // The pool's lock comes before a connection's.
        drop(guard);
        if has_ended {
            POOL.lock().free.push(self);
        }
    }
}

impl Deref for Held {
    type Target = Connection;

    #[inline]
    fn deref(&self) -> &Connection {
        self.content().as_ref().expect("only an occupied slot is handed out")
    }
}

impl DerefMut for Held {
    #[inline]
    fn deref_mut(&mut self) -> &mut Connection {
        self.content_mut().as_mut().expect("only an occupied slot is handed out")
    }
}

impl Drop for Held {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `Held::of` took the lock, and only this gives it up.
        let guard = unsafe { self.slot.connection.resume() };
        if guard.as_ref().is_some_and(Connection::has_news) {
            self.slot.publish(guard);
        }
    }
}

/// A handle for every connection, and for some free slots.
pub fn all() -> Vec<Handle> {
    let _section = Section::enter();
    POOL.lock().slots.iter().copied().map(Handle::of).collect()
}

/// Takes the pool's lock and every connection's, for a fork.
pub fn hold_all() {
    let pool = POOL.lock();
    pool.slots.iter().for_each(|slot| slot.connection.hold());
    std::mem::forget(pool);
}

/// Visits every connection.
///
/// # Safety
/// Only between [`hold_all`] and [`release_all`].
pub unsafe fn each_held(mut visit: impl FnMut(&mut Connection)) {
    // SAFETY: the caller's promise. No guard is dropped, so every lock stays held.
    let pool = std::mem::ManuallyDrop::new(unsafe { POOL.resume() });
    for &slot in &pool.slots {
        // SAFETY: as above.
        let mut guard = std::mem::ManuallyDrop::new(unsafe { slot.connection.resume() });
        if let Some(connection) = guard.as_mut() {
            visit(connection);
        }
    }
}

/// # Safety
/// Once after each [`hold_all`], in the parent and in the child.
pub unsafe fn release_all() {
    // SAFETY: the caller's promise.
    unsafe { POOL.resume().slots.iter().for_each(|slot| drop(slot.connection.resume())) };
}
