//! Descriptors that the library owns and the program knows nothing of.
//!
//! They sit far above the numbers that programs use, so `open` still returns the lowest free number that the program
//! expects, and the hooks hide them from `close` and its relatives. Where the hard limit allows, they sit above the
//! soft limit, and so take nothing from the program.

use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};

use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use super::clock::Instant;
use super::extent::FD_LIMIT;
use super::lock::Lock;
use super::shortage::Shortage;
use super::thread::{Section, Thread};
use super::transient::{BRIEF_CALLS, TransientNumbers, Turn};
use super::{Errno, Result, extent, fd, known};
use crate::sys::fd::{Fd, TransientFd};

/// One bit for each private descriptor. Changed under `OPEN`; a bit guards no other memory.
static BITS: [AtomicU64; FD_LIMIT / 64] = [const { AtomicU64::new(0) }; FD_LIMIT / 64];

/// A higher start would make the kernel's table for this process, and so every fork, much larger.
const HIGHEST_START: u64 = 1 << 16;
/// Until this instant, the program's own range is left alone. It guards no other memory.
static CROWDED_UNTIL: AtomicU64 = AtomicU64::new(0);

pub(crate) static OPEN: Lock<Registry> = Lock::new(Registry(std::collections::BTreeMap::new()));

pub(crate) struct Registry(std::collections::BTreeMap<RawFd, Arc<AtomicI32>>);

impl Registry {
    fn insert(&mut self, fd: RawFd, cell: Arc<AtomicI32>) {
        cell.store(fd, Relaxed);
        self.0.insert(fd, cell);
        BITS[fd as usize / 64].fetch_or(1 << (fd % 64), Relaxed);
    }

    fn remove(&mut self, fd: RawFd) -> Option<Arc<AtomicI32>> {
        let cell = self.0.remove(&fd)?;
        BITS[fd as usize / 64].fetch_and(!(1 << (fd % 64)), Relaxed);
        cell.store(-1, Relaxed);
        Some(cell)
    }

    /// Closes the private descriptors. Their owners find -1 from then on.
    pub(crate) fn close_all_but(&mut self, kept: &[Fd]) {
        while let Some(&fd) = self.0.keys().find(|&&fd| !kept.contains(&Fd(fd))) {
            self.remove(fd);
            close(fd);
        }
    }

    fn copy_up(&self, fd: RawFd) -> Result<RawFd> {
        let limit = getrlimit(Resource::Nofile);
        let copy = copy_beyond(fd, limit).or_else(|_| self.copy_within(fd, capped(limit.current) as i32));
        copy.inspect_err(|_| Shortage::Descriptors.note())
    }

    /// Copies `fd` into the upper part of the program's range, and never takes more than half of that.
    fn copy_within(&self, fd: RawFd, limit: RawFd) -> Result<RawFd> {
        let (base, budget) = range_within(limit);
        if is_crowded() || self.0.len() >= budget as usize {
            return Err(Errno::MFILE);
        }
        let copy = copy_from(fd, base)?;
        if copy >= limit {
            close(copy);
            return Err(Errno::MFILE);
        }
        Ok(copy)
    }
}

#[inline]
pub fn is_private(fd: Fd) -> bool {
    BITS.get(fd.index() / 64).is_some_and(|word| word.load(Relaxed) & (1 << (fd.index() % 64)) != 0)
}

/// Whether `fd` is one that the caller must find closed. The verbs libraries, which run inside ours, do use them.
#[inline]
pub fn is_hidden(fd: Fd) -> bool {
    is_private(fd) && !Thread::current().is_inside()
}

/// If the program does not have `fd`, gives a turn in which the library will not take that number either.
#[inline]
pub fn vacancy(fd: Fd) -> Option<Turn> {
    #[cold]
    fn ask_kernel(fd: Fd) -> Option<Turn> {
        let turn = (!Thread::current().is_inside()).then(|| BRIEF_CALLS.take_turn())?;
        if is_private(fd) || !fd::is_open(fd) {
            return Some(turn);
        }
        known::note(fd.index());
        None
    }
    if known::is_doubtful(fd.index()) { ask_kernel(fd) } else { None }
}

fn close(number: RawFd) {
    let _ = fd::close(Fd(number));
}

/// Copies a descriptor to the first free number from `lowest` on.
fn copy_from(number: RawFd, lowest: RawFd) -> Result<RawFd> {
    Ok(rustix::io::fcntl_dupfd_cloexec(Fd(number), lowest)?.into_raw_fd())
}

fn capped(limit: Option<u64>) -> u64 {
    limit.unwrap_or(u64::MAX).min(FD_LIMIT as u64)
}

/// Copies `fd` above the soft limit, which is raised for that one call.
fn copy_beyond(fd: RawFd, limit: Rlimit) -> Result<RawFd> {
    let (soft, hard) = (capped(limit.current), capped(limit.maximum));
    if soft > HIGHEST_START || hard <= soft {
        return Err(Errno::MFILE);
    }
    let before = prlimit(None, Resource::Nofile, Rlimit { current: Some(hard), ..limit })?;
    let copy = copy_from(fd, soft as RawFd);
    // Another thread may have set a limit meanwhile, and that one must stand.
    match prlimit(None, Resource::Nofile, before) {
        Ok(found) if found.current != Some(hard) => drop(prlimit(None, Resource::Nofile, found)),
        _ => {}
    }
    copy
}

