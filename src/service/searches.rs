//! One thread's rendezvous. They run without any connection's lock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::connection::{self, EVICTION_AGE, Handle};
use crate::link::Links;
use crate::setup;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::transient::TransientNumbers;
use crate::sys::{allocator, private};
use crate::transport::{self, Endpoints, Order, Outcome, Rendezvous, Stock, Transport};
use crate::wire::Reason;

/// A dial can come before the listener. The pause doubles from the first value to the second.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// For a peer that keeps refusing, it grows fourfold, and up to this.
const LONGEST_PAUSE_IF_REFUSED: Duration = Duration::from_secs(1);

/// The epoll set that a thread waits on.
pub(super) trait Watcher {
    /// Has [`Searches::step`] called with `index` when `fd` is readable.
    fn watch(&self, fd: Fd, index: u32) -> crate::sys::Result<()>;
    fn unwatch(&self, fd: Fd);
}

/// What a connection wants of a search.
#[derive(Clone, Copy)]
pub(super) struct Wish {
    endpoints: Endpoints,
    type_of_service: u8,
    transport: Result<&'static dyn Transport, Reason>,
}

impl Wish {
    /// `None` if it seeks no lane.
    pub fn of(handle: Handle) -> Option<Self> {
        let (locked, settings) = (handle.lock()?, &setup::get().settings);
        let endpoints = locked.sought_endpoints()?;
        let type_of_service = settings.tos.unwrap_or_else(|| locked.type_of_service(endpoints.peer));
        drop(locked);
        Some(Self { endpoints, type_of_service, transport: transport::choose(settings.lane, endpoints.peer) })
    }

    pub fn is_slow(&self) -> bool {
        self.transport.is_ok_and(|transport| transport.is_slow())
    }
}

/// One connection that wants a lane.
struct Seeker {
    handle: Handle,
    transport: Result<&'static dyn Transport, Reason>,
    order: Order,
    attempt: Option<Box<dyn Rendezvous>>,
    watched: Option<Fd>,
    pause: Duration,
    /// The connection's traffic when resources were last found lacking.
    traffic: Option<u64>,
}

#[derive(Default)]
pub(super) struct Searches {
    /// By the connection's index.
    open: BTreeMap<u32, Seeker>,
    retries: BTreeSet<(Instant, u32)>,
    next_eviction: Instant,
    links: Links,
    stock: Arc<Stock>,
}

/// Whether the process has a ring that was set up past the hooks, as by a static liburing. The answer keeps for a while.
fn has_io_uring() -> bool {
    /// When to look again. It only saves work.
    static NEXT_LOOK: AtomicU64 = AtomicU64::new(0);
    const RING: &[u8] = b"anon_inode:[io_uring]";
    let now = Instant::now();
    if now.0 >= NEXT_LOOK.load(Relaxed) {
        let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
        if maps.split(|&byte| byte == b'\n').any(|line| line.ends_with(RING)) {
            setup::veto(Reason::IoUring);
        }
        NEXT_LOOK.store((now + (Instant::now().since(now) * 100).max(Duration::from_secs(1))).0, Relaxed);
    }
    setup::vetoed() == Some(Reason::IoUring)
}

impl Seeker {
    fn begin(&self) -> Result<Box<dyn Rendezvous>, Reason> {
        if allocator::is_starved() {
            return Err(Reason::NoResources);
        } else if has_io_uring() {
            return Err(Reason::IoUring);
        } else if !(private::has_room_for_lane() || (self.order.stock.free_spares() && private::has_room_for_lane())) {
            return Err(Reason::NoResources);
        }
        self.transport?.start(&self.order)
    }

    fn lengthen_pause(&mut self) {
        let (factor, longest) =
            if self.order.link.is_refusing() { (4, LONGEST_PAUSE_IF_REFUSED) } else { (2, LONGEST_PAUSE) };
        self.pause = (self.pause * factor).min(longest);
    }
}

impl Searches {
    pub fn next_retry(&self) -> Option<Instant> {
        self.retries.first().map(|retry| retry.0)
    }

