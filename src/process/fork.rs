//! The fork handlers. They take every lock, so that the child gets each structure in a whole state.

#![allow(unsafe_code, reason = "holds locks across a fork")]

use std::cell::Cell;
use std::mem::ManuallyDrop;

use crate::connection::agenda::AGENDA;
use crate::connection::epoll::Set;
use crate::connection::share::{self, NewShares};
use crate::connection::{self, Handle};
use crate::device::verbs::{self, ANCHORS, LIBRARY};
use crate::lane::budget;
use crate::observe::{tap, totals};
use crate::socket::quiesce;
use crate::sys::aio::OUTBOX;
use crate::sys::allocator::HEAP;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::loader::PATCHING;
use crate::sys::private::OPEN;
use crate::sys::thread::{Section, Thread};
use crate::sys::transient::{BRIEF_CALLS, Turn};
use crate::sys::uring::RINGS;
use crate::sys::{Errno, Result, fd, own_thread, transient, uring};
use crate::{setup, socket, transport};

thread_local! {
    /// Whether this thread's fork holds the locks. A crash handler that forks from inside the library cannot.
    static HOLDS: Cell<bool> = const { Cell::new(false) };
    /// Whether it has handed all lanes back, since they would not survive it.
    static HAS_PAUSED: Cell<bool> = const { Cell::new(false) };
    /// It has no destructor, which would be registered through malloc.
    static TURN: Cell<Option<ManuallyDrop<Turn>>> = const { Cell::new(None) };
}

pub extern "C" fn prepare() {
    if setup::stands_aside() || Thread::current().is_inside() {
        return HOLDS.set(false);
    }
    HAS_PAUSED.set(verbs::fears_fork());
    if HAS_PAUSED.get() {
        quiesce::pause();
    }
    // The child must not inherit a descriptor that the library has just made.
    TURN.set(Some(ManuallyDrop::new(BRIEF_CALLS.take_turn())));
    std::mem::forget(Section::enter());
    HOLDS.set(true);
    crate::raw_calls::PROGRESS.hold();
    connection::hold_all();
    let mut count = 0;
    // SAFETY: the locks are held until `in_parent` or `in_child`.
    unsafe {
        connection::each_held(|connection| count += usize::from(connection.needs_share()));

        let mut shares = NewShares::new(count);
        connection::each_held(|connection| connection.prepare_fork(&mut shares));
    }
    Set::hold_all();
    OUTBOX.hold();
    AGENDA.hold();
    LIBRARY.hold();
    ANCHORS.hold();
    PATCHING.hold();
    RINGS.hold();
    OPEN.hold();
    HEAP.hold();
}

pub extern "C" fn in_parent() {
    if HOLDS.take() {
        let section = Section::resume();
        drop(TURN.take().map(ManuallyDrop::into_inner));
        // SAFETY: `prepare` holds them all.
        unsafe {
            drop((
                HEAP.resume(),
                OPEN.resume(),
                RINGS.resume(),
                PATCHING.resume(),
                ANCHORS.resume(),
                LIBRARY.resume(),
                AGENDA.resume(),
                OUTBOX.resume(),
            ));
            Set::release_all(false);
            connection::release_all();
            drop(crate::raw_calls::PROGRESS.resume());
        }
        drop(section);
        if HAS_PAUSED.get() {
            quiesce::resume();
        }
    }
}

pub extern "C" fn in_child() {
    if !HOLDS.take() {
        return;
    }
    let _section = Section::resume();
    setup::note_pid();
    super::bare::forget_in_child();
    own_thread::forget_all();
    transient::forget_all();
    // SAFETY: `prepare` holds them all.
    unsafe {
        drop((HEAP.resume(), OPEN.resume(), PATCHING.resume(), ANCHORS.resume(), LIBRARY.resume()));
        uring::reset_in_child(&mut RINGS.resume());
        share::close_private_descriptors();
        verbs::forget_in_child();
        budget::reset_in_child();
        totals::reset_in_child();
        transport::forget_in_child();
        OUTBOX.resume().reset_in_child();
        AGENDA.resume().reset_in_child();
        // The ring is not mapped here.
        std::mem::forget(tap::replace(None));
        Set::release_all(true);
        let now = Instant::now();
        connection::each_held(|connection| connection.reset_in_child(now));
        connection::release_all();
        drop(crate::raw_calls::PROGRESS.resume());
    }
}

/// Runs a kind of fork that calls no handlers by itself.
pub fn around(fork: impl FnOnce() -> isize) -> isize {
    prepare();
    let child = fork();
    if child == 0 {
        in_child()
    } else {
        in_parent()
    }
    child
}

/// Whether any connection has a lane, or may get one.
pub fn has_managed_connections() -> bool {
    quiesce::is_at_work() && connection::all().into_iter().any(Handle::is_managed)
}

/// daemon. glibc's own would end the parent, and replace the standard descriptors, past the hooks.
pub fn become_daemon(keeps_folder: bool, keeps_descriptors: bool) -> Result<usize> {
    // SAFETY: the path ends in a NUL.
    unsafe {
        if Errno::check(libc::fork() as isize)? != 0 {
            socket::close_at_exit();
            libc::_exit(0);
        }
        rustix::process::setsid()?;
        if !keeps_folder {
            let _ = rustix::process::chdir(c"/");
        }
        if !keeps_descriptors {
            let null = Fd::returned(Errno::check(libc::open(c"/dev/null".as_ptr(), libc::O_RDWR) as isize)?);
            (0..3).map(Fd).for_each(|standard| _ = socket::dup_onto(null, standard, 0, || fd::dup3(null, standard, 0)));
            if !null.is_standard() {
                let _ = fd::close(null);
            }
        }
    }
    Ok(0)
}
