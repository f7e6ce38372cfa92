//! The thread that sets up rdma lanes. A card takes milliseconds for each, and the background thread must go on serving
//! other connections meanwhile. That thread starts this one at first need, and stops it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::searches::{SearchRequest, Searches, Watcher};
use crate::connection::Handle;
use crate::sys::Result;
use crate::sys::clock::Instant;
use crate::sys::epoll::{self, EpollEvent, EpollFlags};
use crate::sys::eventfd::EventFd;
use crate::sys::fd::Fd;
use crate::sys::lock::{Lock, Rank};
use crate::sys::own_thread::OwnThread;
use crate::sys::private::PrivateFd;
use crate::transport::{self, QueuePairPool};

/// Any other event's data is a connection's index.
const WAKE: u64 = 1 << 32;
const ALARM: u64 = 2 << 32;

struct Shared {
    epoll: PrivateFd,
    wake: Arc<EventFd>,
    /// Connections that have begun or ended a search.
    inbox: Lock<Vec<(Handle, Option<SearchRequest>)>>,
    /// Setting `wake` afterwards makes the store visible to the thread.
    is_stopping: AtomicBool,
}

impl Watcher for Shared {
    fn watch(&self, fd: Fd, index: u32) -> Result<()> {
        epoll::add_or_modify(self.epoll.get(), fd, EpollFlags::IN, index.into())
    }

    fn unwatch(&self, fd: Fd) {
        epoll::remove(self.epoll.get(), fd);
    }
}

pub(super) struct SetupThread {
    shared: Arc<Shared>,
    thread: OwnThread,
}

impl SetupThread {
    pub fn start() -> Result<Self> {
        let epoll = epoll::create()?;
        let wake = Arc::new(EventFd::new()?);
        epoll::add(epoll.get(), wake.fd(), EpollFlags::IN, WAKE)?;
        let shared =
            Arc::new(Shared { epoll, wake, inbox: Lock::new(Rank::Inbox, Vec::new()), is_stopping: false.into() });
        let own = shared.clone();
        Ok(Self { shared, thread: OwnThread::spawn(c"sidelane-setup", move || work(&own))? })
    }

    /// The connection has begun or ended a search.
    pub fn note_seeker(&self, handle: Handle, request: Option<SearchRequest>) {
        self.shared.inbox.lock().push((handle, request));
        self.shared.wake.set();
    }

    /// Waits for the step that is under way. The pool of devices and queue pairs goes with the thread.
    pub fn stop(self) {
        self.shared.is_stopping.store(true, Relaxed);
        self.thread.join(|| self.shared.wake.set());
    }
}

fn work(shared: &Shared) {
    let pool = Arc::new(QueuePairPool::new(shared.wake.clone()));
    let mut searches = Searches::with_pool(pool.clone());
    let mut events = [EpollEvent::UNUSED; 16];
    let mut alarms = Vec::new();
    let is_running = || !shared.is_stopping.load(Relaxed);
    while is_running() {
        let next = Instant::earliest([searches.next_retry(), pool.expire(Instant::now())]);
        if let current = pool.alarms()
            && current != alarms
        {
            alarms = current;
            alarms.iter().for_each(|&alarm| _ = epoll::add_or_modify(shared.epoll.get(), alarm, EpollFlags::IN, ALARM));
        }
        let count = epoll::wait(shared.epoll.get(), &mut events, next.map(Instant::remaining)).unwrap_or(0);
        for event in events[..count].iter().take_while(|_| is_running()) {
            match event.data {
                WAKE => shared.wake.clear(),
                ALARM => {
                    alarms.drain(..).for_each(|alarm| shared.unwatch(alarm));
                    pool.handle_alarm();
                }
                index => searches.step(shared, index as u32),
            }
        }
        let inbox = std::mem::take(&mut *shared.inbox.lock());
        for (handle, request) in inbox.into_iter().take_while(|_| is_running()) {
            let still_seeks = handle.lock().is_some_and(|locked| locked.sought_endpoints().is_some());
            searches.update(shared, handle, request.filter(|_| still_seeks));
        }
        if is_running() {
            searches.retry_due(shared);
        }
        transport::tidy();
    }
}