    pub fn with_stock(stock: Arc<Stock>) -> Self {
        Self { stock, ..Self::default() }
    }

    /// Starts or ends a connection's search, as its stream now wants.
    pub fn update(&mut self, poller: &dyn Watcher, handle: Handle, wish: Option<Wish>) {
        let index = handle.index();
        let is_open = self.open.get(&index).is_some_and(|seeker| seeker.handle.is_current());
        match wish {
            Some(Wish { endpoints, type_of_service, transport }) if !is_open => {
                let (link, stock) = (self.links.between(endpoints.local.ip(), endpoints.peer.ip()), self.stock.clone());
                let order = Order { endpoints, settings: setup::get().settings, type_of_service, link, stock };
                self.open.insert(
                    index,
                    Seeker {
                        handle,
                        transport,
                        order,
                        attempt: None,
                        watched: None,
                        pause: FIRST_PAUSE,
                        traffic: None,
                    },
                );
                self.step(poller, index);
            }
            None if handle.is_current() || !is_open => drop(self.open.remove(&index)),
            _ => {}
        }
    }

    /// Takes lanes from idle connections for a busy one. Returns whether the search is worth another try.
    fn make_room(&mut self, seeker: &mut Seeker) -> bool {
        let traffic = seeker.handle.lock().map(|locked| locked.traffic());
        let earlier = std::mem::replace(&mut seeker.traffic, traffic);
        let now = Instant::now();
        if earlier.is_some() && earlier != traffic && now >= self.next_eviction {
            evict(now);
            self.next_eviction = now + EVICTION_AGE;
        }
        seeker.pause = seeker.pause.max(EVICTION_AGE / 2);
        earlier != traffic
    }

    pub fn retry_due(&mut self, poller: &dyn Watcher) {
        let later = self.retries.split_off(&(Instant::now(), u32::MAX));
        for (_, index) in std::mem::replace(&mut self.retries, later) {
            self.step(poller, index);
        }
    }

    pub fn step(&mut self, poller: &dyn Watcher, index: u32) {
        let Some(mut seeker) = self.open.remove(&index) else { return };
        // The descriptor may become a lane's, so it leaves the set before it can change hands.
        if let Some(fd) = seeker.watched.take() {
            poller.unwatch(fd);
        }
        let numbers = TransientNumbers::begin();
        let outcome = match seeker.attempt.take().map_or_else(|| seeker.begin(), Ok) {
            Ok(attempt) => seeker.attempt.insert(attempt).step(),
            Err(reason) => Outcome::Failed(reason),
        };
        drop(numbers);
        let result = match outcome {
            Outcome::Found(lane) => Ok(lane),
            Outcome::Failed(reason) if reason != Reason::NoResources || !self.make_room(&mut seeker) => Err(reason),
            outcome @ (Outcome::Retry | Outcome::Failed(_)) => {
                if let Outcome::Failed(reason) = outcome {
                    seeker.handle.update(|connection| connection.note_search_trouble(reason));
                }
                self.retries.insert((Instant::now() + seeker.pause, index));
                seeker.attempt = None;
                seeker.lengthen_pause();
                return drop(self.open.insert(index, seeker));
            }
            Outcome::Waiting => {
                seeker.watched = seeker.attempt.as_ref().and_then(|attempt| attempt.fd());
                match seeker.watched.map(|fd| poller.watch(fd, index)) {
                    Some(Ok(())) => return drop(self.open.insert(index, seeker)),
                    _ => Err(Reason::NoResources),
                }
            }
        };
        seeker.attempt = None;
        seeker.handle.update(|connection| connection.handle_search_result(result));
    }
}

/// Frees a few lanes that have been quiet since an earlier call.
fn evict(now: Instant) {
    const EVICTIONS: usize = 8;
    let managed = connection::all().into_iter().filter(|handle| handle.is_managed());
    managed
        .filter(|handle| handle.update(|connection| connection.evict(now)) == Some(true))
        .take(EVICTIONS)
        .for_each(drop);
}
