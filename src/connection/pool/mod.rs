//! Where connections live. A slot is reused but never freed, so a stale handle is safe to hold.

#![allow(unsafe_code, reason = "holds a lock without a guard")]

mod parking;

use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

pub(crate) use parking::UsedConnections;
pub use parking::{are_unused_since_fork, finish_fork};

use super::notes::Note;
use super::ownership::Waking;
use super::{Connection, Io, Options};
use crate::lane::{ShortRead, ShortWrite};
use crate::sys::buffers::{Sink, Source};
use crate::sys::fd::{self, Fd};
use crate::sys::lock::{Lock, Rank};
use crate::sys::thread::Section;
use crate::transport::Endpoints;

pub struct Slot {
    connection: Lock<Option<Connection>>,
    /// Changes, under the lock, when a connection ends. Without the lock it is a hint.
    generation: AtomicU32,
    /// Whether the connection is managed, as of its last update. It guards no other memory.
    is_managed: AtomicBool,
    /// Its two ports, as of its last update. They guard no other memory.
    ports: AtomicU32,
    parking: parking::Parking,
    index: u32,
}

pub(crate) struct Pool {
    slots: Vec<&'static Slot>,
    free: Vec<&'static Slot>,
    /// Those that are not parked.
    used: Vec<&'static Slot>,
}

pub(crate) static POOL: Lock<Pool> =
    Lock::new(Rank::Pool, Pool { slots: Vec::new(), free: Vec::new(), used: Vec::new() });

/// Whether a connection has ever been made. It guards no other memory.
static IS_USED: AtomicBool = AtomicBool::new(false);

pub fn is_unused() -> bool {
    !IS_USED.load(Relaxed)
}

/// Names one connection, which may have ended since.
#[derive(Clone, Copy)]
pub struct Handle {
    pub(super) slot: &'static Slot,
    generation: u32,
}

impl PartialEq for Handle {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Handle {}

impl PartialOrd for Handle {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Handle {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        (self.index(), self.generation).cmp(&(other.index(), other.generation))
    }
}

impl Handle {
    pub(super) fn create(fd: Fd, options: Options) -> Locked {
        let _section = Section::enter();
        IS_USED.store(true, Relaxed);
        let slot = {
            let mut pool = POOL.lock();
            pool.finish_fork();
            pool.free.pop().unwrap_or_else(|| {
                let slot = Slot {
                    connection: Lock::new(Rank::Connection, None),
                    generation: AtomicU32::new(0),
                    is_managed: AtomicBool::new(false),
                    ports: AtomicU32::new(0),
                    parking: Default::default(),
                    index: pool.slots.len() as u32,
                };
                let slot = &*Box::leak(Box::new(slot));
                pool.slots.push(slot);
                pool.used.push(slot);
                slot
            })
        };
        let mut locked = Locked::of(slot);
        *locked.content_mut() = Some(Connection::new(Self::of(slot), fd, options));

        locked
    }

    /// Whatever lives at `index` now. A forked child has the same indexes as its parent.
    pub fn at(index: u32) -> Option<Self> {
        let _section = Section::enter();
        POOL.lock().slots.get(index as usize).copied().map(Self::of)
    }

    #[inline]
    pub(super) fn of(slot: &'static Slot) -> Self {
        Self { slot, generation: slot.generation.load(Relaxed) }
    }

    pub fn index(self) -> u32 {
        self.slot.index
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.slot.generation.load(Relaxed) == self.generation
    }

    /// Whether its state is managed, without the lock.
    #[inline]
    pub fn is_managed(self) -> bool {
        self.slot.is_managed.load(Relaxed)
    }

    #[inline]
    pub fn lock(self) -> Option<Locked> {
        let locked = Locked::of(self.slot);
        (self.is_current() && locked.content().is_some()).then_some(locked)
    }

    /// [`Locked::update`], unless the connection has ended.
    #[inline]
    pub fn update<T>(self, change: impl FnOnce(&mut Connection) -> T) -> Option<T> {
        Some(self.lock()?.update(change))
    }

    /// [`Locked::claim`], unless the connection has ended.
    #[inline]
    pub fn claim<T>(self, change: impl FnOnce(&mut Connection) -> T) -> Option<T> {
        self.lock()?.claim(change)
    }
}

/// A locked connection, which can be read. If other processes share it, its stream may be out of date.
///
/// It is two words and no guard, so that it stays in registers on the data path.
pub struct Locked {
    /// Its lock is held.
    slot: &'static Slot,
    _section: Section,
}

impl Locked {
    #[inline]
    fn of(slot: &'static Slot) -> Self {
        let section = Section::enter();
        if !slot.connection.try_hold() {
            slot.hold_after_wait();
        }
        Self { slot, _section: section }
    }

    #[inline]
    fn content(&self) -> &Option<Connection> {
        // SAFETY: the lock is held for as long as `self` is borrowed.
        unsafe { &*self.slot.connection.value() }
    }

