//! io_uring. The hooks read each request just before the kernel does, and move only the sockets that it names to TCP.
//!
//! An `epoll_ctl` request, as libuv makes them, is carried out by the library, and replaced by one that only gives its
//! result. The queue is read through the program's own mapping, since one of ours would keep a closed ring alive.

#![allow(unsafe_code, reason = "reads and changes the program's requests")]

use std::slice;

use linux_raw_sys::io_uring::{
    IORING_ENTER_REGISTERED_RING, IORING_SETUP_REGISTERED_FD_ONLY, io_uring_op as Op, io_uring_params,
    io_uring_register_op as RegisterOp, io_uring_rsrc_register, io_uring_rsrc_update, io_uring_rsrc_update2,
};
use rustix::io_uring::IoringSqeFlags;
use smallvec::SmallVec;

use super::escape::{self, escape, escape_all};
use super::{Real, closing, messages};
use crate::connection::epoll::{Set, SetState};
use crate::connection::table::Entry;
use crate::connection::{self, table};
use crate::sys::epoll::EpollEvent;
use crate::sys::fd::Fd;
use crate::sys::uring::{self, LibraryRing, Request, Ring};
use crate::sys::{Errno, Result, epoll};
use crate::wire::Reason;
use crate::{readiness, setup};

const NOP: u8 = Op::IORING_OP_NOP as u8;
const POLL_REMOVE: u8 = Op::IORING_OP_POLL_REMOVE as u8;
const SENDMSG: u8 = Op::IORING_OP_SENDMSG as u8;
const CLOSE: u8 = Op::IORING_OP_CLOSE as u8;
const FILES_UPDATE: u8 = Op::IORING_OP_FILES_UPDATE as u8;
const EPOLL_CTL: u8 = Op::IORING_OP_EPOLL_CTL as u8;
const SPLICE: u8 = Op::IORING_OP_SPLICE as u8;
const SENDMSG_ZC: u8 = Op::IORING_OP_SENDMSG_ZC as u8;
const EPOLL_WAIT: u8 = Op::IORING_OP_EPOLL_WAIT as u8;
/// These neither use a socket nor wait for one, and their `fd` field may hold any number.
const HARMLESS: [Op; 14] = [
    Op::IORING_OP_NOP,
    Op::IORING_OP_POLL_REMOVE,
    Op::IORING_OP_TIMEOUT,
    Op::IORING_OP_TIMEOUT_REMOVE,
    Op::IORING_OP_ASYNC_CANCEL,
    Op::IORING_OP_LINK_TIMEOUT,
    Op::IORING_OP_STATX,
    Op::IORING_OP_MADVISE,
    Op::IORING_OP_PROVIDE_BUFFERS,
    Op::IORING_OP_REMOVE_BUFFERS,
    Op::IORING_OP_WAITID,
    Op::IORING_OP_FUTEX_WAIT,
    Op::IORING_OP_FUTEX_WAKE,
    Op::IORING_OP_FUTEX_WAITV,
];

/// With either of these, the next request runs only after this one.
const LINKS: IoringSqeFlags = IoringSqeFlags::IO_LINK.union(IoringSqeFlags::IO_HARDLINK);

