//! The library's side of one of the program's epoll instances.

#![allow(unsafe_code, reason = "holds locks across a fork")]

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use smallvec::SmallVec;

use super::Cookie;
use super::labels::Labels;
use super::sharing::Sharing;
use crate::connection::waker::Sleepers;
use crate::connection::{Handle, pool, table};
use crate::sys::epoll::{EpollEvent, EpollFlags};
use crate::sys::eventfd::Wake;
use crate::sys::fd::Fd;
use crate::sys::lock::{Guard, Hold, Lock, Rank};
use crate::sys::poll::Events;
use crate::sys::private::PrivateFd;
use crate::sys::thread::Section;
use crate::sys::{Result, epoll, fd, poll};

/// A registration that must be looked at in user space: the connection, and the descriptor that was registered.
pub type Member = (Handle, Fd);

pub struct Set {
    state: Lock<SetState>,
    /// Whether the set is itself waited on. It is set under the lock, and never cleared.
    is_nested: AtomicBool,
}

#[derive(Default)]
pub struct SetState {
    /// The program's descriptors for it. None is left once it is closed.
    fds: SmallVec<[Fd; 2]>,
    /// Members whose bell is not armed. All others make the kernel's set ready when something happens to them.
    pub hot: VecDeque<Member>,
    /// Threads in the kernel's epoll_wait, who must hear of a member that turns hot.
    pub sleepers: u32,
    /// Numbers the waits, from 1.
    pub waits: u64,
    /// Counts the members that the kernel has become the judge of again.
    pub returns: u64,
    /// The members of a nested set that have an event to give.
    ready: u32,
    /// Arrays for the kernel to fill. In the program's own, cookies would spoil places that get no event.
    pub inboxes: Vec<Vec<EpollEvent>>,
    /// Sets that are members of this one.
    pub children: Vec<Weak<Set>>,
    /// Whether the kernel's events filled the last wait's array, so that the hot members have the next turn.
    pub lanes_first: bool,
    pub labels: Labels,
    /// The members for which a stream is the judge. Only those need the wake.
    pub(super) served: u32,
    has_had_cookies: bool,
    /// Set from the first fork on.
    sharing: Option<Sharing>,
    wake: Option<Wake>,
    keeps_wake: bool,
    is_awake: bool,
    /// An epoll instance of the library's own, with the bells of a nested set's members. Those members keep it open.
    bells: Weak<PrivateFd>,
    /// Threads that sleep on the set in poll, and must hear when it gets that instance.
    pollers: Sleepers,
    /// Whether anything but poll has waited for a nested set, so that the background thread must answer the bells.
    pub(super) needs_thread: bool,
    /// [`super::super::Pollable::expected_wait`] of the member of a nested set that was last looked at.
    pub expected_wait: Option<Duration>,
}

pub(crate) struct Sets {
    by_descriptor: BTreeMap<Fd, Arc<Set>>,
    /// Those that are closed, while a wait or a registration still has them and may take their lock.
    closed: Vec<Arc<Set>>,
}

pub(crate) static SETS: Lock<Sets> = Lock::new(Rank::Sets, Sets { by_descriptor: BTreeMap::new(), closed: Vec::new() });

impl Sets {
    fn each(&self) -> impl Iterator<Item = &Set> {
        let mut distinct: Vec<_> = self.by_descriptor.values().chain(&self.closed).collect();
        distinct.sort_by_key(|set| Arc::as_ptr(set));
        distinct.dedup_by_key(|set| Arc::as_ptr(set));
        distinct.into_iter().map(|set| &**set)
    }

    /// A fork is about to share the sets.
    pub(crate) fn prepare_fork(&self) {
        for mut state in self.by_descriptor.values().map(|set| set.lock()).filter(|state| state.sharing.is_none()) {
            state.sharing = Sharing::new();
            if state.has_had_cookies {
                state.note_cookies();
            }
        }
    }

    /// A forked child has none of the threads that were waiting, and no wake.
    pub(crate) fn reset_in_child(&self) {
        for mut state in self.each().map(Set::lock) {
            state.sleepers = 0;
            state.ready = 0;
            state.wake = None;
            state.is_awake = false;
            state.hot.clear();
            state.bells = Weak::new();
            state.pollers = Sleepers::default();
        }
    }
}

