//! The library's side of one of the program's epoll instances.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::Cookie;
use crate::driver::{Handle, table};
use crate::sys::lock::{Guard, Lock};
use crate::sys::poll::{self, Event};
use crate::sys::task::Section;
use crate::sys::{Errno, Result};

/// A registration that must be looked at in user space: the connection, and the descriptor that was registered.
pub type Member = (Handle, RawFd);

pub struct Set(Lock<State>);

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
    /// Whether the set is itself polled, so that there may be a sleeper at any time.
    pub is_nested: bool,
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
        Arc::new(Self(Lock::new(State::default()))).add_descriptor(fd);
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
        self.0.lock()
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
        Self::each_held(|set| set.0.hold());
    }

    /// # Safety
    /// Once after each [`Set::hold_all`], in the parent and in the child.
    pub unsafe fn release_all(in_child: bool) {
        Self::each_held(|set| {
            // SAFETY: the caller's promise.
            let mut state = unsafe { set.0.resume() };
            if in_child {
                (state.sleepers, state.wake, state.is_awake) = (0, None, false);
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

    /// Makes sure that the set can be woken.
    pub fn prepare_wake(&mut self) -> Result<()> {
        if self.wake_fd() < 0 {
            let wake = Event::new()?;
            self.control(libc::EPOLL_CTL_ADD, wake.fd(), libc::EPOLLIN as u32, Cookie::Wake.encode())?;
            (self.wake, self.is_awake) = (Some(wake), false);
        }
        Ok(())
    }

    /// Makes the kernel's set ready, or stops doing so.
    pub fn set_awake(&mut self, awake: bool) {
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

    /// The kernel has reported the wake, which a signal handler can also set.
    pub fn clear_wake(&mut self) {
        self.is_awake = true;
        self.set_awake(false);
    }

    /// Whether someone may be waiting for the kernel's set to turn ready.
    pub fn is_watched(&self) -> bool {
        self.sleepers != 0 || self.is_nested
    }

    /// Call this after adding to `hot`.
    pub fn wake_sleepers(&mut self) {
        if !self.hot.is_empty() && self.is_watched() {
            self.set_awake(true);
        }
    }
}
