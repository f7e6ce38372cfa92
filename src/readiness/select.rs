//! select and pselect, by way of poll.

#![allow(unsafe_code, reason = "the program's sets are raw memory of any length")]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::fd_set;
use smallvec::SmallVec;

use super::poll::{SHORT, concerns, poll};
use super::{Limit, Patience};
use crate::setup;
use crate::sys::extent::FD_LIMIT;
use crate::sys::fd::Fd;
use crate::sys::poll::{Events, PollEntry};
use crate::sys::thread::Section;
use crate::sys::{Errno, Result, clock, extent, fd, poll as kernel, private, process};

/// For the read, write and except sets: the event to ask for, and those that count as an answer.
const EVENTS: [(Events, Events); 3] = [
    (Events::IN, Events::IN.union(Events::UNASKED)),
    (Events::OUT, Events::OUT.union(Events::ERR)),
    (Events::PRI, Events::PRI),
];

const ORDINARY: i32 = libc::FD_SETSIZE as i32;
const LONGEST_SEARCH: i32 = 1 << 16;

/// The three sets of one call. They can be longer than `fd_set`, and can be one and the same.
pub struct Sets {
    count: i32,
    sets: [*mut u64; 3],
}

impl Sets {
    /// # Safety
    /// Each set is null, or has `count` bits that stay readable and writable.
    pub unsafe fn new(count: i32, sets: [*mut fd_set; 3]) -> Self {
        Self { count: if count > ORDINARY { count_within_table(count) } else { count }, sets: sets.map(<*mut _>::cast) }
    }

    /// Leaves out the numbers beyond the program's own table, as the kernel would. Returns whether there were any.
    #[cold]
    fn narrow(&mut self) -> bool {
        if setup::is_confined() {
            return false;
        }
        let _section = Section::enter();
        extent::note_real_size();
        probe_all(self.entries().map(|entry| entry.fd.0).filter(|&fd| fd >= extent::known()));
        while extent::known() < self.count && probe(extent::known()) {}
        let count = self.count.min(extent::known());
        std::mem::replace(&mut self.count, count) != count
    }

    fn words(&self) -> std::ops::Range<usize> {
        0..(self.count.max(0) as usize).div_ceil(64)
    }

    fn load(&self, word: usize) -> [u64; 3] {
        let beyond = (64 * (word + 1)).saturating_sub(self.count as usize);
        // SAFETY: the constructor's promise.
        self.sets.map(|set| if set.is_null() { 0 } else { (unsafe { set.add(word).read() }) & (u64::MAX >> beyond) })
    }

    fn entries(&self) -> impl Iterator<Item = PollEntry> {
        self.words().flat_map(|word| {
            let bits = self.load(word);
            let mut left = bits[0] | bits[1] | bits[2];
            std::iter::from_fn(move || {
                let bit = (left != 0).then(|| left.trailing_zeros())?;
                left &= left - 1;
                let events = (0..3).filter(|&set| bits[set] >> bit & 1 != 0).map(|set| EVENTS[set].0).collect();
                Some(PollEntry::new(Fd((64 * word) as i32 + bit as i32), events))
            })
        })
    }

    fn is_of_concern(&self) -> bool {
        self.entries().any(|entry| concerns(entry.fd))
    }

    /// Overwrites the sets with the answers, and counts them.
    fn store(&self, entries: &[PollEntry]) -> usize {
        let mut count = 0;
        for (index, &set) in self.sets.iter().enumerate().filter(|(_, set)| !set.is_null()) {
            // SAFETY: the constructor's promise. No other reference to the set exists meanwhile.
            let words = unsafe { std::slice::from_raw_parts_mut(set, self.words().end) };
            words.fill(0);
            for entry in entries.iter().filter(|entry| answers(entry, index)) {
                words[entry.fd.index() / 64] |= 1 << (entry.fd.index() % 64);
                count += 1;
            }
        }
        count
    }
}