/// Every set's lock. A fork holds the list's first.
pub(crate) struct EverySet;

impl Hold for EverySet {
    unsafe fn hold(&self) {
        // SAFETY: the list's rank is the one before.
        unsafe { &*SETS.value() }.each().for_each(|set| set.state.hold());
    }

    unsafe fn let_go(&self) {
        // SAFETY: `hold` has taken each, and the list's lock has kept the list as it was.
        unsafe { (*SETS.value()).each().for_each(|set| set.state.let_go()) }
    }
}

impl Set {
    /// Starts to track a new epoll instance.
    pub fn create(fd: Fd) {
        let state = Lock::new(Rank::Set, SetState::default());
        Arc::new(Self { state, is_nested: AtomicBool::new(false) }).add_descriptor(fd);
    }

    pub fn add_descriptor(self: Arc<Self>, fd: Fd) {
        let _section = Section::enter();
        if table::can_track(fd) {
            let mut sets = SETS.lock();
            self.lock().fds.push(fd);
            sets.by_descriptor.insert(fd, self);
            table::set_epoll(fd);
        }
    }

    /// Call this before `fd` is closed.
    pub fn remove_descriptor(fd: Fd) {
        let _section = Section::enter();
        let mut sets = SETS.lock();
        table::clear_epoll(fd);
        let Some(set) = sets.by_descriptor.remove(&fd) else { return };
        let mut state = set.lock();
        state.fds.retain(|known| *known != fd);
        if state.fds.is_empty() {
            *state = SetState { sleepers: state.sleepers, ..SetState::default() };
            drop(state);
            sets.closed.push(set);
            sets.closed.retain_mut(|set| Arc::get_mut(set).is_none());
        }
    }

    pub fn find(fd: Fd) -> Option<Arc<Self>> {
        // That makes a child's members hot.
        pool::finish_fork();
        let _section = Section::enter();
        SETS.lock().by_descriptor.get(&fd).cloned()
    }

    /// The process is to have no lanes for now.
    pub fn drop_unused_wakes() {
        let _section = Section::enter();
        SETS.lock().each().for_each(|set| set.lock().drop_wake_if_unused());
    }

    pub fn with_state<T>(&self, work: impl FnOnce(&mut SetState) -> T) -> T {
        let _section = Section::enter();
        work(&mut self.lock())
    }

    /// The caller is inside a section.
    pub(super) fn lock(&self) -> Guard<'_, SetState> {
        self.state.lock()
    }

    #[inline]
    pub fn is_nested(&self) -> bool {
        self.is_nested.load(Relaxed)
    }

    /// The set is about to be waited on, and by more than poll if it `needs_thread`. Returns whether either is new.
    pub fn nest(&self, needs_thread: bool) -> bool {
        self.with_state(|state| {
            let is_new = !self.is_nested.swap(true, Relaxed);
            if is_new {
                state.clear_wake();
            }
            is_new | (needs_thread && !std::mem::replace(&mut state.needs_thread, true))
        })
    }

    pub fn survives_exec(&self) -> bool {
        self.lock().fds.iter().any(|&fd| fd::survives_exec(fd))
    }
}

impl SetState {
    pub fn is_closed(&self) -> bool {
        self.fds.is_empty()
    }

    /// The kernel's set.
    pub(super) fn fd(&self) -> Fd {
        self.fds.first().copied().unwrap_or(Fd::NONE)
    }

    pub(super) fn is_readable(&self) -> bool {
        !poll::now(self.fd(), Events::IN).is_empty()
    }

    /// This process is about to wait on the set, or to put a lane in it. Returns whether no other uses it.
    #[inline]
    pub fn enter(&self) -> bool {
        self.sharing.as_ref().inspect(|it| it.enter()).is_none_or(|it| !it.is_contested())
    }

    pub(super) fn note_cookies(&mut self) {
        self.has_had_cookies = true;
        if let Some(sharing) = &self.sharing {
            sharing.note_cookies();
        }
    }

