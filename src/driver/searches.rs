//! The background thread's rendezvous. They run without any connection's lock, since verbs calls are slow.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::service::{self, Descriptors, Source, lock_own};
use super::{Connection, Handle, LARGEST_LOW_WATER, idle, setup};
use crate::link::Links;
use crate::sys::clock::Instant;
use crate::sys::loan::Loan;
use crate::sys::thread::{self, Section};
use crate::sys::{net, private};
use crate::transport::{self, Endpoints, Order, Progress, Rendezvous};
use crate::wire::Reason;

/// A dial can come before the listener. The pause doubles from the first value to the second.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

struct Search {
    handle: Handle,
    order: Order,
    attempt: Option<Box<dyn Rendezvous>>,
    watched: Option<RawFd>,
    pause: Duration,
    /// The connection's traffic when resources were last found lacking.
    traffic: Option<u64>,
}

#[derive(Default)]
pub(super) struct Searches {
    /// By the connection's index.
    open: BTreeMap<u32, Search>,
    retries: BTreeSet<(Instant, u32)>,
    next_eviction: Instant,
    links: Links,
}

/// Whether this host has any lane towards `peer`. It sends nothing, and says nothing of what is at the other end.
pub fn could_reach(peer: SocketAddr) -> Result<(), Reason> {
    let _section = Section::enter();
    thread::without_cancellation(|| transport::choose(setup::get().settings.lane, peer)?.could_reach(peer))
}

/// Loads the RDMA libraries, if a lane to `peer` needs them. The caller may be a constructor that holds the loader's
/// lock and waits for its first bytes to go, and the background thread could then neither load them nor give up.
pub fn load_libraries(peer: SocketAddr) {
    let _section = Section::enter();
    if let Ok(transport) = transport::choose(setup::get().settings.lane, peer) {
        thread::without_cancellation(|| transport.load());
    }
}

/// Whether the process has a ring that was set up past the hooks, as by a static liburing. The answer keeps for a while.
fn has_io_uring() -> bool {
    /// When to look again. Only the background thread uses it.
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

impl Search {
    fn begin(&self) -> Result<Box<dyn Rendezvous>, Reason> {
        if has_io_uring() {
            return Err(Reason::IoUring);
        } else if !private::has_room_for_lane() {
            return Err(Reason::NoResources);
        }
        Ok(transport::choose(self.order.settings.lane, self.order.endpoints.peer)?.start(&self.order))
    }
}

/// The program's own IP_TOS or IPV6_TCLASS, without the bits that belong to congestion control.
fn type_of_service(socket: RawFd, endpoints: &Endpoints) -> u8 {
    let (level, name) = match endpoints.peer {
        SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TOS),
        SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
    };
    net::option::<i32>(socket, level, name).unwrap_or(0) as u8 & !3
}

/// Whether anything outside the stream speaks against a lane now.
fn admit(connection: &mut Connection) -> Result<(), Reason> {
    connection.reread_low_water();
    if connection.low_water > LARGEST_LOW_WATER {
        Err(Reason::SocketOption)
    } else if service::is_refusing_lanes() && !connection.stream.lacks_required_lane() {
        Err(Reason::Quiesced)
    } else if connection.is_awaited_elsewhere() {
        Err(Reason::Forked)
    } else {
        connection.prepare_interests_for_lane().or(Err(Reason::NoResources))
    }
}

impl Searches {
    pub fn next_retry(&self) -> Option<Instant> {
        self.retries.first().map(|retry| retry.0)
    }

    /// Starts or ends a connection's search, as its stream now wants.
    pub fn update(&mut self, descriptors: &Descriptors, handle: Handle) {
        let index = handle.index();
        let wanted = handle.lock().filter(|held| held.watched.seeking).and_then(|held| {
            let endpoints = held.endpoints?;
            Some((endpoints, setup::get().settings.tos.unwrap_or_else(|| type_of_service(held.tcp.fd, &endpoints))))
        });
        let is_open = self.open.get(&index).is_some_and(|search| search.handle.is_current());
        match wanted {
            Some((endpoints, tos)) if !is_open => {
                let link = self.links.between(endpoints.local.ip(), endpoints.peer.ip());
                let order = Order { endpoints, settings: setup::get().settings, type_of_service: tos, link };
                self.open.insert(
                    index,
                    Search { handle, order, attempt: None, watched: None, pause: FIRST_PAUSE, traffic: None },
                );
                self.step(descriptors, index);
            }
            None if handle.is_current() || !is_open => drop(self.open.remove(&index)),
            _ => {}
        }
    }

    /// Takes lanes from idle connections for a busy one. Returns whether the search is worth another try.
    fn make_room(&mut self, search: &mut Search) -> bool {
        let traffic = search.handle.lock().map(|held| held.traffic());
        let earlier = std::mem::replace(&mut search.traffic, traffic);
        let now = Instant::now();
        if earlier.is_some() && earlier != traffic && now >= self.next_eviction {
            idle::evict(now);
            self.next_eviction = now + idle::EVICTION_AGE;
        }
        search.pause = search.pause.max(idle::EVICTION_AGE / 2);
        earlier != traffic
    }

    pub fn retry_due(&mut self, descriptors: &Descriptors) {
        let later = self.retries.split_off(&(Instant::now(), u32::MAX));
        for (_, index) in std::mem::replace(&mut self.retries, later) {
            self.step(descriptors, index);
        }
    }

    pub fn step(&mut self, descriptors: &Descriptors, index: u32) {
        let Some(mut search) = self.open.remove(&index) else { return };
        // The descriptor may become a lane's, so it leaves the set before it can change hands.
        if let Some(fd) = search.watched.take() {
            descriptors.unwatch(fd);
        }
        let loan = Loan::begin();
        let progress = match search.attempt.take().map_or_else(|| search.begin(), Ok) {
            Ok(attempt) => search.attempt.insert(attempt).step(),
            Err(reason) => Progress::Failed(reason),
        };
        drop(loan);
        let outcome = match progress {
            Progress::Found(lane) => Ok(lane),
            Progress::Failed(reason) if reason != Reason::NoResources || !self.make_room(&mut search) => Err(reason),
            Progress::Retry | Progress::Failed(_) => {
                self.retries.insert((Instant::now() + search.pause, index));
                (search.attempt, search.pause) = (None, (search.pause * 2).min(LONGEST_PAUSE));
                return drop(self.open.insert(index, search));
            }
            Progress::Waiting => {
                search.watched = search.attempt.as_ref().and_then(|attempt| attempt.fd());
                match search.watched.map(|fd| descriptors.watch(fd, libc::EPOLLIN, Source::Rendezvous, index)) {
                    Some(Ok(())) => return drop(self.open.insert(index, search)),
                    _ => Err(Reason::NoResources),
                }
            }
        };
        search.attempt = None;
        let Some(mut held) = lock_own(search.handle) else { return };
        let connection = &mut *held;
        connection.watched.seeking = false;
        connection.touch();
        match outcome.and_then(|lane| admit(connection).map(|()| lane)) {
            Ok(lane) => {
                connection.engage_share();
                connection.stream.handle_lane(&mut connection.tcp, lane);
            }
            Err(reason) => connection.stream.handle_no_lane(&mut connection.tcp, reason),
        }
    }
}