/// How much of a count that is beyond an ordinary set may be read. The sets themselves may be ordinary all the same.
#[cold]
fn count_within_table(count: i32) -> i32 {
    /// It only saves work.
    static HAS_SEARCHED: AtomicBool = AtomicBool::new(false);
    let known = || extent::known().max(ORDINARY);
    if count > known() && !setup::is_confined() && !probe(count - 1) {
        // Some programs pass their limit at every call. For them one search finds what they have inherited, and after
        // that the hooks and the first number beyond the table tell of growth.
        let is_the_limit = count as u64 >= process::descriptor_limit();
        if !(is_the_limit && HAS_SEARCHED.swap(true, Relaxed)) {
            probe_all(known()..count.min(LONGEST_SEARCH));
        }
        while known() < count && probe(known()) && known() < FD_LIMIT as i32 {}
    }
    if known() >= FD_LIMIT as i32 { count } else { count.min(known()) }
}

/// Notes the number in the table's extent if it is open, and the program's. Returns whether it is.
fn probe(number: i32) -> bool {
    let is_programs = !private::is_private(Fd(number)) && fd::is_open(Fd(number));
    if is_programs {
        extent::note(number as usize);
    }
    is_programs
}

/// As [`probe`], for many numbers in few system calls.
fn probe_all(numbers: impl Iterator<Item = i32>) {
    const BATCH: usize = 256;
    let mut fds = numbers.map(Fd).filter(|&fd| !private::is_private(fd)).peekable();
    while fds.peek().is_some() {
        let mut batch = [PollEntry::UNUSED; BATCH];
        let len = batch.iter_mut().zip(&mut fds).map(|(entry, fd)| entry.fd = fd).count();
        if kernel::wait(&mut batch[..len], Some(Duration::ZERO)).is_err() {
            batch[..len].iter().for_each(|entry| _ = probe(entry.fd.0));
        } else if let Some(open) = batch[..len].iter().rfind(|entry| !entry.found.contains(Events::NVAL)) {
            extent::note(open.fd.index());
        }
    }
}

fn answers(entry: &PollEntry, set: usize) -> bool {
    entry.wanted.intersects(EVENTS[set].0) && entry.found.intersects(EVENTS[set].1)
}

/// `ours` makes the call by [`wait_for_sets`]. `real` makes it with this count, where the kernel alone can answer.
pub fn select(
    mut sets: Sets,
    mut ours: impl FnMut(&Sets) -> Result<usize>,
    mut real: impl FnMut(i32) -> Result<usize>,
) -> Result<usize> {
    loop {
        match if sets.is_of_concern() { ours(&sets) } else { real(sets.count) } {
            Err(Errno::BADF) if sets.narrow() => {}
            result => return result,
        }
    }
}

pub fn wait_for_sets(sets: &Sets, patience: &mut Patience) -> Result<usize> {
    let mut entries: SmallVec<[PollEntry; SHORT]> = sets.entries().collect();
    while poll(&mut entries, patience)? != 0 {
        if entries.iter().any(|entry| entry.found.contains(Events::NVAL)) {
            return Err(Errno::BADF);
        }
        if entries.iter().any(|entry| (0..3).any(|set| answers(entry, set))) {
            break;
        }
        // poll reports a hang-up to everyone, and select only to readers.
        entries.retain(|entry| entry.found.is_empty());
    }
    Ok(sets.store(&entries))
}

/// As [`wait_for_sets`]. Linux's select leaves the time that is left in its time-out.
pub fn wait_for_sets_within(sets: &Sets, timeout: Option<&mut libc::timeval>) -> Result<usize> {
    let mut patience = Patience::new(Limit::from_timeval(timeout.as_deref())?, None);
    let count = wait_for_sets(sets, &mut patience);
    if let (Some(timeout), Some(left)) = (timeout, patience.remaining()) {
        *timeout = libc::timeval { tv_sec: clock::timespec(left).tv_sec, tv_usec: left.subsec_micros().into() };
    }
    count
}