    /// Whether this process or a relative may have put one in the set.
    pub(super) fn has_had_cookies(&self) -> bool {
        self.sharing.as_ref().is_none_or(Sharing::has_had_cookies)
    }

    /// Whether another process uses it too.
    pub fn is_contested(&self) -> bool {
        self.sharing.as_ref().is_some_and(Sharing::is_contested)
    }

    /// Leaves the kernel's set with the program's entries alone.
    pub(super) fn drop_wake_if_unused(&mut self) {
        // A thread that sleeps on it keeps it open.
        if let Some(wake) = self.wake.take_if(|_| self.served == 0 && !self.keeps_wake).filter(|_| self.sleepers != 0) {
            wake.set();
        }
    }

    /// A descriptor that is in the kernel's set, and stays there.
    pub fn lasting_member(&mut self) -> Option<Fd> {
        self.keeps_wake = true;
        self.prepare_wake().ok().and(self.wake.as_ref()).map(|wake| wake.with(|fd| fd))
    }

    /// Makes sure that the set can be woken.
    pub fn prepare_wake(&mut self) -> Result<()> {
        if self.wake.as_ref().is_none_or(Wake::is_gone) {
            let wake = Wake::new()?;
            wake.with(|wake| epoll::add(self.fd(), wake, EpollFlags::IN, Cookie::Wake.encode()))?;
            self.wake = Some(wake);
            self.is_awake = false;
            self.set_awake(self.ready != 0);
        }
        Ok(())
    }

    /// Makes the kernel's set ready, or stops doing so.
    fn set_awake(&mut self, awake: bool) {
        match &self.wake {
            Some(wake) if awake && !self.is_awake => wake.set(),
            Some(wake) if !awake && self.is_awake => _ = wake.clear(),
            _ => return,
        }
        self.is_awake = awake;
    }

    pub fn wake(&self) -> Option<Wake> {
        self.wake.clone()
    }

    /// The kernel has reported the wake, which a signal handler can also set. It stays set for members that are ready.
    /// Gives the number of sleeps that handlers have interrupted.
    pub fn clear_wake(&mut self) -> u32 {
        let Some(wake) = self.wake.as_ref().filter(|_| self.ready == 0) else { return 0 };
        self.is_awake = false;
        wake.clear()
    }

    /// Adds a bell to those of a nested set. Gives what the member must keep, or `None` if the bell is not heard.
    pub(super) fn listen_to(&mut self, bell: Fd, cookie: u64) -> Option<Arc<PrivateFd>> {
        let bells = self.bells.upgrade().or_else(|| {
            let bells = Arc::new(epoll::create().ok()?);
            self.bells = Arc::downgrade(&bells);
            self.pollers.wake();
            self.pollers.wake_caller();
            Some(bells)
        })?;
        epoll::add_or_modify(bells.get(), bell, EpollFlags::IN | EpollFlags::ET, cookie).ok().map(|()| bells)
    }

    /// Fills `events` with the bells of a nested set that have rung.
    pub fn rung_bells(&self, events: &mut [EpollEvent]) -> usize {
        self.bells.upgrade().map_or(0, |bells| epoll::wait(bells.get(), events, Some(Duration::ZERO)).unwrap_or(0))
    }

    /// The calling thread is about to sleep on the set in poll. Gives what else it must sleep on.
    pub fn add_poller(&mut self) -> Fd {
        self.pollers.add_current();
        self.bells.upgrade().map_or(Fd::NONE, |bells| bells.get())
    }

    /// Whether a member of a nested set has an event to give.
    pub fn has_ready_member(&self) -> bool {
        self.ready != 0
    }

    /// A member of a nested set has got a new event to give, or has none any more.
    pub(super) fn count_ready(&mut self, was_ready: bool, is_ready: bool) {
        // Closing the set forgets the count.
        self.ready = (self.ready + u32::from(is_ready)).saturating_sub(was_ready.into());
        // Each write to the wake is an edge.
        self.is_awake &= !is_ready;
        self.set_awake(self.ready != 0);
    }

    /// Call this after adding to `hot`, unless the set is nested.
    pub fn wake_sleepers(&mut self) {
        if !self.hot.is_empty() && self.sleepers != 0 {
            self.set_awake(true);
        }
    }
}
