//! Lets a fork pass over the connections that have not been used since the last one. Each page that either process
//! writes to after a fork is copied, and that would be most of the cost of a fork with many connections.
//!
//! A fork takes the lock of each used slot, and *parks* it: the lock stays held, by no thread. Whoever wants it next
//! takes it over under the pool's lock, and lists the slot as used again. So the data path has no step more.
//!
//! A child finds every slot parked. It resets its connections when it first uses one, which most children never do.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::{POOL, Pool, Slot};
use crate::connection::Connection;
use crate::sys::clock::Instant;
use crate::sys::lock::Hold;
use crate::sys::thread::Section;

/// In a child that has yet to reset its connections, the time of the fork, and otherwise zero. It changes under the
/// pool's lock, and whoever reads zero sees the reset.
static FORKED_AT: AtomicU64 = AtomicU64::new(0);

/// A thread counts itself and then looks at the flag, and a fork sets the flag and then looks at the count. So no thread
/// sleeps on a parked lock.
#[derive(Default)]
pub(super) struct Parking {
    /// It changes under the pool's lock.
    is_parked: AtomicBool,
    waiters: AtomicU32,
}

impl Slot {
    /// Takes a lock that is not free.
    #[cold]
    pub(super) fn hold_after_wait(&'static self) {
        // The reset sets the count to zero.
        finish_fork();
        self.parking.waiters.fetch_add(1, SeqCst);
        if self.parking.is_parked.load(SeqCst) {
            self.unpark();
        }
        self.connection.hold();
        self.parking.waiters.fetch_sub(1, SeqCst);
    }

    fn unpark(&'static self) {
        let mut pool = POOL.lock();
        if self.parking.is_parked.swap(false, SeqCst) {
            pool.used.push(self);
            // SAFETY: a parked lock is held by no thread, and the swap has made it this one's.
            drop(unsafe { self.connection.take_over() });
        }
    }

    /// Parks a lock that the caller holds. If it `minds_waiters` and there is one, it lets go and returns false.
    ///
    /// # Safety
    /// The caller holds this lock and the pool's.
    unsafe fn park(&self, minds_waiters: bool) -> bool {
        self.parking.is_parked.store(true, SeqCst);
        let is_parked = !minds_waiters || self.parking.waiters.load(SeqCst) == 0;
        if is_parked {
            self.connection.leave_held();
        } else {
            self.parking.is_parked.store(false, SeqCst);
            // SAFETY: the caller holds it.
            unsafe { self.connection.let_go() };
        }
        is_parked
    }
}

impl Pool {
    pub(super) fn finish_fork(&mut self) {
        let forked_at @ 1.. = FORKED_AT.load(SeqCst) else { return };
        for slot in &self.slots {
            // Those were the parent's threads.
            slot.parking.waiters.store(0, Relaxed);
            // SAFETY: every slot is parked, and stays so while the pool is locked.
            if let Some(connection) = unsafe { &mut *slot.connection.value() } {
                connection.reset_in_child(Instant(forked_at));
            }
        }
        FORKED_AT.store(0, SeqCst);
    }
}

/// Whether this is a forked child that has left all its connections alone.
#[inline]
pub fn are_unused_since_fork() -> bool {
    FORKED_AT.load(SeqCst) != 0
}

/// Resets a child's connections, unless that has been done. Locking one does this too.
#[inline]
pub fn finish_fork() {
    if are_unused_since_fork() {
        let _section = Section::enter();
        POOL.lock().finish_fork();
    }
}

/// The lock of each connection that is not parked. A fork holds the pool's first.
pub(crate) struct UsedConnections;

impl UsedConnections {
    /// # Safety
    /// The caller holds the pool's lock, and no reference to the pool.
    unsafe fn slots<'a>() -> &'a mut Vec<&'static Slot> {
        // SAFETY: nobody else can reach the list while its lock is held.
        unsafe { &mut (*POOL.value()).used }
    }

    /// # Safety
    /// The caller holds them all.
    pub(crate) unsafe fn prepare_fork() {
        // SAFETY: each lock is held with no guard, so this is the only reference to its connection.
        unsafe {
            Self::slots()
                .iter()
                .filter_map(|slot| (*slot.connection.value()).as_mut())
                .for_each(Connection::prepare_fork)
        }
    }

    /// Takes the place of [`Hold::let_go`] in the child.
    ///
    /// # Safety
    /// The thread that it was forked from held them all.
    pub(crate) unsafe fn park_in_child() {
        FORKED_AT.store(Instant::now().0, SeqCst);
        // SAFETY: the caller holds each of those locks, and the pool's.
        unsafe { Self::slots().drain(..).for_each(|slot| _ = slot.park(false)) }
    }
}

impl Hold for UsedConnections {
    unsafe fn hold(&self) {
        // SAFETY: the pool's rank is the one before.
        unsafe { Self::slots() }.iter().for_each(|slot| slot.connection.hold());
    }

    unsafe fn let_go(&self) {
        // SAFETY: `hold` has taken each, and the pool's lock has kept the list as it was.
        unsafe { Self::slots().retain(|slot| !slot.park(true)) }
    }
}
