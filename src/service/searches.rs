//! The searches that one thread runs. They run without any connection's lock.
//!
//! A connection may be over sooner than a search is. Where others are likely to follow, its search goes on *late* for a
//! moment, and leaves them a spare lane.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::backoff::Backoff;
use crate::config::LaneChoice;
use crate::connection::admission::{Stage, admit};
use crate::connection::ownership::{self, Holders};
use crate::connection::{self, Handle};
use crate::durations;
use crate::lane::Lane;
use crate::lane::shm::spare;
use crate::link::Links;
use crate::setup;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::rate::Throttle;
use crate::sys::{Errno, holders, interface, net};
use crate::transport::{
    self, Endpoints, Fds, Folder, LaneParams, Outcome, QueuePairPool, Rendezvous, Stamped, TcpPath, TcpSocket,
    Transport,
};
use crate::wire::Reason;

/// Added to a connection's index for its late search, since the next connection takes that index.
const LATE: u32 = 1 << 31;

/// The epoll set that a thread waits on.
pub(super) trait Watcher {
    /// Has [`Searches::step`] called with `index` when `fd` is readable.
    fn watch(&self, fd: Fd, index: u32) -> crate::sys::Result<()>;
    fn unwatch(&self, fd: Fd);
}

/// What a connection wants of a search.
#[derive(Clone, Copy)]
pub(super) struct SearchRequest {
    endpoints: Endpoints,
    type_of_service: u8,
    is_required: bool,
    is_recurring: bool,
    node: Option<u32>,
    /// [`ownership::sharings`], if no other process had the socket.
    sole_at: Option<u32>,
    transport: Result<&'static dyn Transport, Reason>,
    /// Whether the shared folder is searched beside the chosen transport.
    has_folder: bool,
    delay: Duration,
}

impl SearchRequest {
    /// `None` if it seeks no lane.
    pub fn of(handle: Handle) -> Option<Self> {
        let locked = handle.lock()?;
        let settings = &setup::get().settings;
        let endpoints = locked.sought_endpoints()?;
        let type_of_service = settings.tos.unwrap_or_else(|| net::type_of_service(locked.io.fd(), endpoints.peer));
        let is_required = locked.io.stream.lacks_required_lane();
        let is_recurring = locked.io.tcp.is_recurring();
        let sole_at = (!locked.ownership.is_shared()).then(ownership::sharings);
        let node = locked.numa_node();
        drop(locked);
        let transport = transport::choose(settings.lane, endpoints.peer);
        let has_folder = Folder::find(settings).is_some();
        Some(Self {
            endpoints,
            type_of_service,
            is_required,
            is_recurring,
            node,
            sole_at,
            transport,
            has_folder,
            delay: Duration::ZERO,
        })
    }

    /// The same request for the shared folder, if there is one.
    pub fn in_folder(self) -> Option<Self> {
        let delay = if self.transport.is_ok() && !self.is_slow() { durations::NEARBY_FIRST } else { Duration::ZERO };
        self.has_folder.then_some(Self { transport: Ok(&Folder), delay, ..self })
    }

    pub fn is_slow(&self) -> bool {
        self.transport.is_ok_and(|transport| transport.is_slow())
    }

    /// If the connection may live on in another process, a late search would take that one's rendezvous.
    fn may_leave_spare(&self) -> bool {
        self.is_recurring
            && self.sole_at == Some(ownership::sharings())
            && self.transport.is_ok_and(|transport| transport.is_quick(&self.endpoints))
    }
}

impl TcpSocket for Handle {
    fn stamp(&self) -> Option<Stamped> {
        let locked = self.lock()?;
        locked.io.options.stamped(locked.io.fd(), locked.state.endpoints()?)
    }

    fn path(&self) -> Result<TcpPath, Errno> {
        let path = self.update(|connection| {
            connection.io.options.is_path_judged = true;
            connection.state.endpoints().map(|ends| TcpPath::of(connection.io.fd(), ends.peer, ends.role))
        });
        path.flatten().unwrap_or(Err(Errno(libc::ENOTCONN)))
    }

    fn explain(&self, reason: Reason, detail: String) {
        self.update(|connection| connection.journal.explain(reason, detail));
    }

    fn name_device(&self, name: String) {
        self.update(|connection| connection.journal.name_device(name));
    }
}

