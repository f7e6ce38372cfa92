//! New numbers for descriptors: dup and its relatives, and making room for the program's own.

use super::{Real, closing, escape, quiesce};
use crate::connection::epoll::Set;
use crate::connection::table;
use crate::connection::table::Entry;
use crate::setup;
use crate::sys::fd::Fd;
use crate::sys::private;
use crate::sys::thread::Thread;
use crate::sys::transient::{BRIEF_CALLS, Calls};
use crate::sys::{Errno, Result, extent, fd, known};
use crate::wire::Reason;

/// The kernel has given out the number `fd`. If the table still has it, its old descriptor was closed unseen. If it is
/// one of the program's last, the library's own make way.
#[inline]
pub fn evict(fd: Fd) {
    known::note(fd.index());
    if table::is_tracked(fd) && !setup::stands_aside() {
        closing::forget(fd);
    }
    if private::is_near_limit(fd) {
        quiesce::shed_descriptors();
    }
}

/// A call may be about to bring the program `count` descriptors, and would drop those that find no number.
#[inline]
pub(super) fn make_room(count: usize) {
    if private::leaves_no_room_for(count) {
        quiesce::shed_descriptors();
    }
}

/// As [`evict`], for a descriptor that libc will close past the hooks.
pub fn note_unhooked(fd: Fd) {
    evict(fd);
    known::forget(fd.index());
}

/// Makes a call that opens descriptors. If ours are what it lacks, they are given up, and it is made again.
#[inline]
pub fn with_room(real: impl Real) -> Result<usize> {
    with_room_among(&BRIEF_CALLS, real)
}

#[inline]
pub(super) fn with_room_among(calls: &'static Calls, mut real: impl Real) -> Result<usize> {
    let result = match calls.in_turn(&mut real) {
        Err(Errno::MFILE) if quiesce::shed_descriptors() => calls.in_turn(real),
        result => result,
    };
    // Calls that give an address or nothing give no number that a table could hold.
    result.inspect(|&fd| extent::note(fd))
}

/// As [`with_room`], for a call that returns its new descriptor.
#[inline]
pub fn open(real: impl Real) -> Result<usize> {
    with_room(real).inspect(|&fd| evict(Fd::returned(fd)))
}

/// As [`open`], for a call that cannot be made again.
pub fn open_once(real: impl Real) -> Result<usize> {
    BRIEF_CALLS.in_turn(real).inspect(|&fd| evict(Fd::returned(fd)))
}

/// Makes `copy` mean what `fd` does.
fn share(fd: Fd, copy: Fd) {
    if !table::is_tracked(fd) || setup::stands_aside() {
        return;
    }
    if let Some(Entry::Epoll) = table::entry(fd) {
        if let Some(set) = Set::find(fd) {
            set.add_descriptor(copy);
        }
    } else if let Some(locked) = table::lock(fd) {
        locked.update(|connection| connection.add_descriptor(copy));
        if copy.is_standard() || !table::can_track(copy) {
            escape::escape(fd, if copy.is_standard() { Reason::Stdio } else { Reason::UntrackedIo });
        }
    }
}

/// dup and F_DUPFD.
pub fn dup(fd: Fd, real: impl Real) -> Result<usize> {
    if private::is_closed_to_program(fd) {
        return Err(Errno::BADF);
    }
    if table::is_tracked(fd) {
        table::escapes_in_vfork_child(fd);
    }
    let copy = open(real)?;
    share(fd, Fd::returned(copy));
    Ok(copy)
}

/// Whether [`dup_onto`] has anything to do or to note.
#[inline]
pub fn concerns_dup(fd: Fd, target: Fd) -> bool {
    super::concerns(fd)
        || super::concerns(target)
        || super::is_in_call(target)
        || known::is_doubtful(target.index())
        || (target.0 >= extent::known() && !setup::is_confined())
}

/// dup2 and dup3.
pub fn dup_onto(fd: Fd, target: Fd, flags: i32, mut real: impl Real) -> Result<usize> {
    if private::is_closed_to_program(fd) {
        return Err(Errno::BADF);
    }
    // A call that the kernel refuses must leave the target as it is.
    let is_valid = fd != target && flags & !libc::O_CLOEXEC == 0 && fd::is_open(fd);
    if !is_valid
        || (table::is_tracked(fd) && table::escapes_in_vfork_child(fd))
        || setup::stands_aside()
        || Thread::current().is_inside()
    {
        return real();
    }
    super::keep_for_calls(target);
    let mut replace = || match private::turn_if_vacant(target) {
        Some(_turn) if private::is_private(target) => None,
        Some(_turn) if !table::is_tracked(target) => Some(real()),
        turn => {
            drop(turn);
            Some(closing::close_with(target, &mut || fd::dup3(fd, target, flags), &mut real))
        }
    };
    match replace() {
        Some(outcome) => outcome,
        None if private::is_below_limit(target) => quiesce::vacate(target, replace),
        None => Err(Errno::BADF),
    }?;
    extent::note(target.index());
    share(fd, target);
    Ok(target.index())
}
