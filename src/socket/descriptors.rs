//! New numbers for descriptors: dup and its relatives, and making room for the program's own.

use std::os::fd::RawFd;
use std::time::Duration;

use super::closing::{self, Closer};
use super::{Real, escape, quiesce};
use crate::driver::interest::Set;
use crate::driver::setup;
use crate::driver::table::{self, Entry};
use crate::sys::clock::Instant;
use crate::sys::loan::Lull;
use crate::sys::private::{self, is_hidden};
use crate::sys::thread::Thread;
use crate::sys::{Errno, Result, extent, fd, syscall};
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
    let result = match real() {
        Err(Errno::MFILE) if quiesce::is_at_work() && !setup::is_confined() => make_room(&mut real),
        result => result,
    };
    // Calls that give an address or nothing give no number that a table could hold.
    result.inspect(|&fd| extent::note(fd))
}

#[cold]
fn make_room(real: &mut dyn Real) -> Result<usize> {
    /// Setting up an rdma lane takes a fraction of this.
    const PATIENCE: Duration = Duration::from_secs(1);
    let until = Instant::now() + PATIENCE;
    while let Some(lull) = Lull::wait(until) {
        match real() {
            Err(Errno::MFILE) if lull.has_lasted() => break,
            Err(Errno::MFILE) => {}
            result => return result,
        }
    }
    if quiesce::shed_descriptors() { real() } else { Err(Errno::MFILE) }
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

/// Whether [`dup_onto`] has anything to do or to note.
#[inline]
pub fn concerns_dup(fd: RawFd, target: RawFd) -> bool {
    super::concerns(fd) || super::concerns(target) || (target >= extent::known() && !setup::is_confined())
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
    extent::note(target as usize);
    share(fd, target);
    Ok(target as usize)
}
