//! poll and ppoll over any mix of connections and kernel descriptors.

use std::cell::Cell;
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{POLLNVAL, POLLOUT, POLLWRNORM, pollfd};
use smallvec::SmallVec;

use super::sleep::Until;
use super::spin::{Spinner, Step};
use super::waiter::answer_bell;
use super::{Patience, epoll, pace};
use crate::driver::table::{self, Entry};
use crate::driver::{Handle, Held, setup};
use crate::sys::private::is_hidden;
use crate::sys::{Errno, Result, poll as kernel, process, thread};

/// Lists up to this long need no allocation.
pub(super) const SHORT: usize = 16;
const WRITABLE: i16 = POLLOUT | POLLWRNORM;

/// Whether the kernel alone cannot answer for `fd`.
#[inline]
pub fn concerns(fd: RawFd) -> bool {
    if !table::is_tracked(fd) {
        return is_hidden(fd);
    }
    match table::entry(fd) {
        Some(Entry::Socket(handle)) => handle.is_followed(),
        Some(Entry::Epoll) => true,
        None => false,
    }
}

/// Whether the kernel takes a list of this length. It is asked only when a thread's list is longer than ever.
#[inline]
pub fn is_within_limit(len: usize) -> bool {
    thread_local! {
        static KNOWN_LIMIT: Cell<usize> = const { Cell::new(SHORT) };
    }
    if len > KNOWN_LIMIT.get() && !setup::is_confined() {
        KNOWN_LIMIT.set(process::descriptor_limit() as usize);
    }
    len <= KNOWN_LIMIT.get()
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
    /// Whether a connection lacks the background thread, which would wake this one.
    is_unserved: bool,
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

fn events_now(fd: RawFd, wanted: i16) -> i16 {
    claim(fd).map_or_else(|| kernel::now(fd, wanted), |mut held| held.poll(wanted))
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
        (self.ready, self.has_stream, self.has_lane, self.is_unserved) = (0, false, false, false);
        for (index, entry) in entries.iter_mut().enumerate() {
            entry.revents = 0;
            let Some(mut held) = claim(entry.fd) else {
                if is_hidden(entry.fd) {
                    entry.revents = POLLNVAL;
                    self.ready += 1;
                } else {
                    self.ask(*entry, Meaning::Entry(index));
                }
                continue;
            };
            self.has_stream = true;
            held.engage();
            if before_sleep {
                held.prepare_sleep(entry.events);
            }
            // An edge-triggered registration must hear of it if the socket is found full.
            let minds_refusal = entry.events & WRITABLE != 0 && !held.interests.is_empty();
            if !held.stream.is_live() && held.stream.is_plain() && !minds_refusal {
                self.ask(*entry, Meaning::Plain(index, held.handle(), held.stream.revision()));
                continue;
            }
            entry.revents = held.poll(entry.events);
            if minds_refusal && entry.revents & WRITABLE == 0 {
                held.note_refusal();
            }
            self.ready += usize::from(entry.revents != 0);
            self.has_lane = self.has_lane || held.stream.is_worth_spinning();
            if before_sleep {
                self.is_unserved |= held.serve_itself();
                // The list must not outgrow the program's. Where TCP has a say, the background thread answers the bell.
                match held.sources(entry.events) {
                    [bell, tcp] if tcp.fd < 0 => self.ask(bell, Meaning::Bell(held.handle())),
                    [_, tcp] => self.ask(tcp, Meaning::Hint),
                }
            }
        }
    }

    /// Takes in the kernel's answers, and returns how many more entries are ready.
    fn gather(&self, entries: &mut [pollfd]) -> usize {
        let mut ready = 0;
        for (answer, meaning) in self.asked.iter().zip(&self.meanings).filter(|(answer, _)| answer.revents != 0) {
            let (index, events) = match *meaning {
                Meaning::Entry(index) => (index, answer.revents),
                Meaning::Plain(index, handle, revision) => {
                    // If the connection has changed meanwhile, what was readable may have been a record.
                    let is_unchanged = handle.claim().is_some_and(|held| held.stream.revision() == revision);
                    (index, if is_unchanged { answer.revents } else { events_now(answer.fd, answer.events) })
                }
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
    thread::cancellation_point();
    let mut pass = Pass::default();
    // With a mask, even a call that does not wait must let the kernel deliver what is pending.
    let is_glance = patience.is_instant() && patience.mask.is_none();
    let ready = pass.look(entries, is_glance)?;
    if ready != 0 || is_glance {
        return Ok(ready);
    }
    let _masked = patience.hold_masked_signals();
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
            let until = match pass.has_stream {
                true if pass.is_unserved => Until::Soon,
                true => Until::Woken,
                false => Until::Ready,
            };
            patience.sleep(&mut pass.asked, until, true)?;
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
