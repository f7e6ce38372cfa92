//! poll and ppoll over any mix of connections and kernel descriptors.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{POLLNVAL, pollfd};
use smallvec::SmallVec;

use super::sleep::Until;
use super::spin::{Spinner, Step};
use super::waiter::answer_bell;
use super::{Patience, epoll, pace};
use crate::driver::table::{self, Entry};
use crate::driver::{Handle, Held};
use crate::sys::{Errno, Result, poll as kernel, task};

/// Lists up to this long need no allocation.
pub(super) const SHORT: usize = 16;

/// Whether the kernel alone cannot answer for `fd`.
#[inline]
pub fn concerns(fd: RawFd) -> bool {
    table::is_tracked(fd)
        && match table::entry(fd) {
            Some(Entry::Socket(handle)) => handle.is_followed(),
            Some(Entry::Epoll) => true,
            None => false,
        }
}

/// What an entry in the kernel's list stands for.
#[derive(Clone, Copy)]
enum Meaning {
    /// The program's entry at this index.
    Entry(usize),
    /// The same, for a connection that is plain TCP as long as its stream has this revision.
    Plain(usize, Handle, u32),
    Bell(Handle),
    /// Only a reason to look again.
    Hint,
}

#[derive(Default)]
struct Pass {
    asked: SmallVec<[pollfd; SHORT]>,
    meanings: SmallVec<[Meaning; SHORT]>,
    /// How many entries the streams have found ready.
    ready: usize,
    has_stream: bool,
    has_lane: bool,
}

fn claim(fd: RawFd) -> Option<Held> {
    if !table::is_tracked(fd) {
        return None;
    }
    match table::entry(fd)? {
        Entry::Socket(handle) if handle.is_followed() => handle.claim().filter(|held| held.is_open()),
        Entry::Socket(_) => None,
        Entry::Epoll => {
            epoll::expose(fd);
            None
        }
    }
}

impl Pass {
    fn ask(&mut self, entry: pollfd, meaning: Meaning) {
        if entry.fd >= 0 {
            self.asked.push(entry);
            self.meanings.push(meaning);
        }
    }

    /// Fills in what the streams know, and lists the rest for the kernel.
    fn scan(&mut self, entries: &mut [pollfd], before_sleep: bool) {
        self.asked.clear();
        self.meanings.clear();
        (self.ready, self.has_stream, self.has_lane) = (0, false, false);
        for (index, entry) in entries.iter_mut().enumerate() {
            entry.revents = 0;
            let Some(mut held) = claim(entry.fd) else {
                self.ask(*entry, Meaning::Entry(index));
                continue;
            };
            self.has_stream = true;
            held.engage();
            if before_sleep {
                held.prepare_sleep(entry.events);
            }
            if !held.stream.is_live() && held.stream.is_plain() {
                self.ask(*entry, Meaning::Plain(index, held.handle(), held.stream.revision()));
                continue;
            }
            entry.revents = held.poll(entry.events);
            self.ready += usize::from(entry.revents != 0);
            self.has_lane = self.has_lane || held.stream.is_worth_spinning();
            if before_sleep {
                let [bell, tcp] = held.sources(entry.events);
                self.ask(bell, Meaning::Bell(held.handle()));
                self.ask(tcp, Meaning::Hint);
            }
        }
    }

    /// Takes in the kernel's answers, and returns how many more entries are ready.
    fn gather(&self, entries: &mut [pollfd]) -> usize {
        let mut ready = 0;
        for (answer, meaning) in self.asked.iter().zip(&self.meanings).filter(|(answer, _)| answer.revents != 0) {
            let (index, events) = match *meaning {
                Meaning::Entry(index) => (index, answer.revents),
                // If the switch has begun meanwhile, what is readable may be a record.
                Meaning::Plain(index, handle, revision) => match handle.claim().filter(|held| held.is_open()) {
                    Some(mut held) if held.stream.revision() != revision => (index, held.poll(answer.events)),
                    Some(_) => (index, answer.revents),
                    None => (index, POLLNVAL),
                },
                Meaning::Bell(handle) => {
                    answer_bell(handle);
                    continue;
                }
                Meaning::Hint => continue,
            };
            entries[index].revents = events;
            ready += usize::from(events != 0);
        }
        ready
    }

    /// One look at the streams, and at the kernel if `thorough` or if it is its turn.
    fn look(&mut self, entries: &mut [pollfd], thorough: bool) -> Result<usize> {
        self.scan(entries, false);
        if self.asked.is_empty() || !(if self.ready == 0 { thorough } else { pace::is_due() }) {
            return Ok(self.ready);
        }
        let from_kernel = match kernel::wait(&mut self.asked, Some(Duration::ZERO)) {
            Ok(0) | Err(Errno::INTR) => 0,
            answer => answer.map(|_| self.gather(entries))?,
        };
        pace::note(from_kernel, self.ready);
        Ok(self.ready + from_kernel)
    }

    fn has_news(&self) -> bool {
        let is_hint = |meaning: &Meaning| matches!(meaning, Meaning::Bell(_) | Meaning::Hint);
        self.asked.iter().zip(&self.meanings).any(|(answer, meaning)| answer.revents != 0 && is_hint(meaning))
    }
}

pub fn poll(entries: &mut [pollfd], patience: &mut Patience) -> Result<usize> {
    task::cancellation_point();
    let mut pass = Pass::default();
    // With a mask, even a call that does not wait must let the kernel deliver what is pending.
    let is_glance = patience.is_instant() && patience.mask.is_none();
    let ready = pass.look(entries, is_glance)?;
    if ready != 0 || is_glance {
        return Ok(ready);
    }
    let mut spinner = Spinner::default();
    while pass.has_lane && !patience.is_instant() && !patience.is_signalled() {
        let step = spinner.step(patience.deadline());
        if step == Step::Over {
            break;
        }
        if let ready @ 1.. = pass.look(entries, step == Step::Yielded)? {
            return Ok(ready);
        }
    }
    loop {
        pass.scan(entries, true);
        if pass.ready == 0 {
            pass.asked.push(kernel::entry(-1, 0));
            patience.sleep(&mut pass.asked, if pass.has_stream { Until::Woken } else { Until::Ready }, true)?;
            let ready = pass.gather(entries);
            if ready != 0 && !pass.has_news() {
                pace::note(ready, 0);
                return Ok(ready);
            }
        }
        let ready = pass.look(entries, true)?;
        if ready != 0 || patience.has_run_out() {
            return Ok(ready);
        }
    }
}
