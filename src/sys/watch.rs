//! Tells when memory stops being what it was, by userfaultfd. No page is ever protected, so no access ever faults.
//!
//! A thread that unmaps watched memory sleeps until the event has been read, and may hold any lock meanwhile, even
//! malloc's. So the reader is a thread of its own, which takes one lock that nobody allocates under.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::clock::Instant;
use super::lock::Lock;
use super::memory::Mapping;
use super::own_thread::OwnThread;
use super::poll::{self, Event};
use super::private::PrivateFd;
use super::thread::{self, Section};
use super::{Errno, Result, fd, syscall};

// From linux/userfaultfd.h.
const USER_MODE_ONLY: i32 = 1;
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

// An entry of /proc/self/pagemap.
const PAGE_PRESENT: u64 = 1 << 63;
const PAGE_SWAPPED: u64 = 1 << 62;
const PAGE_OF_FILE: u64 = 1 << 61;

const TICKETS: usize = 256;

#[derive(Clone, PartialEq, Eq)]
enum Place {
    Free,
    Valid(Range<usize>),
    Void,
}

/// madvise reports before it drops the pages, and nothing tells when it has. Its range is not watched for this long.
const DISCARD_TIME: Duration = Duration::from_secs(1);
const DISCARDS: usize = 64;

struct Changes {
    places: [Place; TICKETS],
    /// The latest ranges given to madvise, and when each can be watched again.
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
    /// The reader closes it, which ends all watching.
    faults: PrivateFd,
    stop: Event,
}

pub struct Watcher {
    shared: Arc<Shared>,
    thread: Option<OwnThread>,
    /// Watched memory of our own, to ask the kernel about.
    probe: Mapping,
    page: usize,
}

/// The process's watcher while any cache uses it, or `None` if there can be none. Taken only under `LIBRARY`.
static CURRENT: Lock<Option<Weak<Watcher>>> = Lock::new(Some(Weak::new()));

/// A forked child's memory is not watched, and it has no reader.
pub(crate) fn forget_watcher() {
    if let Some(current) = &mut *CURRENT.lock() {
        *current = Weak::new();
    }
}

/// The program uses userfaultfd itself, and a mapping can have only one.
pub fn stand_aside() {
    let (_section, _library) = (Section::enter(), super::verbs::LIBRARY.lock());
    *CURRENT.lock() = None;
}

fn control<const N: usize>(faults: &PrivateFd, request: usize, mut argument: [u64; N]) -> Result<usize> {
    // SAFETY: each request takes a structure of that many 64-bit words.
    unsafe { syscall!(SYS_ioctl, faults.get(), request, argument.as_mut_ptr()) }
}

impl Watcher {
    pub fn get() -> Option<Arc<Self>> {
        let _library = super::verbs::LIBRARY.lock();
        let mut current = CURRENT.lock();
        let watcher = current.as_ref()?.upgrade().map_or_else(|| Self::start().map(Arc::new), Ok);
        match &watcher {
            Ok(watcher) => *current = Some(Arc::downgrade(watcher)),
            Err(Errno::MFILE | Errno::NOMEM | Errno::AGAIN) => {}
            Err(_) => *current = None,
        }
        watcher.ok()
    }

    fn start() -> Result<Self> {
        // SAFETY: no pointers.
        let (faults, page) = unsafe {
            let faults = syscall!(SYS_userfaultfd, libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY)?;
            (PrivateFd::adopt(faults as i32)?, libc::getauxval(libc::AT_PAGESZ) as usize)
        };
        control(&faults, IOCTL_API, [API, FEATURES, 0])?;
        let probe = Mapping::anonymous(page)?;
        let changes =
            Changes { places: [const { Place::Free }; TICKETS], discards: [const { (0..0, Instant(0)) }; DISCARDS] };
        let shared = Arc::new(Shared { changes: Lock::new(changes), faults, stop: Event::new()? });
        let reader = shared.clone();
        let thread = Some(OwnThread::spawn(c"sidelane-watch", move || read_events(&reader))?);
        let watcher = Self { shared, thread, probe, page };
        watcher.register(watcher.probe.at(0) as usize..watcher.probe.at(page) as usize)?;
        Ok(watcher)
    }

    fn register(&self, range: Range<usize>) -> Result<usize> {
        control(&self.shared.faults, IOCTL_REGISTER, [range.start as u64, range.len() as u64, REGISTER_MODE_WP, 0])
    }

