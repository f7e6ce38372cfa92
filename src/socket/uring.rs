//! io_uring. The hooks read each request just before the kernel does, so a ring costs only the sockets that it touches.

#![allow(unsafe_code, reason = "reads and changes the program's requests")]

use std::slice;

use smallvec::SmallVec;

use super::escape::{self, escape, escape_all};
use super::{Real, closing, messages};
use crate::connection::epoll::{Set, SetState};
use crate::connection::table::Entry;
use crate::connection::{self, table};
use crate::sys::epoll::EpollEvent;
use crate::sys::fd::Fd;
use crate::sys::uring::{self, LibraryRing, Parameters, Request, Ring};
use crate::sys::{Errno, Result, epoll};
use crate::wire::Reason;
use crate::{readiness, setup};

const NOP: u8 = 0;
const POLL_REMOVE: u8 = 7;
const SENDMSG: u8 = 9;
const CLOSE: u8 = 19;
const FILES_UPDATE: u8 = 20;
const EPOLL_CTL: u8 = 29;
const SPLICE: u8 = 30;
const SENDMSG_ZC: u8 = 48;
const EPOLL_WAIT: u8 = 59;
/// These move no byte and wait for no socket, and their `fd` may be any number: nothing, removals and time-outs,
/// cancelling, statx, madvise, buffers, waitid and futexes.
const HARMLESS: [u8; 14] = [NOP, POLL_REMOVE, 11, 12, 14, 15, 21, 25, 31, 32, 50, 51, 52, 53];

const FIXED_FILE: u8 = 1;
/// A request with one of these runs only after others, or holds others up.
const DRAIN: u8 = 1 << 1;
const LINKS: u8 = 3 << 2;

/// The process has a ring whose requests cannot be seen.
fn lose_sight() {
    if setup::vetoed() != Some(Reason::IoUring) && !setup::stands_aside() && !setup::get().settings.trusts_io_uring {
        escape_all(Reason::IoUring);
    }
}

/// Whether a request could concern the library.
#[inline]
fn is_watching() -> bool {
    !connection::is_unused() && !setup::is_confined()
}

/// io_uring_setup.
///
/// # Safety
/// `real` fills the parameters in, if it succeeds.
pub unsafe fn set_up(parameters: *const Parameters, mut real: impl Real) -> Result<usize> {
    if setup::stands_aside() {
        return real();
    }
    let note = |fd| {
        // SAFETY: the call has succeeded, and so has filled them in.
        let made = unsafe { parameters.read_unaligned() };
        made.gives_descriptor().then(|| super::evict(fd)).is_some() && uring::note(fd, Ring::Made(made))
    };
    let (fd, is_seen) = uring::during_set_up(|| super::with_room(real).map(|fd| (fd, note(Fd::returned(fd)))))?;
    if !is_seen {
        lose_sight();
    }
    Ok(fd)
}

/// One of liburing's functions that set `ring` up, or move its memory.
///
/// # Safety
/// `real` does so, if it succeeds.
pub unsafe fn set_up_in_library(ring: *const LibraryRing, mut real: impl Real) -> Result<usize> {
    if setup::stands_aside() {
        return real();
    }
    // SAFETY: the call has succeeded, so the ring is set up. It is read only if it has this layout.
    let note_queue = || unsafe { (*ring).queue().is_some_and(|queue| uring::note((*ring).fd, Ring::Mapped(queue))) };
    let note = || LibraryRing::is_readable() && note_queue();
    let (outcome, is_seen) = uring::during_set_up(|| real().map(|outcome| (outcome, note())))?;
    if !is_seen {
        lose_sight();
    }
    Ok(outcome)
}

/// io_uring_enter is about to take up to `count` requests.
///
/// # Safety
/// The program has the ring mapped, and what its requests point to is readable.
pub unsafe fn before_enter(ring: Fd, count: u32, flags: u32) {
    const REGISTERED_RING: u32 = 1 << 4;
    if count != 0 && is_watching() {
        match (flags & REGISTERED_RING == 0).then(|| uring::queue_of(ring)).flatten() {
            // SAFETY: the caller's promise.
            Some(queue) => unsafe { inspect(queue.pending(count)) },
            None => lose_sight(),
        }
    }
}

/// liburing is about to submit.
///
/// # Safety
/// The ring is set up, and what its requests point to is readable.
pub unsafe fn before_submit(ring: *const LibraryRing) {
    match is_watching().then(LibraryRing::is_readable) {
        // SAFETY: the ring is set up, and has this layout.
        Some(true) => unsafe { inspect((*ring).new_requests()) },
        Some(false) => lose_sight(),
        None => {}
    }
}