/// One connection that wants a lane.
struct Search {
    handle: Handle,
    request: SearchRequest,
    params: LaneParams,
    is_admitted: bool,
    attempt: Option<Box<dyn Rendezvous>>,
    watched: Fds,
    /// The attempt's own deadline, which is among the retries.
    deadline: Option<Instant>,
    /// When this search first saw its client in the shared folder, and began to wait for that.
    yields_since: Option<Instant>,
    /// Whether another holder was in the way of the last try.
    has_yielded: bool,
    pause: Duration,
    /// The connection's traffic when resources were last found lacking.
    traffic: Option<u64>,
    late_until: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Searches {
    /// By the connection's index.
    open: BTreeMap<u32, Search>,
    retries: BTreeSet<(Instant, u32)>,
    evictions: Throttle,
    links: Arc<Links>,
    pool: Arc<QueuePairPool>,
    /// The last local address that was asked about, and whether it is a container's.
    last_address: Option<(IpAddr, bool)>,
}

impl Search {
    fn begin(&mut self) -> Result<Box<dyn Rendezvous>, Reason> {
        admit(Stage::Search(&|| self.params.pool.free_idle() | spare::clear()))?;
        let transport = self.request.transport?;
        if !self.is_admitted {
            transport.admit(&self.params)?;
            self.is_admitted = true;
        }
        transport.start(&self.params)
    }

    /// Whether to wait, because the search in the shared folder may still give an shm lane.
    fn yields_to_folder(&mut self) -> bool {
        self.request.is_slow()
            && self.request.has_folder
            && Folder::may_have_client(&self.params)
            && Instant::now() < *self.yields_since.get_or_insert_with(Instant::now) + durations::FOLDER_FIRST
    }

    /// Whether another program that has the socket is in the way.
    fn yields_to_holders(&mut self) -> bool {
        let obstacle = match self.handle.update(|connection| connection.ownership.holders(&mut connection.io)) {
            Some(Holders::InTheWay(reason)) => Some(reason),
            Some(Holders::Unknown(_, inode)) if holders::is_sole_holder(inode) == Some(true) => {
                self.handle.update(|connection| connection.ownership.trust_holders(&connection.io));
                None
            }
            Some(Holders::Unknown(reason, _)) => Some(reason),
            Some(Holders::Dormant) | None => None,
        };
        let has_cleared = std::mem::replace(&mut self.has_yielded, obstacle.is_some()) && obstacle.is_none();
        if has_cleared {
            self.pause = durations::FIRST_DIAL_PAUSE;
        }
        if let Some(reason) = obstacle.or(has_cleared.then_some(Reason::NoAnswer)) {
            self.note_trouble(reason);
        }
        obstacle.is_some()
    }

    fn step(&mut self) -> Outcome {
        if setup::is_drained() {
            return Outcome::Failed(Reason::Drained);
        } else if self.late_until.is_some_and(|end| Instant::now() >= end || admit(Stage::Search(&|| false)).is_err()) {
            return Outcome::Failed(Reason::NoAnswer);
        } else if self.attempt.is_none() && (self.yields_to_folder() || self.yields_to_holders()) {
            return Outcome::Retry;
        }
        match self.attempt.take().map_or_else(|| self.begin(), Ok) {
            Ok(attempt) => self.attempt.insert(attempt).step(),
            Err(reason) => Outcome::Failed(reason),
        }
    }

    fn conclude(&self, result: Result<Box<dyn Lane>, Reason>) {
        let mut result = Some(result);
        if self.late_until.is_none() {
            self.handle.update(|connection| {
                let is_wanted = connection.sought_endpoints().is_some();
                result.take_if(|_| is_wanted).map(|result| connection.handle_search_result(result))
            });
        }
        if let Some(Ok(lane)) = result {
            lane.retire();
        }
    }

    /// Whether the connection's other search goes on, though this one has failed.
    fn leaves_hope(&self, reason: Reason) -> bool {
        self.request.has_folder && (reason.rules_out_transport() || reason == Reason::SharedDir)
    }

    fn note_trouble(&self, reason: Reason) {
        self.handle.update(|connection| connection.note_search_trouble(reason));
    }

    /// A quick transport's refusals are not counted. So its tries must soon become rare by themselves, in case the peer
    /// lacks the library.
    fn backoff(&self) -> Backoff {
        match self.params.link.is_refusing() {
            _ if self.has_yielded => Backoff::Gentle,
            true => Backoff::Steep,
            false if self.request.is_slow() => Backoff::Gentle,
            false => Backoff::Doubling,
        }
    }
}

impl Searches {
    pub fn next_retry(&self) -> Option<Instant> {
        self.retries.first().map(|retry| retry.0)
    }

    pub fn with_pool(pool: Arc<QueuePairPool>) -> Self {
        Self { pool, ..Self::default() }
    }

