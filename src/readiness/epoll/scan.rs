//! Looks at a set's hot members in memory.

use std::os::fd::RawFd;

use libc::{POLLIN, POLLOUT, POLLRDHUP, POLLRDNORM, POLLWRNORM, epoll_event};
use smallvec::SmallVec;

use crate::driver::interest::{Member, Set};
use crate::driver::{Connection, Held};
use crate::stream::Edges;
use crate::sys::task::Section;

/// A member turns cold after this many waits in a row have returned without it.
const QUIET_CALLS: u32 = 256;
const WRITABLE: i16 = POLLOUT | POLLWRNORM;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// The first look of a wait, which ages quiet members.
    First,
    Spin,
    /// Every member is armed, and only those that are ready stay hot.
    Arm,
}

/// What a scan found.
#[derive(Default)]
pub(super) struct Found {
    pub count: usize,
    pub has_lane: bool,
}

/// The events to report for a registration now, and the edges that reporting them would use up.
#[inline]
fn pending(connection: &mut Connection, events: i16, is_edge: bool, reported: Option<Edges>) -> (i16, Edges) {
    if !is_edge {
        return (connection.poll(events), Edges::default());
    }
    let edges = connection.stream.edges();
    let ready = connection.poll(events);
    let is_new = reported.is_none_or(|old| {
        old.changes != edges.changes
            || (old.arrivals != edges.arrivals && ready & (POLLIN | POLLRDNORM | POLLRDHUP | libc::POLLHUP) != 0)
            || (old.refusals != edges.refusals && ready & WRITABLE != 0)
    });
    (if is_new { ready } else { 0 }, edges)
}

/// Returns whether the member is ready. With a wait's number and a `slot`, the event goes there and counts as reported.
#[inline]
fn visit(held: &mut Held, set: &Set, fd: RawFd, mode: Mode, slot: Option<(u64, &mut epoll_event)>) -> bool {
    let Some(interest) = held.interests.find(set, fd) else { return false };
    if !interest.is_managed || interest.is_spent {
        interest.cool();
        return false;
    }
    if slot.as_ref().is_some_and(|slot| slot.0 == interest.passed_on_in) {
        return false;
    }
    interest.idle_calls += u32::from(mode == Mode::First);
    let arms = mode == Mode::Arm || interest.idle_calls > QUIET_CALLS;
    let (events, is_edge, reported) = (interest.wanted.events as i16, interest.is_edge_triggered(), interest.reported);
    if arms {
        // Room that is there already is no news, and a send that finds none makes the member hot again.
        let has_room = is_edge && held.poll(events & WRITABLE) & WRITABLE != 0;
        held.stream.arm(if has_room { events & !WRITABLE } else { events });
    }
    let (ready, edges) = pending(held, events, is_edge, reported);
    let Some(interest) = held.interests.find(set, fd) else { return false };
    let mut stays_ready = ready != 0;
    if let Some((_, slot)) = slot.filter(|_| ready != 0) {
        *slot = interest.fire(ready as u16 as u32);
        (interest.reported, interest.idle_calls, stays_ready) = (Some(edges), 0, !is_edge);
    }
    if interest.is_spent || (arms && !stays_ready) {
        interest.cool();
    }
    ready != 0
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
pub(super) fn scan(set: &Set, wait: u64, events: &mut [epoll_event], mode: Mode) -> Found {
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
        if let Some(mut held) = claim(member) {
            found.count += usize::from(visit(&mut held, set, member.1, mode, Some((wait, slot))));
            found.has_lane = found.has_lane || held.stream.is_worth_spinning();
        }
    }
    found
}

/// Makes the kernel's view of a set's readiness the true one, for those who wait on the set from outside.
pub(super) fn settle(set: &Set) {
    settle_children(set);
    for &member in &hot_members(set) {
        if let Some(mut held) = claim(member) {
            visit(&mut held, set, member.1, Mode::Arm, None);
        }
    }
    let _section = Section::enter();
    let mut state = set.lock();
    let is_ready = !state.hot.is_empty();
    state.is_nested = true;
    state.set_awake(is_ready);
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
