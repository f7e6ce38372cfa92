//! select and pselect, by way of poll.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, fd_set, pollfd};
use smallvec::SmallVec;

use super::Patience;
use super::poll::{SHORT, concerns, poll};
use crate::driver::setup;
use crate::sys::private::FD_LIMIT;
use crate::sys::thread::Section;
use crate::sys::{Errno, Result, extent, poll as kernel, process};

/// For the read, write and except sets: the event to ask for, and those that count as an answer.
const EVENTS: [(i16, i16); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];

const ORDINARY: RawFd = libc::FD_SETSIZE as RawFd;
const LONGEST_SEARCH: RawFd = 1 << 16;

/// The three sets of one call. They can be longer than `fd_set`, and can be one and the same.
pub struct Sets {
    count: RawFd,
    sets: [*mut u64; 3],
}

impl Sets {
    /// # Safety
    /// Each set is null, or has `count` bits that stay readable and writable.
    pub unsafe fn new(count: RawFd, sets: [*mut fd_set; 3]) -> Self {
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
        extent::probe_all(self.entries().map(|entry| entry.fd).filter(|&fd| fd >= extent::known()));
        while extent::known() < self.count && extent::probe(extent::known()) {}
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

    fn entries(&self) -> impl Iterator<Item = pollfd> {
        self.words().flat_map(|word| {
            let bits = self.load(word);
            let mut left = bits[0] | bits[1] | bits[2];
            std::iter::from_fn(move || {
                let bit = (left != 0).then(|| left.trailing_zeros())?;
                left &= left - 1;
                let events = (0..3).filter(|&set| bits[set] >> bit & 1 != 0).fold(0, |all, set| all | EVENTS[set].0);
                Some(kernel::entry((64 * word) as RawFd + bit as RawFd, events))
            })
        })
    }

    fn is_of_concern(&self) -> bool {
        self.entries().any(|entry| concerns(entry.fd))
    }

    /// Overwrites the sets with the answers, and counts them.
    fn store(&self, entries: &[pollfd]) -> usize {
        let mut count = 0;
        for (index, &set) in self.sets.iter().enumerate().filter(|(_, set)| !set.is_null()) {
            // SAFETY: the constructor's promise. No other reference to the set exists meanwhile.
            let words = unsafe { std::slice::from_raw_parts_mut(set, self.words().end) };
            words.fill(0);
            for entry in entries.iter().filter(|entry| answers(entry, index)) {
                words[entry.fd as usize / 64] |= 1 << (entry.fd % 64);
                count += 1;
            }
        }
        count
    }
}

/// How much of a count that is beyond an ordinary set may be read. The sets themselves may be ordinary all the same.
#[cold]
fn count_within_table(count: RawFd) -> RawFd {
    /// It only saves work.
    static HAS_SEARCHED: AtomicBool = AtomicBool::new(false);
    let known = || extent::known().max(ORDINARY);
    if count > known() && !setup::is_confined() && !extent::probe(count - 1) {
        // Some programs pass their limit at every call. For them one search finds what they have inherited, and after
        // that the hooks and the first number beyond the table tell of growth.
        let is_the_limit = count as u64 >= process::descriptor_limit();
        if !(is_the_limit && HAS_SEARCHED.swap(true, Relaxed)) {
            extent::probe_all(known()..count.min(LONGEST_SEARCH));
        }
        while known() < count && extent::probe(known()) && known() < FD_LIMIT as RawFd {}
    }
    if known() >= FD_LIMIT as RawFd { count } else { count.min(known()) }
}

fn answers(entry: &pollfd, set: usize) -> bool {
    entry.events & EVENTS[set].0 != 0 && entry.revents & EVENTS[set].1 != 0
}

/// `ours` makes the call by [`wait_for_sets`]. `real` makes it with this count, where the kernel alone can answer.
pub fn select(
    mut sets: Sets,
    mut ours: impl FnMut(&Sets) -> Result<usize>,
    mut real: impl FnMut(RawFd) -> Result<usize>,
) -> Result<usize> {
    loop {
        match if sets.is_of_concern() { ours(&sets) } else { real(sets.count) } {
            Err(Errno::BADF) if sets.narrow() => {}
            result => return result,
        }
    }
}

pub fn wait_for_sets(sets: &Sets, patience: &mut Patience) -> Result<usize> {
    let mut entries: SmallVec<[pollfd; SHORT]> = sets.entries().collect();
    while poll(&mut entries, patience)? != 0 {
        if entries.iter().any(|entry| entry.revents & POLLNVAL != 0) {
            return Err(Errno::BADF);
        }
        if entries.iter().any(|entry| (0..3).any(|set| answers(entry, set))) {
            break;
        }
        // poll reports a hang-up to everyone, and select only to readers.
        entries.retain(|entry| entry.revents == 0);
    }
    Ok(sets.store(&entries))
}
