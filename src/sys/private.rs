//! Descriptors that the library owns and the program knows nothing of.
//!
//! They sit far above the numbers that programs use, and the hooks hide them from `close` and its relatives. A
//! [`PrivateFd`] keeps its number until its owner drops it. A [`LooseFd`] can be taken from its owner when the program
//! needs the number, and so is only ever used through a guard.

mod loose;
mod room;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::ManuallyDrop;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};

pub use loose::{Held, LooseFd, close_loose, move_loose};
pub use room::{
    LimitKept, count_below_limit, has_room_for_lane, is_below_limit, is_crowded, is_near_limit, leaves_no_room_for,
    note_crowding, with_new_limit, with_true_limit,
};

use super::extent::FD_LIMIT;
use super::lock::{Lock, Rank};
use super::thread::{Section, Thread};
use super::transient::{self, TransientNumbers, Turn};
use super::{Result, clock, extent, fd, known, race_point};
use crate::durations;
use crate::sys::fd::{Fd, TransientFd};

/// One bit for each private descriptor. Changed under `OPEN`; a bit guards no other memory.
static BITS: [AtomicU64; FD_LIMIT / 64] = [const { AtomicU64::new(0) }; FD_LIMIT / 64];

/// The number that is being closed, or -1. Resetting it pairs with the load in `is_private`, which then reads the
/// number's bit again.
static CLOSING: AtomicI32 = AtomicI32::new(-1);

/// How many forks lie between this process and the one that loaded the library. It changes while there is one thread.
static GENERATION: AtomicU32 = AtomicU32::new(0);

pub(crate) static OPEN: Lock<Registry> = Lock::new(Rank::Descriptors, Registry::EMPTY);

pub(crate) struct Registry {
    open: BTreeSet<RawFd>,
    /// Those of them that are not [`Kind::Fixed`].
    loose: BTreeMap<RawFd, Weak<Shared>>,
    /// How many [`LimitKept`] exist.
    limit_keepers: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// It is open only in the process of this generation. So a child need not write to each, which would copy its page.
    Fixed(u32),
    /// It is loose, and its owner can open another.
    Replaceable,
    /// As `Replaceable`. It is an eventfd, and a write to it ends the sleep of those who hold it.
    Event,
    /// It is loose, and cannot be opened again. It is only ever moved, and forked children keep it.
    Heirloom,
}

/// The descriptor is closed with the last reference to this.
struct Shared {
    /// It changes under `OPEN`, to -1 once the descriptor is gone.
    number: AtomicI32,
    kind: Kind,
    /// How many [`Held`] exist, and whether the number is about to change.
    users: AtomicU32,
}

impl Shared {
    fn duplicate(Fd(fd): Fd, kind: Kind) -> Result<Arc<Self>> {
        transient::set_turn_taking(true);
        let _numbers = TransientNumbers::begin();
        extent::prepare_stretch();
        let mut registry = OPEN.lock();
        let copy = registry.copy_up(fd)?;
        let shared = Arc::new(Self { number: AtomicI32::new(-1), kind, users: AtomicU32::new(0) });
        registry.insert(copy, &shared);
        Ok(shared)
    }

    #[inline]
    fn get(&self) -> Fd {
        match self.kind {
            Kind::Fixed(generation) if generation != GENERATION.load(Relaxed) => Fd::NONE,
            _ => Fd(self.number.load(Relaxed)),
        }
    }

    /// Gives the number, which is no longer its own afterwards. The caller holds `OPEN`.
    fn take(&self) -> Fd {
        let fd = self.get();
        self.number.store(-1, Relaxed);
        fd
    }

    fn disown(&self) -> Fd {
        let mut registry = OPEN.lock();
        let fd = self.take();
        registry.forget(fd.0);
        fd
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // Closing under the lock keeps a forked child from inheriting a descriptor that is not on the list.
        let _section = Section::enter();
        let mut registry = OPEN.lock();
        registry.close(self);
    }
}

impl Registry {
    const EMPTY: Self = Self { open: BTreeSet::new(), loose: BTreeMap::new(), limit_keepers: 0 };

    fn insert(&mut self, fd: RawFd, shared: &Arc<Shared>) {
        shared.number.store(fd, Relaxed);
        self.open.insert(fd);
        if !matches!(shared.kind, Kind::Fixed(_)) {
            self.loose.insert(fd, Arc::downgrade(shared));
        }
        BITS[fd as usize / 64].fetch_or(1 << (fd % 64), Relaxed);
        // The program may have closed this number past the hooks.
        known::forget(fd as usize);
    }

    fn forget(&mut self, fd: RawFd) {
        self.loose.remove(&fd);
        if self.open.remove(&fd) {
            clear_bit(fd);
        }
    }

