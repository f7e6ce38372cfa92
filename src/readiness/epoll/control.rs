//! epoll_ctl.

use std::sync::Arc;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};

use crate::connection::epoll::{Label, Set, SetState};
use crate::connection::table::Entry;
use crate::connection::{Handle, table};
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
    let mut is_contested = false;
    let handle = table::handle(fd);
    let mut by_kernel = || {
        real()?;
        set.with_state(|state| state.labels.replace(fd, wanted.map(|wanted| Label::new(wanted.data, handle))));
        Ok(())
    };
    let outcome = table::lock(fd).and_then(|locked| match wanted {
        // Taking a socket out of a set is no use of it, and must not take it from another process.
        _ if operation == EPOLL_CTL_DEL => Some(locked.update_pollable(|waiters, socket| {
            waiters.memberships.remove(socket.mode(), &set, fd).unwrap_or_else(&mut by_kernel)
        })),
        Some(wanted) => {
            let handle = locked.handle();
            locked.claim_pollable(|waiters, socket| {
                let mode = socket.mode();
                let adds_lane = operation == EPOLL_CTL_ADD && mode.is_judged_by_library();
                is_contested =
                    adds_lane && !waiters.memberships.has_entry(&set, fd) && !set.with_state(|it| it.enter());
                (!is_contested && waiters.memberships.serves(mode, &set, fd))
                    .then(|| waiters.register(socket, new_member(operation, wanted, handle)?, (&set, fd), wanted))
            })?
        }
        None => None,
    });
    if is_contested {
        return None;
    }
    let outcome = outcome.unwrap_or_else(by_kernel).map(|()| 0);
    if let (Ok(_), Some(Entry::Epoll)) = (outcome, table::entry(fd)) {
        nest(&set, operation, fd);
    }
    Some(outcome)
}

/// The handle for an EPOLL_CTL_ADD, and `None` for an EPOLL_CTL_MOD. Refuses what the kernel would.
fn new_member(operation: i32, wanted: EpollEvent, handle: Handle) -> Result<Option<Handle>> {
    let flags = wanted.flags;
    let is_exclusive = flags.contains(EpollFlags::EXCLUSIVE);
    match operation {
        EPOLL_CTL_ADD if !is_exclusive || WITH_EXCLUSIVE.contains(flags) => Ok(Some(handle)),
        EPOLL_CTL_MOD if !is_exclusive => Ok(None),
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
    super::scan::settle(&child, true);
}
