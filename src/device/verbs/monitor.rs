//! Detects by userfaultfd when memory is unmapped, moved or discarded. No page is protected, so no access faults.
//!
//! A thread that unmaps monitored memory sleeps until the event has been read, and may hold any lock meanwhile, even
//! malloc's. So the reader is a thread of its own, which takes one lock that nobody allocates under.

#![allow(unsafe_code, reason = "uses userfaultfd")]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_REMAP, UFFD_EVENT_REMOVE, UFFD_FEATURE_EVENT_REMAP, UFFD_FEATURE_EVENT_REMOVE,
    UFFD_FEATURE_EVENT_UNMAP, UFFD_FEATURE_PAGEFAULT_FLAG_WP, UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_WP, uffd_msg,
    uffdio_api, uffdio_range, uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_WRITEPROTECT};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use super::library::LIBRARY;
use super::maps::whole_mappings;
use crate::device::Monitored;
use crate::durations;
use crate::sys::clock::Instant;
use crate::sys::eventfd::EventFd;
use crate::sys::lock::{Lock, Rank};
use crate::sys::memory;
use crate::sys::own_thread::OwnThread;
use crate::sys::poll::{Events, PollEntry};
use crate::sys::private::PrivateFd;
use crate::sys::thread::Section;
use crate::sys::{Errno, Result, fd, poll, syscall};

/// Write protection, and the events for mremap, madvise and munmap.
const FEATURES: u32 =
    UFFD_FEATURE_PAGEFAULT_FLAG_WP | UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_UNMAP;

/// How many buffers can be monitored at once.
const TICKETS: usize = 256;

/// The state of one [`Ticket`].
#[derive(Clone, PartialEq, Eq)]
enum Slot {
    Free,
    Valid(Range<usize>),
    Void,
}

const DISCARDS: usize = 64;

