//! Descriptors that the library owns and the program knows nothing of.
//!
//! They sit far above the numbers that programs use, so `open` still returns the lowest free number that the program
//! expects, and the hooks hide them from `close` and its relatives.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};

use super::lock::Lock;
use super::{Errno, Result, fd, task};

/// Descriptors from this number up are left to the kernel.
pub const FD_LIMIT: usize = 1 << 20;

/// One bit for each private descriptor. Changed under `OPEN`; a bit guards no other memory.
static BITS: [AtomicU64; FD_LIMIT / 64] = [const { AtomicU64::new(0) }; FD_LIMIT / 64];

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

    /// Closes the private descriptors, in a forked child. Their owners find -1 from then on.
    pub(crate) fn close_all_but(&mut self, kept: Option<RawFd>) {
        while let Some(&fd) = self.0.keys().find(|&&fd| Some(fd) != kept) {
            self.remove(fd);
            fd::close(fd);
        }
    }

    /// Copies `fd` into the library's range, which never takes more than half of the program's limit.
    fn copy_up(&self, fd: RawFd) -> Result<RawFd> {
        let limit = task::limit(libc::RLIMIT_NOFILE).rlim_cur.min(FD_LIMIT as u64) as i32;
        let (base, budget) = if limit >= 2048 { (1024, limit / 2) } else { (limit - limit / 4, limit / 4) };
        if self.0.len() >= budget as usize {
            return Err(Errno::MFILE);
        }
        let copy = fd::control(fd, libc::F_DUPFD_CLOEXEC, base)?;
        if copy >= limit {
            fd::close(copy);
            return Err(Errno::MFILE);
        }
        Ok(copy)
    }
}

#[inline]
pub fn is_private(fd: RawFd) -> bool {
    BITS.get(fd as usize / 64).is_some_and(|word| word.load(Relaxed) & (1 << (fd as usize % 64)) != 0)
}

/// The private descriptors in a range, in order.
pub fn within(range: std::ops::RangeInclusive<RawFd>) -> Vec<RawFd> {
    OPEN.lock().0.range(range).map(|(&fd, _)| fd).collect()
}

/// Frees the number `fd` for the program, by moving the descriptor elsewhere.
pub fn vacate(fd: RawFd) {
    let mut open = OPEN.lock();
    if let Some(cell) = open.remove(fd) {
        if let Ok(copy) = open.copy_up(fd) {
            open.insert(copy, cell);
        }
        fd::close(fd);
    }
}

/// An owned private descriptor. Ask for its number at each use: [`vacate`] can change it.
pub struct PrivateFd(Arc<AtomicI32>);

impl PrivateFd {
    /// Takes over a new descriptor, which is closed on failure.
    pub fn adopt(fd: RawFd) -> Result<Self> {
        let copy = Self::duplicate(fd);
        fd::close(fd);
        copy
    }

    pub fn duplicate(fd: RawFd) -> Result<Self> {
        let mut open = OPEN.lock();
        let copy = open.copy_up(fd)?;
        let cell = Arc::new(AtomicI32::new(copy));
        open.insert(copy, cell.clone());
        Ok(Self(cell))
    }

    #[inline]
    pub fn get(&self) -> RawFd {
        self.0.load(Relaxed)
    }

    /// Gives the descriptor up to a C library that is about to close it.
    pub fn disown(&self) -> RawFd {
        let mut open = OPEN.lock();
        let fd = self.get();
        open.remove(fd);
        fd
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        // Closing under the lock keeps a forked child from inheriting a descriptor that is not on the list.
        let mut open = OPEN.lock();
        let fd = self.get();
        if open.remove(fd).is_some() {
            fd::close(fd);
        }
    }
}