/// Makes a call that reads or sets a limit, at a moment when the library has not raised that on descriptors.
pub fn with_true_limit<T>(call: impl FnOnce() -> T) -> T {
    let (_section, _open) = (Section::enter(), OPEN.lock());
    call()
}

/// Whether a lane's descriptors would leave enough for the library's other needs, and for the program to grow.
pub fn has_room_for_lane() -> bool {
    /// More than one rendezvous and a few waiting threads take.
    const RESERVE: u64 = 16;
    let limit = with_true_limit(|| getrlimit(Resource::Nofile));
    let (soft, count) = (capped(limit.current), OPEN.lock().0.len() as u64 + RESERVE);
    let (base, budget) = range_within(soft as RawFd);
    // Numbers are given out from the bottom, so the lowest free one tells how full the table is.
    let is_roomy = || {
        let (_numbers, open) = (TransientNumbers::begin(), OPEN.lock());
        let lowest_free = open.0.keys().next().and_then(|&any| copy_from(any, base).ok());
        lowest_free.inspect(|&probe| close(probe)).is_some_and(|free| free < base + (soft as RawFd - base) * 3 / 4)
    };
    let fits_beyond = soft <= HIGHEST_START && soft + count <= capped(limit.maximum);
    !Shortage::Descriptors.note_if(!(fits_beyond || (count < budget as u64 && is_roomy())))
}

/// Where in the program's own range the library's descriptors start, and how many there may be.
fn range_within(limit: RawFd) -> (RawFd, RawFd) {
    if limit >= 2048 { (1024, limit / 2) } else { (limit - limit / 4, limit / 4) }
}

pub fn is_below_limit(fd: Fd) -> bool {
    (fd.0 as u64) < capped(getrlimit(Resource::Nofile).current)
}

/// How many private descriptors the program could have had for itself.
pub fn count_below_limit() -> usize {
    let (_section, limit) = (Section::enter(), capped(getrlimit(Resource::Nofile).current));
    OPEN.lock().0.range(..limit as RawFd).count()
}

/// The program has run out of descriptors, and is likely to again.
pub fn note_crowding() {
    Shortage::Descriptors.note();
    CROWDED_UNTIL.store((Instant::now() + std::time::Duration::from_secs(10)).0, Relaxed);
}

pub fn is_crowded() -> bool {
    Shortage::Descriptors.note_if(matches!(CROWDED_UNTIL.load(Relaxed), until @ 1.. if Instant::now().0 < until))
}

/// Gives `visit` each range from `first` to `last` that has no private descriptor.
pub fn between(mut first: u32, last: u32, visit: &mut dyn FnMut(u32, u32) -> Result<usize>) -> Result<usize> {
    let (_turn, _section) = (BRIEF_CALLS.take_turn(), Section::enter());
    known::forget_range(first as usize, last as usize);
    let open = OPEN.lock();
    for fd in open.0.keys().map(|&fd| fd as u32).filter(|&fd| fd <= last) {
        if fd > first {
            visit(first, fd - 1)?;
        }
        first = first.max(fd + 1);
    }
    if first <= last { visit(first, last) } else { Ok(0) }
}

/// Frees the number `fd` for the program, by moving the descriptor elsewhere. It has both numbers during `meanwhile`.
pub fn vacate(Fd(fd): Fd, meanwhile: impl FnOnce()) {
    let mut open = OPEN.lock();
    let Some(cell) = open.remove(fd) else { return };
    if let Ok(copy) = open.copy_up(fd) {
        open.insert(copy, cell);
    }
    drop(open);
    meanwhile();
    close(fd);
}

/// An owned private descriptor. Ask for its number at each use: [`vacate`] can change it.
pub struct PrivateFd(Arc<AtomicI32>);

impl PrivateFd {
    pub fn open(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> Result<Self> {
        Self::duplicate(TransientFd::open(open)?.get())
    }

    pub fn duplicate(Fd(fd): Fd) -> Result<Self> {
        let _numbers = TransientNumbers::begin();
        extent::prepare_stretch();
        let mut open = OPEN.lock();
        let copy = open.copy_up(fd)?;
        let cell = Arc::new(AtomicI32::new(copy));
        open.insert(copy, cell.clone());
        Ok(Self(cell))
    }

    #[inline]
    pub fn get(&self) -> Fd {
        Fd(self.0.load(Relaxed))
    }

    /// Gives the descriptor up to a C library that is about to close it.
    pub fn disown(&self) -> RawFd {
        let mut open = OPEN.lock();
        let Fd(fd) = self.get();
        open.remove(fd);
        fd
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        // Closing under the lock keeps a forked child from inheriting a descriptor that is not on the list.
        let mut open = OPEN.lock();
        let Fd(fd) = self.get();
        if open.remove(fd).is_some() {
            close(fd);
        }
    }
}