/// Moves every connection to TCP, because the process has a ring whose requests the hooks cannot read.
fn escape_unreadable_ring() {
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
pub unsafe fn set_up(parameters: *const io_uring_params, mut real: impl Real) -> Result<usize> {
    if setup::stands_aside() {
        return real();
    }
    let note = |fd| {
        // SAFETY: the call has succeeded, and so has filled them in.
        let made = unsafe { parameters.read_unaligned() };
        // With this flag, the result is an index into the thread's table of registered rings.
        let is_descriptor = made.flags & IORING_SETUP_REGISTERED_FD_ONLY == 0;
        is_descriptor.then(|| super::evict(fd)).is_some() && uring::note(fd, Ring::Made(made))
    };
    let (fd, is_seen) = uring::during_set_up(|| super::with_room(real).map(|fd| (fd, note(Fd::returned(fd)))))?;
    if !is_seen {
        escape_unreadable_ring();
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
        escape_unreadable_ring();
    }
    Ok(outcome)
}

/// io_uring_enter is about to take up to `count` requests.
///
/// # Safety
/// The program has the ring mapped, and what its requests point to is readable.
pub unsafe fn before_enter(ring: Fd, count: u32, flags: u32) {
    if count != 0 && is_watching() {
        match (flags & IORING_ENTER_REGISTERED_RING == 0).then(|| uring::queue_of(ring)).flatten() {
            // SAFETY: the queue is mapped, and the kernel does not read these requests until the call that follows.
            Some(queue) => unsafe { inspect(queue.pending(count)) },
            None => escape_unreadable_ring(),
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
        Some(false) => escape_unreadable_ring(),
        None => {}
    }
}

/// io_uring_register is about to be called.
///
/// # Safety
/// `argument` is null, or what the operation takes.
pub unsafe fn before_register(ring: Fd, operation: u32, argument: *const u8, count: u32) {
    const FILES: u32 = RegisterOp::IORING_REGISTER_FILES as u32;
    const FILES_UPDATE: u32 = RegisterOp::IORING_REGISTER_FILES_UPDATE as u32;
    const RESTRICTIONS: u32 = RegisterOp::IORING_REGISTER_RESTRICTIONS as u32;
    const FILES2: u32 = RegisterOp::IORING_REGISTER_FILES2 as u32;
    const FILES_UPDATE2: u32 = RegisterOp::IORING_REGISTER_FILES_UPDATE2 as u32;
    const RESIZE_RINGS: u32 = RegisterOp::IORING_REGISTER_RESIZE_RINGS as u32;
    const USE_REGISTERED_RING: u32 = RegisterOp::IORING_REGISTER_USE_REGISTERED_RING as u32;
    // SAFETY: each arm reads `argument`, which is not null, as the structure that its operation takes. The list in that
    // structure is as long as its count says.
    unsafe {
        match operation & !USE_REGISTERED_RING {
            _ if argument.is_null() || setup::is_confined() => {}
            FILES => before_registering_files(argument.cast(), count),
            FILES_UPDATE => {
                let update = argument.cast::<io_uring_rsrc_update>().read_unaligned();
                before_registering_files(update.data as _, count);
            }
            FILES2 => {
                let files = argument.cast::<io_uring_rsrc_register>().read_unaligned();
                before_registering_files(files.data as _, files.nr);
            }
            FILES_UPDATE2 => {
                let update = argument.cast::<io_uring_rsrc_update2>().read_unaligned();
                before_registering_files(update.data as _, update.nr);
            }
            RESTRICTIONS => escape_unreadable_ring(),
            RESIZE_RINGS => uring::forget_place(ring),
            _ => {}
        }
    }
}

/// Moves these files to TCP, since later requests name them only by their indexes in the ring's own table.
///
/// # Safety
/// `files` is null, or lists `count` numbers.
pub unsafe fn before_registering_files(files: *const Fd, count: u32) {
    if !files.is_null() && is_watching() {
        // SAFETY: `files` is not null, so it lists `count` descriptors.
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
    // SAFETY: nothing else reads or writes the requests until this thread submits them.
    let requests: SmallVec<[_; 16]> = requests.map(|request| unsafe { &mut *request }).collect();
    let deletes = requests.iter().any(|it| (it.opcode(), it.length() as i32) == (EPOLL_CTL, libc::EPOLL_CTL_DEL));
    let mut follows_link = false;
    for request in requests {
        let is_in_chain = follows_link || request.flags().intersects(IoringSqeFlags::IO_DRAIN | LINKS);
        follows_link = request.flags().intersects(LINKS);
        let fd = if request.flags().contains(IoringSqeFlags::FIXED_FILE) { Fd::NONE } else { request.fd() };
        // SAFETY: a request's address is readable as what its opcode takes: descriptors, an epoll event or a `msghdr`.
        unsafe {
            match request.opcode() {
                opcode if HARMLESS.iter().any(|&harmless| harmless as u8 == opcode) => {}
                FILES_UPDATE => before_registering_files(request.address() as _, request.length()),
                EPOLL_CTL => control_epoll(request, fd, is_in_chain, deletes),
                // The kernel would give the program the library's cookies.
                EPOLL_WAIT => escape_all(Reason::IoUring),
                CLOSE => closing::close_elsewhere(fd, Reason::IoUring),
                SPLICE => [fd, request.splice_source()].into_iter().for_each(give_to_ring),
                SENDMSG | SENDMSG_ZC if request.address() != 0 => {
                    messages::let_descriptors_escape(&*(request.address() as *const libc::msghdr));
                    give_to_ring(fd);
                }
                _ => give_to_ring(fd),
            }
        }
    }
}

/// Does the request's epoll_ctl at once, and rewrites the request so that the kernel only reports the same result.
///
/// # Safety
/// The request's event is readable.
unsafe fn control_epoll(request: &mut Request, set: Fd, is_in_chain: bool, batch_deletes: bool) {
    let fd = Fd(request.offset() as i32);
    let operation = request.length() as i32;
    let event = request.address() as *const EpollEvent;
    let needs_event = operation != libc::EPOLL_CTL_DEL;
    if !table::is_tracked(fd) || (needs_event && event.is_null()) {
        return;
    } else if is_in_chain || set.is_none() {
        give_to_ring(fd);
        return escape::leave_sets(fd);
    }
    // SAFETY: an operation that needs an event has a readable one, and null was ruled out above.
    let wanted = needs_event.then(|| unsafe { event.read_unaligned() });
    let outcome =
        super::epoll_control(set, operation, fd, wanted, || epoll::control_as_given(set, operation, fd, wanted));
    // The kernel gives EEXIST too if the entry is still there. A later request or a nested set may remove it first, so
    // in those cases the request names a member that stays.
    let member = || Set::find(set).filter(|set| batch_deletes || set.is_nested())?.with_state(SetState::lasting_member);
    match outcome {
        Ok(_) => request.replace(NOP, 0),
        Err(Errno(libc::EEXIST)) => request.set_offset(member().unwrap_or(fd).0 as u64),
        // Removing an unknown poll gives ENOENT too. No poll has an address of the library's code as its user data.
        Err(Errno(libc::ENOENT)) => request.replace(POLL_REMOVE, (control_epoll as *const ()).addr() as u64),
        // Operation 0 changes nothing. The kernel reports a bad descriptor first, and otherwise EINVAL.
        Err(_) => request.set_length(0),
    }
}