    /// The bit stays set until after the close, when the kernel may already have given the number to the program.
    /// `CLOSING` makes `is_private` wait out that gap.
    fn close(&mut self, shared: &Shared) {
        if let Fd(fd @ 0..) = shared.take() {
            if shared.kind == Kind::Event {
                // A child that has just been forked has a copy, which keeps it in the program's epoll set.
                let _ = fd::read(Fd(fd), &mut [0; 8]);
            }
            CLOSING.store(fd, SeqCst);
            let _ = fd::close(Fd(fd));
            race_point();
            self.forget(fd);
            CLOSING.store(-1, SeqCst);
        }
    }
}

fn clear_bit(fd: RawFd) {
    BITS[fd as usize / 64].fetch_and(!(1 << (fd % 64)), Relaxed);
}

/// Call this with no lock held, since each may be the last reference.
fn all_loose() -> Vec<Arc<Shared>> {
    OPEN.lock().loose.values().filter_map(Weak::upgrade).collect()
}

/// Closes a forked child's copies. Their owners find -1 from then on.
pub(crate) fn reset_in_child() {
    let loose = all_loose();
    let mut registry = OPEN.lock();
    GENERATION.fetch_add(1, Relaxed);
    let inherited = ManuallyDrop::new(std::mem::replace(&mut *registry, Registry::EMPTY));
    for shared in &loose {
        shared.users.store(0, Relaxed);
        match shared.take() {
            Fd(fd @ 0..) if shared.kind == Kind::Heirloom => registry.insert(fd, shared),
            _ => {}
        }
    }
    for &fd in inherited.open.difference(&registry.open) {
        let _ = fd::close(Fd(fd));
        clear_bit(fd);
    }
}

/// How many there are.
pub fn count() -> usize {
    let _section = Section::enter();
    OPEN.lock().open.len()
}

/// Whether `fd` is private, or was until a moment ago.
#[inline]
pub fn may_be_private(fd: Fd) -> bool {
    BITS.get(fd.index() / 64).is_some_and(|word| word.load(Relaxed) & (1 << (fd.index() % 64)) != 0)
}

#[inline]
pub fn is_private(fd: Fd) -> bool {
    #[cold]
    fn is_still_so(fd: Fd) -> bool {
        while CLOSING.load(SeqCst) == fd.0 && transient::shares_table() {
            clock::sleep(durations::THREAD_PAUSE);
        }
        may_be_private(fd)
    }
    may_be_private(fd) && is_still_so(fd)
}

/// Whether `fd` is one that the caller must find closed. The verbs libraries, which run inside ours, do use them.
#[inline]
pub fn is_hidden(fd: Fd) -> bool {
    is_private(fd) && !Thread::current().is_inside()
}

/// Whether the program must find `fd` closed, whatever the library has there now or is about to.
#[inline]
pub fn is_closed_to_program(fd: Fd) -> bool {
    known::is_doubtful(fd.index()) && turn_if_vacant(fd).is_some()
}

/// If the program does not have `fd`, gives a turn in which the library will not take that number either.
#[cold]
pub fn turn_if_vacant(fd: Fd) -> Option<Turn> {
    let turn = (known::is_doubtful(fd.index()) && !Thread::current().is_inside()).then(Turn::take)?;
    if !is_private(fd) && fd::is_open(fd) {
        // `known::note` does nothing inside a section, and the turn holds one.
        drop(turn);
        known::note(fd.index());
        return None;
    }
    Some(turn)
}

/// Gives `visit` each range from `first` to `last` that has no private descriptor.
pub fn between(mut first: u32, last: u32, visit: &mut dyn FnMut(u32, u32) -> Result<usize>) -> Result<usize> {
    let _turn = Turn::take();
    known::forget_range(first as usize, last as usize);
    let registry = OPEN.lock();
    for fd in registry.open.iter().map(|&fd| fd as u32).filter(|&fd| fd <= last) {
        if fd > first {
            visit(first, fd - 1)?;
        }
        first = first.max(fd + 1);
    }
    if first <= last { visit(first, last) } else { Ok(0) }
}

/// A private descriptor whose number stays the same for as long as it lives. In a forked child that is -1.
pub struct PrivateFd(Arc<Shared>);

impl PrivateFd {
    pub fn open(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> Result<Self> {
        Self::duplicate(TransientFd::open(open)?.get())
    }

    pub fn duplicate(fd: Fd) -> Result<Self> {
        Shared::duplicate(fd, Kind::Fixed(GENERATION.load(Relaxed))).map(Self)
    }

    #[inline]
    pub fn get(&self) -> Fd {
        self.0.get()
    }

    /// Gives the descriptors up to a C library, which must close them before the result is dropped.
    pub fn disown(all: &[Self]) -> TransientNumbers {
        let numbers = TransientNumbers::begin();
        all.iter().for_each(|each| _ = each.0.disown());
        numbers
    }
}