    /// Starts to watch a buffer in private, writable, anonymous memory. Any other can change with no event.
    pub fn watch(self: &Arc<Self>, buffer: Range<usize>) -> Option<Ticket> {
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
        let ticket = Ticket { watcher: self.clone(), index };
        // Watching part of a mapping would split it, and the program's mremap would then fail.
        self.register(whole_mappings(pages)?).ok().map(|_| ticket)
    }

    /// Whether no event is on its way. munmap reports only afterwards, when the address may be in use again.
    fn is_quiet(&self) -> bool {
        control(&self.shared.faults, IOCTL_WRITEPROTECT, [self.probe.at(0) as u64, self.page as u64, 0]).is_ok()
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            thread.join(|| self.shared.stop.set());
        }
    }
}

/// A line of /proc/self/maps.
struct Area {
    range: Range<usize>,
    is_writable: bool,
    is_private: bool,
    is_file: bool,
}

impl Area {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ');
        let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let (access, is_file) = (fields.next()?, fields.nth(2)? != b"0");
        Some(Self { range, is_writable: access.starts_with(b"rw"), is_private: access.ends_with(b"p"), is_file })
    }

    /// The mappings that hold a part of `range`, in order. Without /proc there are none.
    fn holding(range: &Range<usize>) -> Vec<Self> {
        let maps = thread::without_cancellation(|| std::fs::read("/proc/self/maps")).unwrap_or_default();
        let areas = maps.split(|&byte| byte == b'\n').map_while(Self::parse);
        areas.skip_while(|area| area.range.end <= range.start).take_while(|area| area.range.start < range.end).collect()
    }
}

/// The extent of the mappings that hold `pages`, if all are of the kind that can be watched.
fn whole_mappings(pages: Range<usize>) -> Option<Range<usize>> {
    let areas = Area::holding(&pages);
    let whole = areas.first()?.range.start..areas.last()?.range.end;
    let has_no_gap = whole.start <= pages.start
        && pages.end <= whole.end
        && areas.windows(2).all(|pair| pair[0].range.end == pair[1].range.start);
    (has_no_gap && areas.iter().all(|area| area.is_writable && area.is_private && !area.is_file)).then_some(whole)
}

/// Whether a page of `buffer` is in a private mapping, and still shows its file. To pin such a page the kernel copies
/// it for good, even for reading, and the program would no longer see what is written to the file.
pub fn follows_private_file(buffer: &Range<usize>) -> bool {
    let mut parts = Area::holding(buffer).into_iter().filter(|area| area.is_private && area.is_file);
    parts.any(|Area { range, .. }| !is_copied(range.start.max(buffer.start)..range.end.min(buffer.end)))
}

/// Whether every page is known to be the process's own copy already, as after a write.
fn is_copied(range: Range<usize>) -> bool {
    // SAFETY: getauxval only reads.
    let page = unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize;
    let (first, end) = (range.start / page, range.end.div_ceil(page));
    let mut entries = vec![[0; 8]; end - first];
    let read = || File::open("/proc/self/pagemap")?.read_exact_at(entries.as_flattened_mut(), 8 * first as u64);
    let is_own = |entry: u64| entry & (PAGE_PRESENT | PAGE_SWAPPED) != 0 && entry & PAGE_OF_FILE == 0;
    thread::without_cancellation(read).is_ok() && entries.into_iter().map(u64::from_ne_bytes).all(is_own)
}

fn read_events(shared: &Shared) {
    loop {
        let mut entries = [shared.faults.get(), shared.stop.fd()].map(|fd| poll::entry(fd, libc::POLLIN));
        let _ = poll::wait(&mut entries, None);
        if entries[1].revents != 0 {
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

/// One watched buffer.
pub struct Ticket {
    watcher: Arc<Watcher>,
    index: usize,
}

impl Ticket {
    /// Whether the buffer is known to have changed. It makes no system call, and may lag.
    pub fn is_void(&self) -> bool {
        self.watcher.shared.changes.lock().places[self.index] == Place::Void
    }

    /// Whether the buffer still has the pages that it had when the ticket was made.
    pub fn is_valid(&self) -> bool {
        let changes = self.watcher.shared.changes.lock();
        changes.places[self.index] != Place::Void && self.watcher.is_quiet()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.watcher.shared.changes.lock().places[self.index] = Place::Free;
    }
}
