//! select and pselect, by way of poll.

use std::os::fd::RawFd;

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, fd_set, pollfd};
use smallvec::SmallVec;

use super::Patience;
use super::poll::{SHORT, concerns, poll};
use crate::driver::table;
use crate::sys::{Errno, Result, poll as kernel, task};

/// For the read, write and except sets: the event to ask for, and those that count as an answer.
const EVENTS: [(i16, i16); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];

/// The three sets of one call. They can be longer than `fd_set`, and can be one and the same.
pub struct Sets {
    count: RawFd,
    sets: [*mut u64; 3],
}

impl Sets {
    /// # Safety
    /// Each set is null, or has `count` bits that stay readable and writable.
    pub unsafe fn new(count: RawFd, sets: [*mut fd_set; 3]) -> Self {
        // Some programs pass the descriptor limit with ordinary sets. That works only because the kernel stops at the
        // end of the process's table, which the library's own descriptors may have moved.
        let ordinary = libc::FD_SETSIZE as RawFd;
        let is_the_limit = count > ordinary
            && table::within(ordinary, count).next().is_none()
            && count as u64 >= task::limit(libc::RLIMIT_NOFILE).rlim_cur;
        Self { count: if is_the_limit { ordinary } else { count }, sets: sets.map(<*mut fd_set>::cast) }
    }

    pub fn count(&self) -> RawFd {
        self.count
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

    pub fn is_of_concern(&self) -> bool {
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

fn answers(entry: &pollfd, set: usize) -> bool {
    entry.events & EVENTS[set].0 != 0 && entry.revents & EVENTS[set].1 != 0
}

pub fn select(sets: &Sets, patience: &mut Patience) -> Result<usize> {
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
