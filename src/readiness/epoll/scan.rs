//! Looks at a set's hot members in memory.

use std::sync::Weak;
use std::time::Duration;

use smallvec::SmallVec;

use crate::connection::epoll::{Cookie, Look, Member, Set};
use crate::connection::{self, Handle, Waiters};
use crate::sys::epoll::EpollEvent;
use crate::sys::fd::Fd;

/// What a scan found.
#[derive(Default)]
pub(super) struct Found {
    pub count: usize,
    /// Set if a member is worth spinning for.
    pub expected_wait: Option<Duration>,
}

fn hot_members(set: &Set) -> SmallVec<[Member; 64]> {
    set.with_state(|state| state.hot.iter().copied().collect())
}

/// Reports ready members into `events`, for the wait of this number.
pub(super) fn scan(set: &Set, wait: u64, events: &mut [EpollEvent], look: Look) -> Found {
    let mut found = Found::default();
    for (visited, &(handle, fd)) in hot_members(set).iter().enumerate() {
        let Some(slot) = events.get_mut(found.count) else {
            // Those that found no place come first next time.
            set.with_state(|state| {
                let next = state.hot.iter().take(visited + 1).position(|known| known.1 == fd);
                state.hot.rotate_left(next.unwrap_or(0));
            });
            break;
        };
        let Some(locked) = handle.lock() else { continue };
        locked.claim_pollable(|waiters, socket| {
            if let Some(event) = waiters.memberships.take_event(socket, set, fd, wait, look) {
                *slot = event;
                found.count += 1;
            }
            found.expected_wait = found.expected_wait.or_else(|| socket.expected_wait());
        });
    }
    found
}

/// Makes the members of a nested set hot whose bells have rung.
pub(super) fn answer_bells(set: &Set) {
    let mut events = [EpollEvent::UNUSED; 32];
    loop {
        let count = set.with_state(|state| state.rung_bells(&mut events));
        for event in &events[..count] {
            if let Some(Cookie::Bell(index)) = Cookie::decode(event.data)
                && let Some(locked) = Handle::at(index).and_then(Handle::lock)
            {
                locked.update_pollable(Waiters::answer_bell);
            }
        }
        if count < events.len() {
            return;
        }
    }
}

/// As [`Set::nest`].
pub(super) fn nest(set: &Set, needs_thread: bool) {
    if set.nest(needs_thread) {
        connection::update_all_pollable(|waiters, _| waiters.memberships.note_nesting(set));
    }
}

/// Makes the kernel's view of a set's readiness the true one, for those who wait on the set from outside.
pub(super) fn settle(set: &Set, needs_thread: bool) {
    settle_children(set);
    nest(set, needs_thread);
    for &(handle, fd) in &hot_members(set) {
        handle
            .lock()
            .and_then(|locked| locked.claim_pollable(|waiters, socket| waiters.memberships.expose(socket, set, fd)));
    }
    answer_bells(set);
}

pub(super) fn settle_children(set: &Set) {
    let children: SmallVec<[_; 4]> = set.with_state(|state| state.children.iter().filter_map(Weak::upgrade).collect());
    children.iter().for_each(|child| settle(child, true));
}

/// The instance `fd` is about to be waited on where the hooks cannot follow.
pub fn expose(fd: Fd) {
    if let Some(set) = Set::find(fd) {
        settle(&set, true);
    }
}

/// What poll must know of an instance in its list.
pub(in crate::readiness) struct Polled {
    pub has_ready_member: bool,
    pub expected_wait: Option<Duration>,
    /// What a sleep must watch beside the instance.
    pub bells: Fd,
}

/// The instance `fd` is about to be polled. A caller that cannot watch the bells `needs_thread`.
pub(in crate::readiness) fn expose_to_poll(fd: Fd, before_sleep: bool, needs_thread: bool) -> Option<Polled> {
    let set = Set::find(fd)?;
    settle(&set, needs_thread);
    Some(set.with_state(|state| Polled {
        has_ready_member: state.has_ready_member(),
        expected_wait: state.expected_wait,
        bells: if before_sleep && !needs_thread { state.add_poller() } else { Fd::NONE },
    }))
}
