//! Looks at a set's hot members in memory.

use std::os::fd::RawFd;

use libc::epoll_event;
use smallvec::SmallVec;

use crate::driver::interest::{Look, Member, Set};
use crate::driver::{self, Handle, Held};
use crate::sys::thread::Section;

/// What a scan found.
#[derive(Default)]
pub(super) struct Found {
    pub count: usize,
    pub has_lane: bool,
}

fn hot_members(set: &Set) -> SmallVec<[Member; 64]> {
    let _section = Section::enter();
    set.lock().hot.iter().copied().collect()
}

/// Claims a member. One that another process had is brought up to date first.
#[inline]
fn claim(member: Member) -> Option<Held> {
    let mut held = member.0.claim()?;
    held.follow_interests();
    Some(held)
}

/// Reports ready members into `events`, for the wait of this number.
pub(super) fn scan(set: &Set, wait: u64, events: &mut [epoll_event], look: Look) -> Found {
    let mut found = Found::default();
    for (visited, &member) in hot_members(set).iter().enumerate() {
        let Some(slot) = events.get_mut(found.count) else {
            // Those that found no place come first next time.
            let _section = Section::enter();
            let hot = &mut set.lock().hot;
            let next = hot.iter().take(visited + 1).position(|known| known.1 == member.1);
            hot.rotate_left(next.unwrap_or(0));
            break;
        };
        let Some(mut held) = claim(member) else { continue };
        if let Some(event) = held.take_event(set, member.1, wait, look) {
            *slot = event;
            found.count += 1;
        }
        found.has_lane = found.has_lane || held.stream.is_worth_spinning();
    }
    found
}

/// Makes the kernel's view of a set's readiness the true one, for those who wait on the set from outside.
pub(super) fn settle(set: &Set) {
    settle_children(set);
    if set.nest() {
        let members = driver::all().into_iter().filter_map(Handle::lock).filter(|held| held.interests.is_in(set));
        members.for_each(|mut held| held.touch());
    }
    for &member in &hot_members(set) {
        if let Some(mut held) = claim(member) {
            held.expose(set, member.1);
        }
    }
}

pub(super) fn settle_children(set: &Set) {
    let children: SmallVec<[_; 4]> = {
        let _section = Section::enter();
        set.lock().children.iter().filter_map(std::sync::Weak::upgrade).collect()
    };
    children.iter().for_each(|child| settle(child));
}

/// The instance `fd` is about to be polled.
pub fn expose(fd: RawFd) {
    if let Some(set) = Set::find(fd) {
        settle(&set);
    }
}
