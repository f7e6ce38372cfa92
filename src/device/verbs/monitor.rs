//! Tells when memory stops being what it was, by userfaultfd. No page is ever protected, so no access ever faults.
//!
//! A thread that unmaps monitored memory sleeps until the event has been read, and may hold any lock meanwhile, even
//! malloc's. So the reader is a thread of its own, which takes one lock that nobody allocates under.

#![allow(unsafe_code, reason = "uses userfaultfd")]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use rustix::mm::{UserfaultfdFlags, userfaultfd};

use super::library::LIBRARY;
use super::maps::whole_mappings;
use crate::device::Monitored;
use crate::sys::clock::Instant;
use crate::sys::eventfd::EventFd;
use crate::sys::lock::{Lock, Rank};
use crate::sys::memory;
use crate::sys::own_thread::OwnThread;
use crate::sys::poll::{Events, PollEntry};
use crate::sys::private::PrivateFd;
use crate::sys::thread::Section;
use crate::sys::{Errno, Result, fd, poll, syscall};

// From linux/userfaultfd.h.
const USER_MODE_ONLY: UserfaultfdFlags = UserfaultfdFlags::from_bits_retain(1);
const API: u64 = 0xaa;
const IOCTL_API: usize = 0xc018_aa3f;
const IOCTL_REGISTER: usize = 0xc020_aa00;
const IOCTL_WRITEPROTECT: usize = 0xc018_aa06;
/// Write protection, and the events for mremap, madvise and munmap.
const FEATURES: u64 = 1 | 1 << 2 | 1 << 3 | 1 << 6;
const REGISTER_MODE_WP: u64 = 2;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const MESSAGE_LEN: usize = 32;

const TICKETS: usize = 256;

#[derive(Clone, PartialEq, Eq)]
enum Place {
    Free,
    Valid(Range<usize>),
    Void,
}

/// madvise reports before it drops the pages, and nothing tells when it has. Its range is not monitored for this long.
const DISCARD_TIME: Duration = Duration::from_secs(1);
const DISCARDS: usize = 64;

struct Changes {
    places: [Place; TICKETS],
    /// The latest ranges given to madvise, and when each can be monitored again.
    discards: [(Range<usize>, Instant); DISCARDS],
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

impl Changes {
    fn note(&mut self, gone: Range<usize>, is_discard: bool) {
        let is_hit = |place: &&mut Place| matches!(place, Place::Valid(pages) if overlap(pages, &gone));
        self.places.iter_mut().filter(is_hit).for_each(|place| *place = Place::Void);
        if let Some(oldest) = self.discards.iter_mut().min_by_key(|discard| discard.1).filter(|_| is_discard) {
            *oldest = (gone, Instant::now() + DISCARD_TIME);
        }
    }