    /// Starts or ends a connection's search, as its stream now wants.
    pub fn update(&mut self, poller: &dyn Watcher, handle: Handle, request: Option<SearchRequest>) {
        let index = handle.index();
        let is_open = self.open.get(&index).is_some_and(|search| search.handle.is_current());
        if !is_open || (request.is_none() && handle.is_current()) {
            self.end(poller, index);
        }
        match request {
            Some(
                request @ SearchRequest { endpoints, type_of_service, is_required, is_recurring, node, delay, .. },
            ) if !is_open => {
                let link = self.links.between(endpoints.local.ip(), endpoints.peer.ip());
                let pool = self.pool.clone();
                let settings = setup::get().settings.clone();
                let socket = Some(Arc::new(handle) as _);
                let params = LaneParams {
                    endpoints,
                    settings,
                    type_of_service,
                    is_required,
                    is_recurring,
                    node,
                    link,
                    links: self.links.clone(),
                    network_use: None,
                    pool,
                    socket,
                };
                let watched = Fds::default();
                let pause = durations::FIRST_DIAL_PAUSE;
                let search = Search {
                    handle,
                    request,
                    params,
                    is_admitted: false,
                    attempt: None,
                    watched,
                    deadline: None,
                    yields_since: None,
                    has_yielded: false,
                    pause,
                    traffic: None,
                    late_until: None,
                };
                self.open.insert(index, search);
                if delay.is_zero() {
                    self.step(poller, index);
                } else {
                    self.retries.insert((Instant::now() + delay, index));
                }
            }
            _ => {}
        }
    }

    /// Drops a search that its connection needs no more, or makes it late.
    fn end(&mut self, poller: &dyn Watcher, index: u32) {
        if let Some(search) = self.open.remove(&index).filter(|search| search.request.may_leave_spare())
            && let Entry::Vacant(place) = self.open.entry(index | LATE)
        {
            let end = Instant::now() + durations::LATE_SEARCH;
            place.insert(Search { late_until: Some(end), ..search });
            self.retries.insert((end, index | LATE));
            self.step(poller, index | LATE);
        }
    }

    /// Takes lanes from idle connections for a busy one. Returns whether the search is worth another try.
    fn make_room(&mut self, search: &mut Search) -> bool {
        const EVICTIONS: usize = 8;
        spare::clear();
        let traffic = search.handle.lock().map(|locked| locked.io.stream.accounts.traffic());
        let earlier = std::mem::replace(&mut search.traffic, traffic);
        if earlier.is_some() && earlier != traffic {
            self.evictions.run(durations::EVICTION_AGE, 0, || connection::evict_quiet(EVICTIONS));
        }
        search.pause = search.pause.max(durations::EVICTION_AGE / 2);
        earlier != traffic
    }

    /// Whether the connection's local address is a container's. The shared folder is then a likelier remedy than an
    /// RDMA device.
    fn lacks_folder(&mut self, search: &Search) -> bool {
        let ip = search.params.endpoints.local.ip();
        self.last_address.take_if(|last| last.0 != ip);
        search.params.settings.lane != LaneChoice::Rdma
            && search.handle.lock().is_some_and(|locked| locked.io.stream.accounts.best_lane().is_none())
            && self.last_address.get_or_insert_with(|| (ip, interface::is_containers(ip))).1
    }

    pub fn retry_due(&mut self, poller: &dyn Watcher) {
        let later = self.retries.split_off(&(Instant::now(), u32::MAX));
        for (_, index) in std::mem::replace(&mut self.retries, later) {
            self.step(poller, index);
        }
    }

    pub fn step(&mut self, poller: &dyn Watcher, index: u32) {
        let Some(mut search) = self.open.remove(&index) else { return };
        // A descriptor may become a lane's, so it leaves the set before it can change hands.
        std::mem::take(&mut search.watched).into_iter().flatten().for_each(|fd| poller.unwatch(fd));
        if let Some(deadline) = search.deadline.take() {
            self.retries.remove(&(deadline, index));
        }
        let outcome = search.step();
        if let Some(reason) = search.attempt.as_ref().and_then(|attempt| attempt.trouble()) {
            search.note_trouble(reason);
        }
        let result = match outcome {
            Outcome::Found(lane) => Ok(lane),
            Outcome::Failed(reason) if search.leaves_hope(reason) => {
                search.note_trouble(reason);
                search.attempt = None;
                return drop(self.open.insert(index, search));
            }
            Outcome::Failed(Reason::NoRdmaDevice | Reason::NoRdmaLibrary) if self.lacks_folder(&search) => {
                Err(Reason::NoSharedDir)
            }
            Outcome::Failed(reason) if reason != Reason::NoResources || !self.make_room(&mut search) => Err(reason),
            outcome @ (Outcome::Retry | Outcome::Failed(_)) => {
                if let Outcome::Failed(reason) = outcome {
                    search.note_trouble(reason);
                }
                self.retries.insert((Instant::now() + search.pause, index));
                search.attempt = None;
                search.pause = search.backoff().lengthen(search.pause);
                return drop(self.open.insert(index, search));
            }
            Outcome::Waiting => {
                search.watched = search.attempt.as_ref().map(|attempt| attempt.fds()).unwrap_or_default();
                search.deadline = search.attempt.as_ref().and_then(|attempt| attempt.deadline());
                self.retries.extend(search.deadline.map(|deadline| (deadline, index)));
                match search.watched.into_iter().flatten().try_for_each(|fd| poller.watch(fd, index)) {
                    Ok(()) => return drop(self.open.insert(index, search)),
                    Err(_) => Err(Reason::NoResources),
                }
            }
        };
        search.attempt = None;
        search.conclude(result);
    }
}