struct Changes {
    slots: [Slot; TICKETS],
    /// The latest ranges given to madvise, and when each can be monitored again.
    discards: [(Range<usize>, Instant); DISCARDS],
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

impl Changes {
    fn note(&mut self, gone: Range<usize>, is_discard: bool) {
        let is_hit = |slot: &&mut Slot| matches!(slot, Slot::Valid(pages) if overlap(pages, &gone));
        self.slots.iter_mut().filter(is_hit).for_each(|slot| *slot = Slot::Void);
        if let Some(oldest) = self.discards.iter_mut().min_by_key(|discard| discard.1).filter(|_| is_discard) {
            *oldest = (gone, Instant::now() + durations::DISCARD_TIME);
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
/// Whether `CURRENT` may have a monitor. It only lets [`stop_if_unused`] skip the locks, and guards no other memory.
static MAY_RUN: AtomicBool = AtomicBool::new(false);
/// How many values of [`KeepReader`] exist. It grows only under `LIBRARY`.
static KEEPERS: AtomicU32 = AtomicU32::new(0);

/// Keeps the reader running while a child has a copy of the userfaultfd. The copy keeps monitoring on, so without a
/// reader the next munmap would block until the child closed it, and the child may be waiting for this process.
pub struct KeepReader(());

impl KeepReader {
    pub fn begin() -> Self {
        let _section = Section::enter();
        let _library = LIBRARY.lock();
        KEEPERS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for KeepReader {
    fn drop(&mut self) {
        KEEPERS.fetch_sub(1, Relaxed);
    }
}

/// How often pages have been replaced with no event. The program orders its own use of them after that call.
static SILENT_CHANGES: AtomicU32 = AtomicU32::new(0);

/// Makes a call that replaces pages with no event. It is rare, so every ticket becomes void.
pub fn void_all<T>(call: impl FnOnce() -> T) -> T {
    let outcome = call();
    SILENT_CHANGES.fetch_add(1, Relaxed);
    outcome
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
    let _section = Section::enter();
    let _library = LIBRARY.lock();
    *CURRENT.lock() = Current::Impossible;
}

/// # Safety
/// `T` is the structure that `request` takes.
unsafe fn ioctl<T>(faults: &PrivateFd, request: u32, mut argument: T) -> Result<usize> {
    // SAFETY: the kernel reads and writes one `T`, which `argument` is.
    unsafe { syscall!(SYS_ioctl, faults.get().0, request as usize, &raw mut argument) }
}

fn open() -> Result<PrivateFd> {
    // Docker's filter does not allow userfaultfd, and another may kill for it.
    if rustix::thread::secure_computing_mode() != Ok(rustix::thread::SecureComputingMode::Disabled) {
        return Err(Errno(libc::EPERM));
    }
    let flags = UserfaultfdFlags::CLOEXEC
        | UserfaultfdFlags::NONBLOCK
        | UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
    // SAFETY: it is used only to hear of changes, and never to serve a fault.
    let faults = PrivateFd::open(|| unsafe { userfaultfd(flags) })?;
    let api = uffdio_api { api: UFFD_API.into(), features: FEATURES.into(), ioctls: 0 };
    // SAFETY: UFFDIO_API takes a `uffdio_api`.
    unsafe { ioctl(&faults, UFFDIO_API, api) }.map(|_| faults)
}

/// Whether memory can be monitored. Some kernels have userfaultfd, and not its write protection.
pub fn check_kernel() -> Result<()> {
    let page = memory::Mapping::anonymous(memory::page_size())?;
    let len = memory::page_size();
    // The descriptor closes first, since the page's unmapping would wait for a reader.
    let faults = open()?;
    register(&faults, page.at(0) as usize..page.at(len) as usize).map(drop)
}

fn register(faults: &PrivateFd, range: Range<usize>) -> Result<usize> {
    let range = uffdio_range { start: range.start as u64, len: range.len() as u64 };
    let argument = uffdio_register { range, mode: UFFDIO_REGISTER_MODE_WP.into(), ioctls: 0 };
    // SAFETY: UFFDIO_REGISTER takes a `uffdio_register`.
    unsafe { ioctl(faults, UFFDIO_REGISTER, argument) }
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
        let faults = open()?;
        let page = memory::page_size();
        let changes =
            Changes { slots: [const { Slot::Free }; TICKETS], discards: [const { (0..0, Instant(0)) }; DISCARDS] };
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
            // The event of a madvise counts as pending until its thread has woken, even after `durations::DISCARD_TIME`.
            if changes.may_be_discarded(&pages) || !self.has_no_pending_event() {
                return None;
            }
            let index = changes.slots.iter().position(|slot| *slot == Slot::Free)?;
            changes.slots[index] = Slot::Valid(pages.clone());
            index
        };
        let ticket = Ticket { monitor: self.clone(), index, silent_changes: SILENT_CHANGES.load(Relaxed) };
        // Monitoring part of a mapping would split it, and the program's mremap would then fail.
        register(&self.shared.faults, whole_mappings(pages)?).ok().map(|_| ticket)
    }

    /// munmap sends its event after it has unmapped, so the address may be in use again before the event is read.
    fn has_no_pending_event(&self) -> bool {
        // While an event is pending, the ioctl fails with EAGAIN before it looks the range up. The range is a page of
        // code, which gives ENOENT otherwise: a monitored range would cost a TLB flush.
        let code = Self::has_no_pending_event as *const () as usize / self.page * self.page;
        let range = uffdio_range { start: code as u64, len: self.page as u64 };
        // SAFETY: UFFDIO_WRITEPROTECT takes a `uffdio_writeprotect`.
        let outcome =
            unsafe { ioctl(&self.shared.faults, UFFDIO_WRITEPROTECT, uffdio_writeprotect { range, mode: 0 }) };
        outcome == Err(Errno(libc::ENOENT))
    }
}

fn read_events(shared: &Shared) {
    loop {
        let mut entries = [shared.faults.get(), shared.stop.fd()].map(|fd| PollEntry::new(fd, Events::IN));
        let _ = poll::wait(&mut entries, None);
        if !entries[1].found.is_empty() {
            // This thread's exit unmaps memory, and nobody would read that event. So close the userfaultfd first, by
            // replacing it, which takes no lock.
            let _ = fd::replace(shared.stop.fd(), shared.faults.get());
            return;
        }
        let mut changes = shared.changes.lock();
        while let Some((gone, is_discard)) = read_event(&shared.faults) {
            changes.note(gone, is_discard);
        }
    }
}

/// The range that the next event is about, and whether madvise caused it.
fn read_event(faults: &PrivateFd) -> Option<(Range<usize>, bool)> {
    let mut bytes = [0; size_of::<uffd_msg>()];
    fd::read(faults.get(), &mut bytes).ok().filter(|&len| len == bytes.len())?;
    // SAFETY: a message holds only integers, so any bytes are valid for it and for each member of its union.
    let (event, remap, remove) = unsafe {
        let message: uffd_msg = std::mem::transmute(bytes);
        (u32::from(message.event), message.arg.remap, message.arg.remove)
    };
    // munmap's event has the same form as madvise's.
    let (start, end) =
        if event == UFFD_EVENT_REMAP { (remap.from, remap.from + remap.len) } else { (remove.start, remove.end) };
    Some((start as usize..end as usize, event == UFFD_EVENT_REMOVE))
}

/// One monitored buffer.
pub struct Ticket {
    monitor: Arc<Monitor>,
    index: usize,
    silent_changes: u32,
}

impl Monitored for Ticket {
    fn is_void(&self) -> bool {
        self.silent_changes != SILENT_CHANGES.load(Relaxed)
            || self.monitor.shared.changes.lock().slots[self.index] == Slot::Void
    }

    fn is_valid(&self) -> bool {
        let changes = self.monitor.shared.changes.lock();
        self.silent_changes == SILENT_CHANGES.load(Relaxed)
            && changes.slots[self.index] != Slot::Void
            && self.monitor.has_no_pending_event()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.monitor.shared.changes.lock().slots[self.index] = Slot::Free;
    }
}
