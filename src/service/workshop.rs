//! The thread that makes slow lanes. A card takes milliseconds over each, in which the background thread must go on
//! serving the other connections. That thread starts this one at first need, and ends it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::searches::{Searches, Watcher, Wish};
use crate::connection::Handle;
use crate::sys::Result;
use crate::sys::clock::Instant;
use crate::sys::epoll::{self, EpollEvent, EpollFlags};
use crate::sys::eventfd::EventFd;
use crate::sys::fd::Fd;
use crate::sys::lock::{Lock, Rank};
use crate::sys::own_thread::OwnThread;
use crate::sys::private::PrivateFd;
use crate::transport::{self, Stock};

/// Any other event's data is a connection's index.
const WAKE: u64 = 1 << 32;
const ALARM: u64 = 2 << 32;

struct Shared {
    epoll: PrivateFd,
    wake: Arc<EventFd>,
    /// Connections that have begun or ended a search.
    inbox: Lock<Vec<(Handle, Option<Wish>)>>,
    /// The wake that follows makes it seen.
    is_closing: AtomicBool,
}

impl Watcher for Shared {
    fn watch(&self, fd: Fd, index: u32) -> Result<()> {
        epoll::add_or_modify(self.epoll.get(), fd, EpollFlags::IN, index.into())
    }

    fn unwatch(&self, fd: Fd) {
        epoll::remove(self.epoll.get(), fd);
    }
}

pub(super) struct Workshop {
    shared: Arc<Shared>,
    thread: OwnThread,
}

impl Workshop {
    pub fn open() -> Result<Self> {
        let (epoll, wake) = (epoll::create()?, Arc::new(EventFd::new()?));
        epoll::add(epoll.get(), wake.fd(), EpollFlags::IN, WAKE)?;
        let shared =
            Arc::new(Shared { epoll, wake, inbox: Lock::new(Rank::Inbox, Vec::new()), is_closing: false.into() });
        let own = shared.clone();
        Ok(Self { shared, thread: OwnThread::spawn(c"sidelane-setup", move || work(&own))? })
    }

    /// The connection has begun or ended a search.
    pub fn note_seeker(&self, handle: Handle, wish: Option<Wish>) {
        self.shared.inbox.lock().push((handle, wish));
        self.shared.wake.set();
    }

    /// Waits for the step that is under way. All that was kept for later lanes goes.
    pub fn close(self) {
        self.shared.is_closing.store(true, Relaxed);
        self.thread.join(|| self.shared.wake.set());
    }
}

fn work(shared: &Shared) {
    let stock = Arc::new(Stock::new(shared.wake.clone()));
    let mut searches = Searches::with_stock(stock.clone());
    let (mut events, mut alarms) = ([EpollEvent::UNUSED; 16], Vec::new());
    let is_open = || !shared.is_closing.load(Relaxed);
    while is_open() {
        let next = Instant::earliest([searches.next_retry(), stock.tend(Instant::now())]);
        if let current = stock.alarms()
            && current != alarms
        {
            alarms = current;
            alarms.iter().for_each(|&alarm| _ = epoll::add_or_modify(shared.epoll.get(), alarm, EpollFlags::IN, ALARM));
        }
        let count = epoll::wait(shared.epoll.get(), &mut events, next.map(Instant::remaining)).unwrap_or(0);
        for event in events[..count].iter().take_while(|_| is_open()) {
            match event.data {
                WAKE => shared.wake.clear(),
                ALARM => {
                    alarms.drain(..).for_each(|alarm| shared.unwatch(alarm));
                    stock.handle_alarm();
                }
                index => searches.step(shared, index as u32),
            }
        }
        let inbox = std::mem::take(&mut *shared.inbox.lock());
        for (handle, wish) in inbox.into_iter().take_while(|_| is_open()) {
            let still_seeks = handle.lock().is_some_and(|locked| locked.sought_endpoints().is_some());
            searches.update(shared, handle, wish.filter(|_| still_seeks));
        }
        if is_open() {
            searches.retry_due(shared);
        }
        transport::tidy();
    }
}