/// io_uring_register is about to be called.
///
/// # Safety
/// `argument` is null, or what the operation takes.
pub unsafe fn before_register(ring: Fd, operation: u32, argument: *const u8, count: u32) {
    const FILES: u32 = 2;
    const FILES_UPDATE: u32 = 6;
    const RESTRICTIONS: u32 = 11;
    const FILES2: u32 = 13;
    const FILES_UPDATE2: u32 = 14;
    const RESIZE_RINGS: u32 = 33;
    const USE_REGISTERED_RING: u32 = 1 << 31;
    // SAFETY: the caller's promise. The places are those in `io_uring_rsrc_register` and `io_uring_rsrc_update2`.
    unsafe {
        let list_at = |place| argument.add(place).cast::<*const Fd>().read_unaligned();
        let count_at = |place| argument.add(place).cast::<u32>().read_unaligned();
        match operation & !USE_REGISTERED_RING {
            _ if argument.is_null() || setup::is_confined() => {}
            FILES => before_registering_files(argument.cast(), count),
            FILES_UPDATE => before_registering_files(list_at(8), count),
            FILES2 => before_registering_files(list_at(16), count_at(0)),
            FILES_UPDATE2 => before_registering_files(list_at(8), count_at(24)),
            RESTRICTIONS => lose_sight(),
            RESIZE_RINGS => uring::forget_place(ring),
            _ => {}
        }
    }
}

/// Later requests name these files by their places in the ring's own table.
///
/// # Safety
/// `files` is null, or lists `count` numbers.
pub unsafe fn before_registering_files(files: *const Fd, count: u32) {
    if !files.is_null() && is_watching() {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(files, count as usize) }.iter().copied().for_each(give_to_ring);
    }
}

fn give_to_ring(fd: Fd) {
    match table::entry(fd) {
        Some(Entry::Socket(_)) => escape(fd, Reason::IoUring),
        Some(Entry::Epoll) => readiness::epoll::expose(fd),
        None => {}
    }
}

/// # Safety
/// The requests are the caller's until it submits them, and what they point to is readable.
unsafe fn inspect(requests: impl Iterator<Item = *mut Request>) {
    // SAFETY: the caller's promise.
    let requests: SmallVec<[_; 16]> = requests.map(|request| unsafe { &mut *request }).collect();
    let deletes = requests.iter().any(|it| (it.operation, it.len as i32) == (EPOLL_CTL, libc::EPOLL_CTL_DEL));
    let mut follows_link = false;
    for request in requests {
        let is_in_chain = follows_link || request.flags & (DRAIN | LINKS) != 0;
        follows_link = request.flags & LINKS != 0;
        let fd = if request.flags & FIXED_FILE == 0 { request.fd } else { Fd::NONE };
        // SAFETY: the caller's promise.
        unsafe {
            match request.operation {
                operation if HARMLESS.contains(&operation) => {}
                FILES_UPDATE => before_registering_files(request.address as _, request.len),
                EPOLL_CTL => control_epoll(request, fd, is_in_chain, deletes),
                // The kernel would give the program the library's cookies.
                EPOLL_WAIT => escape_all(Reason::IoUring),
                CLOSE => closing::close_elsewhere(fd, Reason::IoUring),
                SPLICE => [fd, request.source].into_iter().for_each(give_to_ring),
                SENDMSG | SENDMSG_ZC if request.address != 0 => {
                    messages::let_descriptors_escape(&*(request.address as *const libc::msghdr));
                    give_to_ring(fd);
                }
                _ => give_to_ring(fd),
            }
        }
    }
}

/// Does an epoll_ctl here, and leaves the ring a request that only gives its result.
///
/// # Safety
/// The request's event is readable.
unsafe fn control_epoll(request: &mut Request, set: Fd, is_in_chain: bool, batch_deletes: bool) {
    let (fd, operation, event) = (Fd(request.offset as i32), request.len as i32, request.address as *const EpollEvent);
    let needs_event = operation != libc::EPOLL_CTL_DEL;
    if !table::is_tracked(fd) || (needs_event && event.is_null()) {
        return;
    } else if is_in_chain || set.is_none() {
        give_to_ring(fd);
        return escape::leave_sets(fd);
    }
    // SAFETY: the caller's promise.
    let wanted = needs_event.then(|| unsafe { event.read_unaligned() });
    let outcome =
        super::epoll_control(set, operation, fd, wanted, || epoll::control_as_given(set, operation, fd, wanted));
    // The kernel finds the entry too, unless a later request or a nested set's stream takes it out first.
    let member = || Set::find(set).filter(|set| batch_deletes || set.is_nested())?.with_state(SetState::lasting_member);
    match outcome {
        Ok(_) => *request = request.replacement(NOP),
        Err(Errno(libc::EEXIST)) => request.offset = member().unwrap_or(fd).0 as u64,
        Err(Errno(libc::ENOENT)) => {
            // No poll has this tag, which is an address of the library's.
            *request = request.replacement(POLL_REMOVE);
            request.address = (control_epoll as *const ()).addr() as u64;
        }
        // The kernel finds a bad descriptor again, and has no operation zero.
        Err(_) => request.len = 0,
    }
}