    fn may_be_discarded(&self, pages: &Range<usize>) -> bool {
        self.discards.iter().any(|(range, until)| overlap(range, pages) && Instant::now() < *until)
    }
}

struct Shared {
    /// Held from before an event is read until it is acted on, since reading it lets the unmapping thread go on.
    changes: Lock<Changes>,
    /// The reader closes it, which ends all monitoring.
    faults: PrivateFd,
    stop: EventFd,
}

pub struct Monitor {
    shared: Arc<Shared>,
    thread: OwnThread,
    page: usize,
}

enum Current {
    None,
    /// It runs while any lane uses it.
    Running(Arc<Monitor>),
    Impossible,
}

/// Taken only under `LIBRARY`.
static CURRENT: Lock<Current> = Lock::new(Rank::Monitor, Current::None);
/// Whether `CURRENT` may have a monitor. It only saves work.
static MAY_RUN: AtomicBool = AtomicBool::new(false);
/// How many values of [`KeepReader`] exist. It grows only under `LIBRARY`.
static KEEPERS: AtomicU32 = AtomicU32::new(0);

/// Keeps the reader running while a child that waits for this process has a copy of its descriptor. That copy would
/// keep the monitoring alive, and the next munmap would wait for the child.
pub struct KeepReader(());

impl KeepReader {
    pub fn begin() -> Self {
        let (_section, _library) = (Section::enter(), LIBRARY.lock());
        KEEPERS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for KeepReader {
    fn drop(&mut self) {
        KEEPERS.fetch_sub(1, Relaxed);
    }
}

/// A forked child's memory is not monitored, and it has no reader.
pub(crate) fn forget_in_child() {
    KEEPERS.store(0, Relaxed);
    let mut current = CURRENT.lock();
    if let Current::Running(_) = *current {
        std::mem::forget(std::mem::replace(&mut *current, Current::None));
    }
}

/// Ends the reader, unless a lane or a [`KeepReader`] still needs it.
pub fn stop_if_unused() {
    if !MAY_RUN.load(Relaxed) {
        return;
    }
    let _section = Section::enter();
    let _library = LIBRARY.lock();
    let mut current = CURRENT.lock();
    *current = match std::mem::replace(&mut *current, Current::None) {
        Current::Running(monitor) if KEEPERS.load(Relaxed) == 0 => {
            Arc::try_unwrap(monitor).map_or_else(Current::Running, Monitor::stop)
        }
        other => other,
    };
}

/// The program uses userfaultfd itself, and a mapping can have only one. Call this while there is no lane.
pub fn stand_aside() {
    let (_section, _library) = (Section::enter(), LIBRARY.lock());
    *CURRENT.lock() = Current::Impossible;
}

fn control<const N: usize>(faults: &PrivateFd, request: usize, mut argument: [u64; N]) -> Result<usize> {
    // SAFETY: each request takes a structure of that many 64-bit words.
    unsafe { syscall!(SYS_ioctl, faults.get().0, request, argument.as_mut_ptr()) }
}

fn open() -> Result<PrivateFd> {
    // Docker's filter does not allow userfaultfd, and another may kill for it.
    if rustix::thread::secure_computing_mode() != Ok(rustix::thread::SecureComputingMode::Disabled) {
        return Err(Errno(libc::EPERM));
    }
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | USER_MODE_ONLY;
    // SAFETY: it is used only to hear of changes, and never to serve a fault.
    let faults = PrivateFd::open(|| unsafe { userfaultfd(flags) })?;
    control(&faults, IOCTL_API, [API, FEATURES, 0]).map(|_| faults)
}

/// Whether memory can be monitored. Some kernels have userfaultfd, and not its write protection.
pub fn check_kernel() -> Result<()> {
    let (page, len) = (memory::Mapping::anonymous(memory::page_size())?, memory::page_size());
    // The descriptor closes first, since the page's unmapping would wait for a reader.
    let faults = open()?;
    register(&faults, page.at(0) as usize..page.at(len) as usize).map(drop)
}

fn register(faults: &PrivateFd, range: Range<usize>) -> Result<usize> {
    control(faults, IOCTL_REGISTER, [range.start as u64, range.len() as u64, REGISTER_MODE_WP, 0])
}

impl Monitor {
    pub fn get() -> Option<Arc<Self>> {
        let _library = LIBRARY.lock();
        let mut current = CURRENT.lock();
        if let Current::None = *current {
            *current = match Self::start() {
                Ok(monitor) => Current::Running(Arc::new(monitor)),
                Err(Errno::MFILE | Errno::NOMEM | Errno::AGAIN) => Current::None,
                Err(_) => Current::Impossible,
            };
        }
        let Current::Running(monitor) = &*current else { return None };
        MAY_RUN.store(true, Relaxed);
        Some(monitor.clone())
    }

    fn start() -> Result<Self> {
        let (faults, page) = (open()?, memory::page_size());
        let changes =
            Changes { places: [const { Place::Free }; TICKETS], discards: [const { (0..0, Instant(0)) }; DISCARDS] };
        let shared = Arc::new(Shared { changes: Lock::new(Rank::Changes, changes), faults, stop: EventFd::new()? });
        let reader = shared.clone();
        Ok(Self { thread: OwnThread::spawn(c"sidelane-unmap", move || read_events(&reader))?, shared, page })
    }

    fn stop(self) -> Current {
        MAY_RUN.store(false, Relaxed);
        self.thread.join(|| self.shared.stop.set());
        Current::None
    }

    /// Starts to monitor a buffer in private, writable, anonymous memory. Any other can change with no event.
    pub fn add(self: &Arc<Self>, buffer: Range<usize>) -> Option<Ticket> {
        let pages = buffer.start / self.page * self.page..buffer.end.next_multiple_of(self.page);
        let index = {
            let mut changes = self.shared.changes.lock();
            // A madvise that has yet to wake from its event keeps the kernel from being quiet, however long it takes.
            if changes.may_be_discarded(&pages) || !self.is_quiet() {
                return None;
            }
            let index = changes.places.iter().position(|place| *place == Place::Free)?;
            changes.places[index] = Place::Valid(pages.clone());
            index
        };
        let ticket = Ticket { monitor: self.clone(), index };
        // Monitoring part of a mapping would split it, and the program's mremap would then fail.
        register(&self.shared.faults, whole_mappings(pages)?).ok().map(|_| ticket)
    }

    /// Whether no event is on its way. munmap reports only afterwards, when the address may be in use again.
    fn is_quiet(&self) -> bool {
        // The kernel refuses any request meanwhile, before it looks for the range. One that it finds costs a TLB flush.
        let code = Self::is_quiet as *const () as usize / self.page * self.page;
        control(&self.shared.faults, IOCTL_WRITEPROTECT, [code as u64, self.page as u64, 0]) == Err(Errno(libc::ENOENT))
    }
}

fn read_events(shared: &Shared) {
    loop {
        let mut entries = [shared.faults.get(), shared.stop.fd()].map(|fd| PollEntry::new(fd, Events::IN));
        let _ = poll::wait(&mut entries, None);
        if !entries[1].found.is_empty() {
            // A thread's own end unmaps memory, and nobody would read that event. This closes it without a lock.
            let _ = fd::replace(shared.stop.fd(), shared.faults.get());
            return;
        }
        let (mut changes, mut message) = (shared.changes.lock(), [0; MESSAGE_LEN]);
        while fd::read(shared.faults.get(), &mut message) == Ok(MESSAGE_LEN) {
            let word = |at: usize| usize::from_ne_bytes(std::array::from_fn(|index| message[8 * at + index]));
            let gone = word(1)..if message[0] == EVENT_REMAP { word(1) + word(3) } else { word(2) };
            changes.note(gone, message[0] == EVENT_REMOVE);
        }
    }
}

/// One monitored buffer.
pub struct Ticket {
    monitor: Arc<Monitor>,
    index: usize,
}

impl Monitored for Ticket {
    fn is_void(&self) -> bool {
        self.monitor.shared.changes.lock().places[self.index] == Place::Void
    }

    fn is_valid(&self) -> bool {
        let changes = self.monitor.shared.changes.lock();
        changes.places[self.index] != Place::Void && self.monitor.is_quiet()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.monitor.shared.changes.lock().places[self.index] = Place::Free;
    }
}
