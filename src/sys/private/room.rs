//! Where the library's descriptors go, so that the program never lacks a number because of them.
//!
//! Where the hard limit allows, they sit above the soft one. Otherwise they stay clear of a margin at the top of the
//! program's range. Numbers are given out from the bottom, so the program gets one from the margin only when all else is
//! full. The library then gives its own up, before a call that has no hook could fail.

use std::os::fd::{IntoRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use super::{Kind, OPEN, Registry, all_loose};
use crate::durations;
use crate::sys::clock::Instant;
use crate::sys::extent::FD_LIMIT;
use crate::sys::fd::{self, Fd};
use crate::sys::poll::{self, Events, PollEntry};
use crate::sys::shortage::Shortage;
use crate::sys::thread::{Section, Thread};
use crate::sys::transient::{TransientNumbers, shares_table};
use crate::sys::{Errno, Result, race_point};

/// A higher start would make the kernel's table for this process, and so every fork, much larger.
const HIGHEST_START: u64 = 1 << 16;
/// The most descriptors that one message can bring.
const MOST_RIGHTS: RawFd = 253;

// None of these guards other memory.
/// Until this instant, the program's own range is left alone.
static CROWDED_UNTIL: AtomicU64 = AtomicU64::new(0);
/// It is also left alone no longer than until this many of the sampled numbers are free.
static ENOUGH_FREE: AtomicUsize = AtomicUsize::new(0);
/// Where the margin starts, if the library may have descriptors below the limit.
static MARGIN_START: AtomicI32 = AtomicI32::new(RawFd::MAX);

/// The part of the program's own range that the library may use.
struct Range {
    start: RawFd,
    /// Where the margin starts.
    end: RawFd,
    /// How many descriptors it may have there.
    budget: usize,
}

impl Range {
    fn within(limit: u64) -> Self {
        let limit = limit as RawFd;
        let end = limit - (limit / 8).min(MOST_RIGHTS + 3);
        let (start, budget) = if limit >= 2048 { (1024, limit / 2) } else { (end - limit / 4, limit / 4) };
        Self { start, end, budget: budget as usize }
    }
}

fn capped(limit: Option<u64>) -> u64 {
    limit.unwrap_or(u64::MAX).min(FD_LIMIT as u64)
}

/// Copies a descriptor to the first free number from `lowest` on.
fn copy_from(number: RawFd, lowest: RawFd) -> Result<RawFd> {
    Ok(rustix::io::fcntl_dupfd_cloexec(Fd(number), lowest)?.into_raw_fd())
}

impl Registry {
    pub(super) fn copy_up(&self, fd: RawFd) -> Result<RawFd> {
        #[cfg(feature = "churn")]
        if Shortage::Descriptors.note_if(crate::sys::jitter::refuses_descriptor()) {
            return Err(Errno::MFILE);
        }
        let limit = getrlimit(Resource::Nofile);
        let copy = self.copy_beyond(fd, limit).or_else(|_| self.copy_within(fd, Range::within(capped(limit.current))));
        copy.inspect_err(|_| Shortage::Descriptors.note())
    }

    /// Copies `fd` above the soft limit, which is raised for that one call.
    fn copy_beyond(&self, fd: RawFd, limit: Rlimit) -> Result<RawFd> {
        let soft = capped(limit.current);
        let hard = capped(limit.maximum);
        if soft > HIGHEST_START || hard <= soft || self.limit_keepers != 0 {
            return Err(Errno::MFILE);
        }
        let before = prlimit(None, Resource::Nofile, Rlimit { current: Some(hard), ..limit })?;
        race_point();
        let copy = copy_from(fd, soft as RawFd);
        // Another process may have set a limit meanwhile, and that one must stand.
        match prlimit(None, Resource::Nofile, before) {
            Ok(found) if found.current != Some(hard) => drop(prlimit(None, Resource::Nofile, found)),
            _ => {}
        }
        copy
    }

    fn copy_within(&self, fd: RawFd, range: Range) -> Result<RawFd> {
        if is_crowded() || self.open.len() >= range.budget {
            return Err(Errno::MFILE);
        }
        MARGIN_START.store(range.end, Relaxed);
        let copy = copy_from(fd, range.start)?;
        if copy >= range.end {
            let _ = fd::close(Fd(copy));
            return Err(Errno::MFILE);
        }
        Ok(copy)
    }

    /// The first free number from `lowest` on. The caller has [`TransientNumbers`].
    fn first_free(&self, lowest: RawFd) -> Option<RawFd> {
        let probe = copy_from(*self.open.first()?, lowest).ok()?;
        let _ = fd::close(Fd(probe));
        Some(probe)
    }
}

/// Makes a call that reads or sets a limit, at a moment when the library has not raised that on descriptors.
pub fn with_true_limit<T>(call: impl FnOnce() -> T) -> T {
    let _section = Section::enter();
    let _open = OPEN.lock();
    call()
}

fn true_limit() -> u64 {
    capped(with_true_limit(|| getrlimit(Resource::Nofile)).current)
}

/// While one exists the soft limit is not raised, since a new process would inherit that.
pub struct LimitKept(());

impl LimitKept {
    pub fn begin() -> Self {
        let _section = Section::enter();
        OPEN.lock().limit_keepers += 1;
        Self(())
    }
}

impl Drop for LimitKept {
    fn drop(&mut self) {
        let _section = Section::enter();
        let mut registry = OPEN.lock();
        // A fork sets the count to zero.
        registry.limit_keepers = registry.limit_keepers.saturating_sub(1);
    }
}

/// Makes a call that may change the limit, and so bring the library's descriptors below it.
pub fn with_new_limit<T>(call: impl FnOnce() -> T) -> T {
    let outcome = with_true_limit(call);
    MARGIN_START.store(Range::within(true_limit()).end, Relaxed);
    outcome
}

/// Whether the program, which has just got `fd`, is about to need the library's numbers.
#[inline]
pub fn is_near_limit(fd: Fd) -> bool {
    // It may only have asked F_DUPFD for a high number.
    fd.0 >= MARGIN_START.load(Relaxed) && is_in_the_way(|limit| (limit - Range::within(limit as u64).end) as usize)
}

/// Whether the library's numbers could make one message drop some of `count` descriptors.
#[inline]
pub fn leaves_no_room_for(count: usize) -> bool {
    let count = count.min(MOST_RIGHTS as usize);
    // The margin is a seventh of what lies below it, or holds any message.
    count > MARGIN_START.load(Relaxed) as usize / 7 && is_in_the_way(|_| count)
}

/// Whether the library has numbers below the limit, and fewer than `needed` are free. After a yes, the margin is
/// forgotten until the library next takes a number or the limit changes.
#[cold]
fn is_in_the_way(needed: impl FnOnce(RawFd) -> usize) -> bool {
    if !shares_table() || Thread::current().is_inside() {
        return false;
    }
    let limit = true_limit() as RawFd;
    let _numbers = TransientNumbers::begin();
    let registry = OPEN.lock();
    let has_numbers = registry.open.range(..limit).next().is_some();
    let free = |lowest| (limit - lowest) as usize - registry.open.range(lowest..limit).count();
    let is_short = has_numbers && registry.first_free(0).map_or(0, free) < needed(limit);
    if is_short || !has_numbers {
        MARGIN_START.store(RawFd::MAX, Relaxed);
    }
    is_short
}

/// Whether a lane's descriptors would leave enough for the library's other needs, and for the program to grow.
pub fn has_room_for_lane() -> bool {
    /// More than one rendezvous and a few waiting threads take.
    const RESERVE: usize = 16;
    let limit = with_true_limit(|| getrlimit(Resource::Nofile));
    let soft = capped(limit.current);
    let count = OPEN.lock().open.len() + RESERVE;
    let Range { start, end, budget } = Range::within(soft);
    let is_roomy = || {
        let _numbers = TransientNumbers::begin();
        OPEN.lock().first_free(start).is_some_and(|free| free < start + (end - start) * 3 / 4)
    };
    let fits_beyond = soft <= HIGHEST_START && soft + count as u64 <= capped(limit.maximum);
    !Shortage::Descriptors.note_if(!(fits_beyond || (count < budget && is_roomy())))
}

pub fn is_below_limit(fd: Fd) -> bool {
    (fd.0 as u64) < true_limit()
}

/// How many private descriptors the program could have had for itself, of those that the library can do without.
pub fn count_below_limit() -> usize {
    let _section = Section::enter();
    let limit = true_limit() as RawFd;
    let heirlooms = all_loose().iter().filter(|it| it.kind == Kind::Heirloom && it.get().0 < limit).count();
    OPEN.lock().open.range(..limit).count().saturating_sub(heirlooms)
}

const SAMPLES: usize = 32;

/// How many of some numbers are free, which are spread evenly below the limit. It opens nothing.
fn free_samples() -> usize {
    let limit = capped(getrlimit(Resource::Nofile).current) as usize;
    let number = |sample| Fd((limit * (2 * sample + 1) / (2 * SAMPLES)) as RawFd);
    let mut entries: [_; SAMPLES] = std::array::from_fn(|sample| PollEntry::new(number(sample), Events::empty()));
    let _ = poll::wait(&mut entries, Some(Duration::ZERO));
    entries.iter().filter(|entry| entry.found.contains(Events::NVAL)).count()
}

/// The program is running out of descriptors, and `shed` gives the library's up. They are left to the program until
/// it has closed an eighth of its range, or has not needed them for a while.
pub fn note_crowding(shed: impl FnOnce()) {
    Shortage::Descriptors.note();
    ENOUGH_FREE.store(usize::MAX, Relaxed);
    CROWDED_UNTIL.store((Instant::now() + durations::DESCRIPTOR_SHORTAGE).0, Relaxed);
    shed();
    ENOUGH_FREE.store(free_samples() + SAMPLES / 8, Relaxed);
}

pub fn is_crowded() -> bool {
    let until @ 1.. = CROWDED_UNTIL.load(Relaxed) else { return false };
    let is_over = Instant::now().0 >= until || free_samples() >= ENOUGH_FREE.load(Relaxed);
    if is_over {
        let _ = CROWDED_UNTIL.compare_exchange(until, 0, Relaxed, Relaxed);
    }
    Shortage::Descriptors.note_if(!is_over)
}
