//! Looks at a set's hot members in memory.

use std::sync::Weak;
use std::time::Duration;

use smallvec::SmallVec;

use crate::connection;
use crate::connection::epoll::{Look, Member, Set};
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

/// Makes the kernel's view of a set's readiness the true one, for those who wait on the set from outside.
pub(super) fn settle(set: &Set) {
    settle_children(set);
    if set.nest() {
        connection::update_all_pollable(|waiters, _| waiters.memberships.note_nesting(set));
    }
    for &(handle, fd) in &hot_members(set) {
        handle
            .lock()
            .and_then(|locked| locked.claim_pollable(|waiters, socket| waiters.memberships.expose(socket, set, fd)));
    }
}

pub(super) fn settle_children(set: &Set) {
    let children: SmallVec<[_; 4]> = set.with_state(|state| state.children.iter().filter_map(Weak::upgrade).collect());
    children.iter().for_each(|child| settle(child));
}

/// The instance `fd` is about to be polled.
pub fn expose(fd: Fd) {
    if let Some(set) = Set::find(fd) {
        settle(&set);
    }
}
