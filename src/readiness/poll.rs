//! poll and ppoll over any mix of connections and kernel descriptors.

use std::cell::Cell;
use std::time::Duration;

use smallvec::SmallVec;

use super::sleep::Until;
use super::spin::spin;
use super::{Patience, epoll, pace};
use crate::connection::table::Entry;
use crate::connection::{Handle, Mode, Pollable, Waiters, table};
use crate::setup;
use crate::sys::fd::Fd;
use crate::sys::poll::{Events, PollEntry};
use crate::sys::private::is_closed_to_program;
use crate::sys::{Errno, Result, poll as kernel, process, thread};

/// Lists up to this long need no allocation.
pub(super) const SHORT: usize = 16;

/// Whether the kernel alone cannot answer for `fd`.
#[inline]
pub fn concerns(fd: Fd) -> bool {
    if !table::is_tracked(fd) {
        return is_closed_to_program(fd);
    }
    match table::entry(fd) {
        Some(Entry::Socket(handle)) => handle.is_managed(),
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
    /// The same, for a socket that is on TCP for as long as it has this revision.
    OnTcp(usize, Handle, u32),
    Bell(Handle),
    /// Only a reason to look again.
    Hint,
}

#[derive(Default)]
struct Pass {
    asked: SmallVec<[PollEntry; SHORT]>,
    meanings: SmallVec<[Meaning; SHORT]>,
    found: Found,
    /// Whether the kernel's list must not outgrow the program's.
    is_tight: bool,
}

/// What a scan has found in the streams.
#[derive(Default)]
struct Found {
    /// How many entries are ready.
    ready: usize,
    /// Whether another thread may have news for this one.
    can_be_woken: bool,
    /// Whether the kernel is about to call an epoll set readable.
    has_ready_set: bool,
    expected_wait: Option<Duration>,
    /// Whether a connection lacks the background thread, which would wake this one.
    is_unserved: bool,
}

/// Lets `look` at the socket behind `fd`, if the library has a say.
#[inline]
fn with_socket<T>(fd: Fd, look: impl FnOnce(Handle, &mut Waiters, &mut dyn Pollable) -> T) -> Option<T> {
    if !table::is_tracked(fd) {
        return None;
    }
    match table::entry(fd)? {
        Entry::Socket(handle) if handle.is_managed() => handle
            .lock()?
            .claim_pollable(|waiters, socket| socket.mode().is_managed().then(|| look(handle, waiters, socket)))?,
        Entry::Socket(_) | Entry::Epoll => None,
    }
}

fn events_now(fd: Fd, wanted: Events) -> Events {
    with_socket(fd, |_, _, socket| socket.poll(wanted)).unwrap_or_else(|| kernel::now(fd, wanted))
}

impl Pass {
    fn ask(&mut self, entry: PollEntry, meaning: Meaning) {
        if !entry.fd.is_none() {
            self.asked.push(entry);
            self.meanings.push(meaning);
        }
    }

    /// Fills in what the streams know, and lists the rest for the kernel.
    fn scan(&mut self, entries: &mut [PollEntry], before_sleep: bool) {
        self.asked.clear();
        self.meanings.clear();
        self.found = Found::default();
        for (index, entry) in entries.iter_mut().enumerate() {
            entry.found = Events::empty();
            let fd = entry.fd;
            let look = |handle, waiters: &mut Waiters, socket: &mut dyn Pollable| {
                self.look_at_socket((handle, waiters, socket), index, entry, before_sleep)
            };
            match with_socket(fd, look) {
                Some(()) => {}
                None if is_closed_to_program(entry.fd) => entry.found = Events::NVAL,
                None => {
                    self.ask(*entry, Meaning::Entry(index));
                    if table::is_tracked(fd) {
                        self.look_at_set(fd, before_sleep);
                    }
                }
            }
            self.found.ready += usize::from(!entry.found.is_empty());
        }
    }

    fn look_at_set(&mut self, fd: Fd, before_sleep: bool) {
        if let Some(Entry::Epoll) = table::entry(fd)
            && let Some(set) = epoll::expose_to_poll(fd, before_sleep, self.is_tight)
        {
            self.found.can_be_woken = true;
            self.found.has_ready_set |= set.has_ready_member;
            self.found.expected_wait = self.found.expected_wait.or(set.expected_wait);
            self.ask(PollEntry::new(set.bells, Events::IN), Meaning::Hint);
        }
    }

    #[inline]
    fn look_at_socket(
        &mut self,
        (handle, waiters, socket): (Handle, &mut Waiters, &mut dyn Pollable),
        index: usize,
        entry: &mut PollEntry,
        before_sleep: bool,
    ) {
        self.found.can_be_woken = true;
        socket.engage();
        if before_sleep {
            waiters.prepare_sleep(socket, entry.wanted);
        }
        // An edge-triggered registration must hear of it if the socket is found full.
        let minds_refusal = entry.wanted.intersects(Events::WRITABLE) && waiters.is_in_any_set();
        if socket.mode() == Mode::OnTcp && !minds_refusal {
            return self.ask(*entry, Meaning::OnTcp(index, handle, socket.revision()));
        }
        entry.found = socket.poll(entry.wanted);
        if minds_refusal && !entry.found.intersects(Events::WRITABLE) {
            socket.note_refusal();
        }
        self.found.expected_wait = self.found.expected_wait.or_else(|| socket.expected_wait());
        if before_sleep {
            let sources = socket.begin_sleep(entry.wanted);
            self.found.is_unserved |= sources.is_unserved;
            // With no room for both, the background thread answers the bell.
            if sources.kernel.fd.is_none() || !self.is_tight {
                self.ask(sources.bell, Meaning::Bell(handle));
            }
            self.ask(sources.kernel, Meaning::Hint);
        }
    }

    /// Takes in the kernel's answers, and returns how many more entries are ready.
    fn gather(&self, entries: &mut [PollEntry]) -> usize {
        let mut ready = 0;
        for (answer, meaning) in self.asked.iter().zip(&self.meanings).filter(|(answer, _)| !answer.found.is_empty()) {
            let (index, events) = match *meaning {
                Meaning::Entry(index) => (index, answer.found),
                Meaning::OnTcp(index, handle, revision) => {
                    // If the connection has changed meanwhile, what was readable may have been a record.
                    let is_unchanged =
                        handle.lock().and_then(|locked| locked.claim_pollable(|_, socket| socket.revision()))
                            == Some(revision);
                    (index, if is_unchanged { answer.found } else { events_now(answer.fd, answer.wanted) })
                }
                Meaning::Bell(handle) => {
                    if let Some(locked) = handle.lock() {
                        locked.update_pollable(Waiters::answer_bell);
                    }
                    continue;
                }
                Meaning::Hint => continue,
            };
            entries[index].found = events;
            ready += usize::from(!events.is_empty());
        }
        ready
    }

    /// One look at the streams, and at the kernel if `thorough` or if it is its turn.
    fn look(&mut self, entries: &mut [PollEntry], thorough: bool) -> Result<usize> {
        self.scan(entries, false);
        let is_due = || self.found.has_ready_set || if self.found.ready == 0 { thorough } else { pace::is_due() };
        if self.asked.is_empty() || !is_due() {
            return Ok(self.found.ready);
        }
        let from_kernel = match kernel::wait(&mut self.asked, Some(Duration::ZERO)) {
            Ok(0) | Err(Errno::INTR) => 0,
            answer => answer.map(|_| self.gather(entries))?,
        };
        pace::note(from_kernel, self.found.ready);
        Ok(self.found.ready + from_kernel)
    }

    fn has_news(&self) -> bool {
        let is_hint = |meaning: &Meaning| matches!(meaning, Meaning::Bell(_) | Meaning::Hint);
        self.asked.iter().zip(&self.meanings).any(|(answer, meaning)| !answer.found.is_empty() && is_hint(meaning))
    }
}

pub fn poll(entries: &mut [PollEntry], patience: &mut Patience) -> Result<usize> {
    thread::cancellation_point();
    let mut pass = Pass::default();
    // With a mask, even a call that does not wait must let the kernel deliver what is pending.
    let is_glance = patience.is_instant() && patience.mask.is_none();
    let ready = pass.look(entries, is_glance)?;
    if ready != 0 || is_glance {
        return Ok(ready);
    }
    let _masked = patience.hold_masked_signals();
    let expected_wait = pass.found.expected_wait;
    let look = |has_yielded| Ok((pass.look(entries, has_yielded)?, pass.found.expected_wait));
    if let ready @ 1.. = spin(patience, expected_wait, look)? {
        return Ok(ready);
    }
    loop {
        pass.scan(entries, true);
        if pass.found.ready == 0 {
            pass.asked.push(PollEntry::UNUSED);
            let until = match pass.found.can_be_woken {
                true if pass.found.is_unserved => Until::Soon,
                true => Until::Woken,
                false => Until::Ready,
            };
            match patience.sleep(&mut pass.asked, until) {
                // RLIMIT_NOFILE limits the list's length.
                Err(Errno::INVAL) if !std::mem::replace(&mut pass.is_tight, true) => continue,
                slept => slept?,
            }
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
