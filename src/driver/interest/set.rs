//! The library's side of one of the program's epoll instances.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::Cookie;
use crate::driver::{Handle, table};
use crate::sys::lock::{Guard, Lock};
use crate::sys::poll::{self, Event};
use crate::sys::thread::Section;
use crate::sys::{Errno, Result, fd};

/// A registration that must be looked at in user space: the connection, and the descriptor that was registered.
pub type Member = (Handle, RawFd);

pub struct Set {
    state: Lock<State>,
    /// Whether the set is itself waited on. It is set under the lock, and never cleared.
    is_nested: AtomicBool,
}

#[derive(Default)]
pub struct State {
    /// The program's descriptors for it. None is left once it is closed.
    fds: SmallVec<[RawFd; 2]>,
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
    pub inboxes: Vec<Vec<libc::epoll_event>>,
    /// Sets that are members of this one.
    pub children: Vec<Weak<Set>>,
    /// Whether the kernel's events filled the last wait's array, so that the hot members have the next turn.
    pub lanes_first: bool,
    wake: Option<Event>,
    is_awake: bool,
}

static SETS: Lock<BTreeMap<RawFd, Arc<Set>>> = Lock::new(BTreeMap::new());

impl Set {
    /// Starts to track a new epoll instance.
    pub fn create(fd: RawFd) {
        Arc::new(Self { state: Lock::new(State::default()), is_nested: AtomicBool::new(false) }).add_descriptor(fd);
    }

    pub fn add_descriptor(self: Arc<Self>, fd: RawFd) {
        let _section = Section::enter();
        if table::can_track(fd) {
            self.lock().fds.push(fd);
            SETS.lock().insert(fd, self);
            table::set_epoll(fd);
        }
    }

    /// Call this before `fd` is closed.
    pub fn remove_descriptor(fd: RawFd) {
        let _section = Section::enter();
        table::clear_epoll(fd);
        let Some(set) = SETS.lock().remove(&fd) else { return };
        let mut state = set.lock();
        state.fds.retain(|known| *known != fd);
        if state.fds.is_empty() {
            *state = State { sleepers: state.sleepers, ..State::default() };
        }
    }

    pub fn find(fd: RawFd) -> Option<Arc<Self>> {
        let _section = Section::enter();
        SETS.lock().get(&fd).cloned()
    }

    /// The caller is inside a section.
    pub fn lock(&self) -> Guard<'_, State> {
        self.state.lock()
    }

    #[inline]
    pub fn is_nested(&self) -> bool {
        self.is_nested.load(Relaxed)
    }

    /// The set is about to be waited on. Returns whether that is new.
    pub fn nest(&self) -> bool {
        if self.is_nested() {
            return false;
        }
        let _section = Section::enter();
        let mut state = self.lock();
        let is_new = !self.is_nested.swap(true, Relaxed);
        state.clear_wake();
        is_new
    }

    pub fn survives_exec(&self) -> bool {
        self.lock().fds.iter().any(|&fd| fd::survives_exec(fd))
    }

    fn each_held(mut visit: impl FnMut(&Self)) {
        // SAFETY: only the fork handlers come here, with the list's lock held. It stays held.
        let sets = std::mem::ManuallyDrop::new(unsafe { SETS.resume() });
        let mut distinct: Vec<_> = sets.values().collect();
        distinct.sort_by_key(|set| Arc::as_ptr(set));
        distinct.dedup_by_key(|set| Arc::as_ptr(set));
        distinct.into_iter().for_each(|set| visit(set));
    }

    /// Takes every set's lock, for a fork.
    pub fn hold_all() {
        SETS.hold();
        Self::each_held(|set| set.state.hold());
    }

    /// # Safety
    /// Once after each [`Set::hold_all`], in the parent and in the child.
    pub unsafe fn release_all(in_child: bool) {
        Self::each_held(|set| {
            // SAFETY: the caller's promise.
            let mut state = unsafe { set.state.resume() };
            if in_child {
                (state.sleepers, state.ready, state.wake, state.is_awake) = (0, 0, None, false);
                state.hot.clear();
            }
        });
        // SAFETY: the caller's promise.
        drop(unsafe { SETS.resume() });
    }
}

impl State {
    pub fn is_closed(&self) -> bool {
        self.fds.is_empty()
    }

    pub fn control(&self, operation: i32, fd: RawFd, events: u32, data: u64) -> Result<()> {
        poll::epoll_control(*self.fds.first().ok_or(Errno::BADF)?, operation, fd, events, data)
    }

    pub fn is_readable(&self) -> bool {
        self.fds.first().is_some_and(|&fd| poll::now(fd, libc::POLLIN) != 0)
    }

    /// Makes sure that the set can be woken.
    pub fn prepare_wake(&mut self) -> Result<()> {
        if self.wake_fd() < 0 {
            let wake = Event::new()?;
            self.control(libc::EPOLL_CTL_ADD, wake.fd(), libc::EPOLLIN as u32, Cookie::Wake.encode())?;
            (self.wake, self.is_awake) = (Some(wake), false);
            self.set_awake(self.ready != 0);
        }
        Ok(())
    }

    /// Makes the kernel's set ready, or stops doing so.
    fn set_awake(&mut self, awake: bool) {
        match &self.wake {
            Some(wake) if awake && !self.is_awake => wake.set(),
            Some(wake) if !awake && self.is_awake => wake.clear(),
            _ => return,
        }
        self.is_awake = awake;
    }

    pub fn wake_fd(&self) -> RawFd {
        self.wake.as_ref().map_or(-1, Event::fd)
    }

    /// The kernel has reported the wake, which a signal handler can also set. It stays set for members that are ready.
    pub fn clear_wake(&mut self) {
        if self.ready == 0 {
            self.is_awake = true;
            self.set_awake(false);
        }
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
