//! Registrations of the program's buffers. One is kept for later calls only while the kernel watches its memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::costs::Costs;
use crate::lane::rdma::memory::Pin;
use crate::sys::clock::Instant;
use crate::sys::verbs::{Domain, Region};
use crate::sys::watch::{self, Ticket, Watcher};
use crate::sys::{Errno, Result};

const MOST_ENTRIES: usize = 32;
/// After this many misses in a row, buffers are taken not to come again.
const MISS_RUN: u32 = 12;
/// During such a run, one buffer in this many is still watched, to notice when that changes.
const PROBE_INTERVAL: u32 = 16;

pub(super) struct Registration {
    pub region: Region,
    range: Range<usize>,
    ticket: Option<Ticket>,
    _pin: Pin,
}

/// What the memory is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Source,
    /// A target that a window opens.
    Windowed,
    /// A target on a device with no windows. Only dropping the registration closes it.
    Open,
}

pub(super) struct Cache {
    /// The most recently used is last.
    entries: VecDeque<Arc<Registration>>,
    watcher: Option<Arc<Watcher>>,
    budget: usize,
    run: u32,
    pub hits: u64,
    pub misses: u64,
}

impl Cache {
    pub fn new(budget: usize) -> Self {
        Self { entries: VecDeque::new(), watcher: None, budget, run: 0, hits: 0, misses: 0 }
    }

    /// The most that is pinned for one offer or one target.
    pub fn largest_piece(&self) -> usize {
        (self.budget / 4).clamp(16 << 10, 2 << 20)
    }

    fn find(&mut self, range: &Range<usize>) -> Option<Arc<Registration>> {
        self.entries.retain(|entry| !entry.ticket.as_ref().is_some_and(Ticket::is_void));
        let place =
            self.entries.iter().rposition(|entry| entry.range.start <= range.start && range.end <= entry.range.end)?;
        let entry = self.entries.remove(place).filter(|entry| entry.ticket.as_ref().is_some_and(Ticket::is_valid))?;
        self.entries.push_back(entry.clone());
        Some(entry)
    }

    /// Leaves a quarter of the budget to new lanes, and gives up old entries to make room.
    fn pin(&mut self, len: usize) -> Option<Pin> {
        loop {
            let pin =
                (self.entries.len() < MOST_ENTRIES).then(|| Pin::new(len, self.budget - self.budget / 4)).flatten();
            if pin.is_some() {
                return pin;
            }
            let unused = self.entries.iter().position(|entry| Arc::strong_count(entry) == 1)?;
            self.entries.remove(unused);
        }
    }

    /// Gives EAGAIN where a copy is the better way, unless `is_forced`.
    ///
    /// # Safety
    /// The device is made to access the memory only while the program's call lends it.
    pub unsafe fn register(
        &mut self,
        domain: &Arc<Domain>,
        costs: &mut Costs,
        range: Range<usize>,
        purpose: Purpose,
        is_forced: bool,
    ) -> Result<Arc<Registration>> {
        if let Some(entry) = (purpose != Purpose::Open).then(|| self.find(&range)).flatten() {
            (self.hits, self.run) = (self.hits + 1, 0);
            return Ok(entry);
        }
        (self.misses, self.run) = (self.misses + 1, self.run.wrapping_add(1));
        let is_hopeful = self.run <= MISS_RUN || self.run.is_multiple_of(PROBE_INTERVAL);
        if !(is_hopeful || is_forced || costs.is_registering_cheaper()) {
            return Err(Errno::AGAIN);
        }
        let pin = self.pin(range.len()).ok_or(Errno::NOMEM)?;
        if is_hopeful && purpose != Purpose::Open && self.watcher.is_none() {
            self.watcher = Watcher::get();
        }
        // Watching comes first, so that no change can fall between the two.
        let watcher = self.watcher.as_ref().filter(|_| is_hopeful && purpose != Purpose::Open);
        let ticket = watcher.and_then(|watcher| watcher.watch(range.clone()));
        let access = match purpose {
            Purpose::Open => Region::TARGET,
            Purpose::Source if ticket.is_none() => Region::SOURCE,
            // A page that is pinned only for reading could be left behind by a later copy on write.
            Purpose::Source | Purpose::Windowed => Region::INBOX | domain.window_access(),
        };
        let start = Instant::now();
        if ticket.is_none() && watch::follows_private_file(&range) {
            return Err(Errno::AGAIN);
        }
        // SAFETY: the caller's promise.
        let region = unsafe { Region::new(domain, range.start as *mut u8, range.len(), access) }?;
        // Giving it up again costs about half as much.
        costs.note_registration(range.len(), Instant::now().since(start) * 3 / 2);
        let entry = Arc::new(Registration { region, range, ticket, _pin: pin });
        if entry.ticket.is_some() {
            self.entries.push_back(entry.clone());
        }
        Ok(entry)
    }
}
