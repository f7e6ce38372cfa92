//! New numbers for descriptors: dup and its relatives, and making room for the program's own.

use std::os::fd::RawFd;

use super::closing::{self, Closer};
use super::{Real, escape, is_hidden, quiesce};
use crate::driver::interest::Set;
use crate::driver::setup;
use crate::driver::table::{self, Entry};
use crate::sys::task::Thread;
use crate::sys::{Errno, Result, fd, private, syscall};
use crate::wire::Reason;

/// The kernel has given out the number `fd`. If the table still has it, its old descriptor was closed unseen.
#[inline]
pub(super) fn evict(fd: RawFd) {
    if table::is_tracked(fd) && !setup::is_stray_child() {
        closing::forget(fd);
    }
}

/// Makes a call that opens descriptors. If ours are what it lacks, they are given up, and it is made again.
#[inline]
pub fn with_room(mut real: impl Real) -> Result<usize> {
    match real() {
        Err(Errno::MFILE) if quiesce::shed_descriptors() => real(),
        result => result,
    }
}

/// Makes `copy` mean what `fd` does.
fn share(fd: RawFd, copy: RawFd) {
    if !table::is_tracked(fd) || setup::is_stray_child() {
        return;
    }
    if let Some(Entry::Epoll) = table::entry(fd) {
        Set::find(fd).into_iter().for_each(|set| set.add_descriptor(copy));
    } else if let Some(mut held) = table::lock(fd) {
        held.fds.push(copy);
        if table::can_track(copy) {
            table::set_socket(copy, held.handle());
        }
        drop(held);
        if copy <= 2 || !table::can_track(copy) {
            escape::escape(fd, if copy <= 2 { Reason::Stdio } else { Reason::UntrackedIo });
        }
    }
}

/// dup and F_DUPFD.
pub fn dup(fd: RawFd, real: impl Real) -> Result<usize> {
    if is_hidden(fd) {
        return Err(Errno::BADF);
    }
    let copy = with_room(real)?;
    evict(copy as RawFd);
    share(fd, copy as RawFd);
    Ok(copy)
}

/// dup2 and dup3.
pub fn dup_onto(fd: RawFd, target: RawFd, flags: i32, mut real: impl Real) -> Result<usize> {
    if is_hidden(fd) {
        return Err(Errno::BADF);
    }
    // A call that the kernel refuses must leave the target as it is.
    let is_valid = fd != target && flags & !libc::O_CLOEXEC == 0 && fd::control(fd, libc::F_GETFD, 0).is_ok();
    if !is_valid || Thread::current().is_inside() || setup::is_stray_child() {
        return real();
    }
    let _quiet = (private::is_private(target) && private::is_below_limit(target)).then(|| quiesce::vacate(target));
    // SAFETY: no pointers.
    let replace: Closer = &mut || unsafe { syscall!(SYS_dup3, fd, target, flags) };
    closing::close_with(target, replace, real)?;
    share(fd, target);
    Ok(target as usize)
}
