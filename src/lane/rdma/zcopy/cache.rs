//! Registrations of the program's buffers. One is kept for later calls only while the kernel monitors its memory.

#![allow(unsafe_code, reason = "registers the program's buffers")]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::costs::Costs;
use crate::device::{Access, Device, Monitored};
use crate::lane::budget::{Charge, PINNED};
use crate::sys::{Errno, Result, fault, memory};

const MOST_ENTRIES: usize = 32;
/// After this many misses in a row, the program is assumed not to reuse its buffers.
const MISS_RUN: u32 = 12;
/// During such a run, one buffer in this many is still monitored, to notice when that changes.
const PROBE_INTERVAL: u32 = 16;
/// An entry that has not been hit in this many look-ups counts as unused.
const STALE_AGE: u64 = 256;

/// The program's buffers leave a quarter of the budget to new lanes.
pub fn buffer_budget(budget: usize) -> usize {
    budget - budget / 4
}

/// One of the program's buffers, registered.
pub(super) struct Buffer<D: Device> {
    pub region: D::Region,
    range: Range<usize>,
    monitored: Option<D::Monitored>,
    _pin: Charge,
}

/// What the memory is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Source,
    /// A target that is a direct receive, or that a window opens.
    Closed,
    /// Any other target. Only dropping the registration closes it.
    Open,
}

pub(super) struct Cache<D: Device> {
    /// Each with the count of look-ups at its last use. The latest is last.
    entries: VecDeque<(Arc<Buffer<D>>, u64)>,
    budget: usize,
    run: u32,
    pub hits: u64,
    pub misses: u64,
}

impl<D: Device> Cache<D> {
    pub fn new(budget: usize) -> Self {
        Self { entries: VecDeque::new(), budget, run: 0, hits: 0, misses: 0 }
    }

    pub fn has_just_hit(&self) -> bool {
        self.run == 0
    }

    fn find(&mut self, range: &Range<usize>) -> Option<Arc<Buffer<D>>> {
        self.entries.retain(|(entry, _)| !entry.monitored.as_ref().is_some_and(Monitored::is_void));
        let index = self
            .entries
            .iter()
            .rposition(|(entry, _)| entry.range.start <= range.start && range.end <= entry.range.end)?;
        let (entry, _) = self
            .entries
            .remove(index)
            .filter(|(entry, _)| entry.monitored.as_ref().is_some_and(Monitored::is_valid))?;
        self.keep(&entry);
        Some(entry)
    }

    fn keep(&mut self, entry: &Arc<Buffer<D>>) {
        self.entries.push_back((entry.clone(), self.hits + self.misses));
    }

    /// Makes room by giving up entries that have gone unused for `age` look-ups.
    fn pin(&mut self, len: usize, age: u64) -> Option<Charge> {
        loop {
            let pin =
                (self.entries.len() < MOST_ENTRIES).then(|| PINNED.charge(len, buffer_budget(self.budget))).flatten();
            if pin.is_some() {
                return pin;
            }
            let is_unused =
                |(entry, used): &(Arc<_>, u64)| Arc::strong_count(entry) == 1 && self.hits + self.misses - used >= age;
            self.entries.remove(self.entries.iter().position(is_unused)?);
        }
    }

    /// Gives up the entries that lie inside `range`, if that makes room for one that serves for them all.
    fn make_way_for(&mut self, range: &Range<usize>) {
        let is_inside = |(entry, _): &(Arc<Buffer<D>>, u64)| {
            Arc::strong_count(entry) == 1 && range.start <= entry.range.start && entry.range.end <= range.end
        };
        let inside = self.entries.iter().filter(|it| is_inside(it)).map(|(entry, _)| memory::whole_pages(&entry.range));
        if memory::whole_pages(range) <= PINNED.left(buffer_budget(self.budget)) + inside.sum::<usize>() {
            self.entries.retain(|it| !is_inside(it));
        }
    }

    /// Gives EAGAIN where a copy is the better way, unless `is_forced`.
    ///
    /// # Safety
    /// The device is made to access the memory only while the program's call lends it.
    pub unsafe fn register(
        &mut self,
        device: &mut D,
        costs: &mut Costs,
        range: Range<usize>,
        purpose: Purpose,
        is_forced: bool,
    ) -> Result<Arc<Buffer<D>>> {
        if let Some(entry) = (purpose != Purpose::Open).then(|| self.find(&range)).flatten() {
            // A registration outlasts mprotect, and the device would ignore the new protection.
            let start = std::ptr::with_exposed_provenance_mut::<u8>(range.start);
            match purpose {
                Purpose::Source => fault::check_readable(start, range.len())?,
                // SAFETY: a target is the program's buffer for a receive.
                Purpose::Closed | Purpose::Open => unsafe { fault::check_writable(start, range.len()) }?,
            }
            self.hits += 1;
            self.run = 0;
            return Ok(entry);
        }
        self.misses += 1;
        self.run = self.run.wrapping_add(1);
        let is_hopeful = self.run <= MISS_RUN || self.run.is_multiple_of(PROBE_INTERVAL);
        let is_worth_one_use = is_forced || costs.is_registering_cheaper();
        if !(is_hopeful || is_worth_one_use) {
            return Err(Errno::AGAIN);
        }
        let may_keep = is_hopeful && purpose != Purpose::Open;
        if may_keep {
            self.make_way_for(&range);
        }
        // Where the buffers in use do not all fit, copying some is cheaper than registering each in turn.
        let pin =
            self.pin(memory::whole_pages(&range), if is_worth_one_use { 0 } else { STALE_AGE }).ok_or(Errno::NOMEM)?;
        // Monitoring comes first, so that no change can fall between the two.
        let monitored = may_keep.then(|| device.monitor(range.clone())).flatten();
        let access = match purpose {
            Purpose::Open => Access::RemoteWrite,
            Purpose::Source if monitored.is_none() => Access::Read,
            // A page that is pinned only for reading could be left behind by a later copy on write.
            Purpose::Source | Purpose::Closed => Access::Windows,
        };
        let start = device.now();
        if monitored.is_none() && !device.can_pin(&range) {
            return Err(Errno::AGAIN);
        }
        // SAFETY: the caller lets the device reach the range only while the program's call lends it.
        let region = unsafe { device.register(range.clone(), access) }?;
        // Deregistering will add about half of the time that registering took.
        costs.note_registration(range.len(), device.now().since(start) * 3 / 2);
        let entry = Arc::new(Buffer { region, range, monitored, _pin: pin });
        if entry.monitored.is_some() {
            self.keep(&entry);
        }
        Ok(entry)
    }
}