    #[inline]
    fn content_mut(&mut self) -> &mut Option<Connection> {
        // SAFETY: the lock is held, and only this `Locked` gives access to what it guards.
        unsafe { &mut *self.slot.connection.value() }
    }

    #[inline]
    fn connection_mut(&mut self) -> &mut Connection {
        self.content_mut().as_mut().expect("only an occupied slot is handed out")
    }

    /// Makes a change, passes the news on to all who wait for the connection, and unlocks it.
    #[inline(always)]
    pub fn update<T>(mut self, change: impl FnOnce(&mut Connection) -> T) -> T {
        let connection = self.connection_mut();
        let outcome = change(connection);
        if connection.has_news() {
            self.spread_news();
        }
        outcome
    }

    /// As [`Locked::update`], for a change that uses the stream. If another process has that, it first waits for it with
    /// the lock given up, and gives `None` if the connection ends meanwhile.
    #[inline(always)]
    pub fn claim<T>(mut self, change: impl FnOnce(&mut Connection) -> T) -> Option<T> {
        if !self.is_ours() {
            self = self.wake(Note::Owner)?;
        } else if self.reuse.is_open() {
            self.connection_mut().try_reuse();
        }
        Some(self.update(change))
    }

    /// Makes this process a user of the socket, once no other has `awaited`. The lock is given up meanwhile.
    #[cold]
    pub fn wake(mut self, awaited: Note) -> Option<Self> {
        let handle = self.handle();
        let mut waking = Waking::default();
        while !self.is_ours() && !self.connection_mut().try_wake(awaited) {
            drop(self);
            waking.pause();
            self = handle.lock()?;
        }
        Some(self)
    }

    #[inline]
    fn managed_io(&mut self) -> Option<&mut Io> {
        let connection = self.connection_mut();
        connection.state.is_managed().then_some(&mut connection.io)
    }

    /// The short cut for a send. It changes nothing that others must hear of.
    #[inline]
    pub fn send_short(&mut self, from: &Source) -> ShortWrite {
        self.managed_io().map_or(ShortWrite::NotTried, |io| io.send_short(from))
    }

    /// As [`Locked::send_short`], for a receive.
    #[inline(always)]
    pub fn receive_short(&mut self, into: &mut Sink) -> ShortRead {
        let read = self.managed_io().map(|io| io.receive_short(into)).unwrap_or_default();
        if read.is_last {
            self.follow_last_read();
        }
        read
    }

    #[cold]
    #[inline(never)]
    fn follow_last_read(&mut self) {
        self.connection_mut().io.advance();
        self.connection_mut().spread_news();
    }

    /// The cheapest look of a reader that spins.
    #[inline]
    pub fn is_silent(&mut self) -> bool {
        self.managed_io().is_some_and(Io::is_silent)
    }

    #[cold]
    fn spread_news(mut self) {
        let slot = self.slot;
        let connection = self.connection_mut();
        connection.spread_news();
        slot.is_managed.store(connection.state.is_managed(), Relaxed);
        slot.ports.store(connection.state.endpoints().map_or(0, ports_of), Relaxed);
        if connection.has_ended() {
            *self.content_mut() = None;
            slot.generation.fetch_add(1, Relaxed);
            // The pool's lock comes before a connection's.
            let _section = Section::enter();
            drop(self);
            POOL.lock().free.push(slot);
        }
    }
}

impl Deref for Locked {
    type Target = Connection;

    #[inline]
    fn deref(&self) -> &Connection {
        self.content().as_ref().expect("only an occupied slot is handed out")
    }
}

impl Drop for Locked {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `Locked::of` took the lock, and only this gives it up.
        drop(unsafe { self.slot.connection.resume() });
    }
}

/// A handle for every connection, and for some free slots.
pub fn all() -> Vec<Handle> {
    let _section = Section::enter();
    POOL.lock().slots.iter().copied().map(Handle::of).collect()
}

fn ports_of(endpoints: Endpoints) -> u32 {
    u32::from(endpoints.local.port()) << 16 | u32::from(endpoints.peer.port())
}

/// The open connection whose socket has this inode, and these ends.
pub fn find(endpoints: Endpoints, inode: u64) -> Option<Handle> {
    let is_it = |locked: Locked| locked.state.is_connected() && fd::inode(locked.io.fd()) == Some(inode);
    let has_ports = |handle: &Handle| handle.slot.ports.load(Relaxed) == ports_of(endpoints);
    all().into_iter().filter(has_ports).find(|handle| handle.lock().is_some_and(is_it))
}

pub fn count() -> usize {
    let _section = Section::enter();
    let pool = POOL.lock();
    pool.slots.len() - pool.free.len()
}

/// [`Locked::update`], for each connection in turn.
pub fn update_all(mut change: impl FnMut(&mut Connection)) {
    all().into_iter().for_each(|handle| _ = handle.update(&mut change));
}
