//! epoll_create and epoll_ctl.

use std::os::fd::RawFd;
use std::sync::Arc;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLEXCLUSIVE, epoll_event};

use crate::driver::interest::Set;
use crate::driver::table::{self, Entry};
use crate::driver::{Held, Stage};
use crate::sys::thread::Section;
use crate::sys::{Errno, Result};

/// The flags that the kernel allows beside EPOLLEXCLUSIVE.
const WITH_EXCLUSIVE: i32 = EPOLLEXCLUSIVE
    | libc::EPOLLIN
    | libc::EPOLLOUT
    | libc::EPOLLERR
    | libc::EPOLLHUP
    | libc::EPOLLWAKEUP
    | libc::EPOLLET;

/// Starts to follow a new epoll instance.
pub fn create(fd: RawFd) {
    Set::create(fd);
}

/// Gives `None` for an instance that the library does not follow, and so cannot serve a lane in.
pub fn control(
    epoll: RawFd,
    operation: i32,
    fd: RawFd,
    wanted: Option<epoll_event>,
    real: impl FnOnce() -> Result<usize>,
) -> Option<Result<usize>> {
    let set = Set::find(epoll)?;
    Some(match table::entry(fd) {
        Some(Entry::Epoll) => real().inspect(|_| nest(&set, operation, fd)),
        // Taking a socket out of a set is no use of it, and must not take it from another process.
        Some(Entry::Socket(_)) if operation == EPOLL_CTL_DEL => remove(table::lock(fd), &set, fd, real),
        _ => match (table::lock(fd).and_then(Held::claimed).filter(|held| is_followed_in(held, &set, fd)), wanted) {
            (Some(held), Some(wanted)) => register(held, set, operation, fd, wanted).map(|()| 0),
            _ => real(),
        },
    })
}

/// A registration can keep its cookie after the kernel has taken the socket over.
fn is_followed_in(held: &Held, set: &Set, fd: RawFd) -> bool {
    held.is_open() || held.stage == Stage::Fresh || held.interests.has(set, fd)
}

fn remove(mut held: Option<Held>, set: &Set, fd: RawFd, real: impl FnOnce() -> Result<usize>) -> Result<usize> {
    if let Some(held) = &mut held {
        if held.interests.is_parked(set, fd) {
            return Err(Errno(libc::ENOENT));
        } else if held.stream.is_live() && held.interests.park(set, fd) {
            return Ok(0);
        }
        held.interests.remove(set, fd);
        if set.is_nested() {
            held.touch();
        }
    }
    real()
}

fn register(mut held: Held, set: Arc<Set>, operation: i32, fd: RawFd, wanted: epoll_event) -> Result<()> {
    let is_exclusive = wanted.events & EPOLLEXCLUSIVE as u32 != 0;
    if is_exclusive && (operation != EPOLL_CTL_ADD || wanted.events & !WITH_EXCLUSIVE as u32 != 0) {
        return Err(Errno::INVAL);
    }
    if held.is_open() {
        held.engage();
    }
    if held.bell_has_rung {
        held.answer_bell();
    }
    if set.is_nested() {
        held.touch();
    }
    let (handle, connection) = (held.handle(), &mut *held);
    let stream = connection.is_open().then_some(&connection.stream);
    match (operation, connection.interests.find(&set, fd)) {
        (EPOLL_CTL_ADD, Some(_)) => Err(Errno(libc::EEXIST)),
        (EPOLL_CTL_ADD, None) => connection.interests.add(handle, stream, set, fd, wanted),
        (EPOLL_CTL_MOD, Some(interest)) if !interest.is_exclusive() => {
            interest.modify(stream, wanted);
            Ok(())
        }
        (EPOLL_CTL_MOD, None) => Err(Errno(libc::ENOENT)),
        _ => Err(Errno::INVAL),
    }
}

/// Notes that the instance `fd` has joined or left `parent`.
fn nest(parent: &Set, operation: i32, fd: RawFd) {
    let _section = Section::enter();
    let Some(child) = Set::find(fd) else { return };
    {
        let children = &mut parent.lock().children;
        children.retain(|known| known.strong_count() != 0 && known.as_ptr() != Arc::as_ptr(&child));
        if operation != EPOLL_CTL_DEL {
            children.push(Arc::downgrade(&child));
        }
    }
    super::scan::settle(&child);
}
