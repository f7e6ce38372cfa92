//! epoll_ctl.

use std::sync::Arc;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};

use crate::connection::epoll::{Label, Set, SetState};
use crate::connection::table::Entry;
use crate::connection::{Connection, Locked, table};
use crate::sys::epoll::{EpollEvent, EpollFlags};
use crate::sys::fd::Fd;
use crate::sys::thread::Section;
use crate::sys::{Errno, Result};

/// The flags that the kernel allows beside EPOLLEXCLUSIVE.
const WITH_EXCLUSIVE: EpollFlags = EpollFlags::EXCLUSIVE
    .union(EpollFlags::IN)
    .union(EpollFlags::OUT)
    .union(EpollFlags::ERR)
    .union(EpollFlags::HUP)
    .union(EpollFlags::WAKEUP)
    .union(EpollFlags::ET);

/// Gives `None` for an instance that cannot serve a lane: one that the library does not follow, or that another process
/// uses too.
pub fn control(
    epoll: Fd,
    operation: i32,
    fd: Fd,
    wanted: Option<EpollEvent>,
    real: &mut impl FnMut() -> Result<usize>,
) -> Option<Result<usize>> {
    let set = table::entry(epoll).and_then(|_| Set::find(epoll))?;
    let has_lane = |locked: Locked| locked.is_managed() && !locked.stream().is_off_lane();
    if operation == EPOLL_CTL_ADD && table::lock(fd).is_some_and(has_lane) && !set.with_state(|state| state.enter()) {
        return None;
    }
    let handle = table::handle(fd);
    let outcome = table::lock(fd).and_then(|locked| match wanted {
        // Taking a socket out of a set is no use of it, and must not take it from another process.
        _ if operation == EPOLL_CTL_DEL => {
            Some(locked.update(|connection| connection.remove_from_set(&set, fd).unwrap_or_else(|| real().map(drop))))
        }
        Some(wanted) => locked.claim(|connection| {
            connection.serves_in(&set, fd).then(|| register(connection, set.clone(), operation, fd, wanted))
        })?,
        None => None,
    });
    // A registration has labelled itself.
    let needs_label = outcome.is_none() || operation == EPOLL_CTL_DEL;
    let outcome = outcome.map_or_else(real, |outcome| outcome.map(|()| 0));
    if outcome.is_ok() && needs_label {
        set.with_state(|state| state.labels.replace(fd, wanted.map(|wanted| Label::new(wanted.data, handle))));
    }
    if let (Ok(_), Some(Entry::Epoll)) = (outcome, table::entry(fd)) {
        nest(&set, operation, fd);
    }
    Some(outcome)
}

fn register(connection: &mut Connection, set: Arc<Set>, operation: i32, fd: Fd, wanted: EpollEvent) -> Result<()> {
    let (flags, is_exclusive) = (wanted.flags, { wanted.flags }.contains(EpollFlags::EXCLUSIVE));
    match operation {
        EPOLL_CTL_ADD if !is_exclusive || WITH_EXCLUSIVE.contains(flags) => connection.add_to_set(set, fd, wanted),
        EPOLL_CTL_MOD if !is_exclusive => connection.modify_in_set(&set, fd, wanted),
        _ => Err(Errno::INVAL),
    }
}

/// Notes that the instance `fd` has joined or left `parent`.
fn nest(parent: &Set, operation: i32, fd: Fd) {
    let _section = Section::enter();
    let Some(child) = Set::find(fd) else { return };
    parent.with_state(|SetState { children, .. }| {
        children.retain(|known| known.strong_count() != 0 && known.as_ptr() != Arc::as_ptr(&child));
        if operation != EPOLL_CTL_DEL {
            children.push(Arc::downgrade(&child));
        }
    });
    super::scan::settle(&child);
}
