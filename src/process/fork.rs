//! The fork handlers. They take every lock, so that the child gets each structure in a whole state.
//!
//! They are registered before any of the program's. So they hold the locks only inside the program's handlers, which
//! may use sockets. An allocator's handlers are the exception, since a thread may be in `malloc` under one of our
//! locks. glibc leaves a child the lock on the loader's list as it was, so a parent with threads scans its code before
//! it forks.

#![allow(unsafe_code, reason = "holds locks across a fork")]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::connection::agenda::AGENDA;
use crate::connection::epoll::{EverySet, SETS};
use crate::connection::{self, Handle, POOL, UsedConnections};
use crate::device::verbs::{self, LIBRARY, SHARED_CONTEXTS};
use crate::lane::budget;
use crate::lane::shm::spare::SPARES;
use crate::observe::{tap, totals};
use crate::socket::quiesce;
use crate::sys::aio::OUTBOX;
use crate::sys::allocator::HEAP;
use crate::sys::fd::Fd;
use crate::sys::loader::PATCHING;
use crate::sys::lock::{Hold, Rank};
use crate::sys::private::{self, OPEN};
use crate::sys::thread::{Section, Thread, without_cancellation};
use crate::sys::transient::Turn;
use crate::sys::uring::RINGS;
use crate::sys::{Errno, Result, fd, own_thread, transient, uring};
use crate::{raw_calls, setup, socket, transport};

thread_local! {
    /// Set while this thread's fork holds the locks. A crash handler that forks from inside the library cannot.
    /// It has no destructor, which would be registered through malloc.
    static TURN: Cell<Option<ManuallyDrop<Turn>>> = const { Cell::new(None) };
    /// Whether it has handed all lanes back, since they would not survive it.
    static HAS_PAUSED: Cell<bool> = const { Cell::new(false) };
}

/// What a fork holds of this rank.
fn locks_of(rank: Rank) -> Option<&'static dyn Hold> {
    Some(match rank {
        Rank::Scan => &raw_calls::PROGRESS,
        Rank::Pool => &POOL,
        Rank::Connection => &UsedConnections,
        Rank::Sets => &SETS,
        Rank::Set => &EverySet,
        Rank::Outbox => &OUTBOX,
        Rank::Agenda => &AGENDA,
        Rank::Spares => &SPARES,
        Rank::Tap => &tap::RING,
        Rank::Library => &LIBRARY,
        Rank::SharedContexts => &SHARED_CONTEXTS,
        Rank::Patching => &PATCHING,
        Rank::Rings => &RINGS,
        Rank::Descriptors => &OPEN,
        Rank::Heap => &HEAP,
        // These are taken only under `Library`.
        Rank::Contexts | Rank::Monitor => return None,
        // These belong to the parent's threads and lanes, which the child forgets.
        Rank::Inbox | Rank::Devices | Rank::IdleQueuePairs | Rank::Links | Rank::Path | Rank::Changes => return None,
    })
}

fn locks(is_meant: impl Fn(Rank) -> bool) -> impl DoubleEndedIterator<Item = &'static dyn Hold> {
    Rank::ALL.iter().copied().filter(move |&rank| is_meant(rank)).filter_map(locks_of)
}

/// Takes every lock. The connections get ready for the fork on the way, since that needs later locks.
fn hold_all() {
    // SAFETY: the ranks come in order, and the connections are visited while all of them are held.
    unsafe {
        locks(|rank| rank <= Rank::Connection).for_each(|locks| locks.hold());
        UsedConnections::prepare_fork();
        SETS.lock().prepare_fork();
        locks(|rank| rank > Rank::Connection).for_each(|locks| locks.hold());
    }
}

/// # Safety
/// [`hold_all`] has taken the locks of these ranks.
unsafe fn let_go(is_meant: impl Fn(Rank) -> bool) {
    // SAFETY: each is held, and the lists go last.
    locks(is_meant).rev().for_each(|locks| unsafe { locks.let_go() });
}

/// Whether the program has started a thread. It guards no other memory.
static HAS_THREADS: AtomicBool = AtomicBool::new(false);

pub(super) fn note_threads() {
    HAS_THREADS.store(true, Relaxed);
}

/// libc's own fork is about to run. Another thread may hold the loader's lock on its list of objects, and glibc leaves
/// that locked in the child. So the scan for raw system calls, which needs that lock, is done now.
pub extern "C" fn prepare_in_libc() {
    if HAS_THREADS.load(Relaxed) && !setup::stands_aside() && !Thread::current().is_inside() {
        let errno = Errno::last();
        without_cancellation(setup::has_raw_calls);
        errno.set();
    }
    prepare();
}

pub extern "C" fn in_child_of_libc() {
    in_child();
    if HAS_THREADS.load(Relaxed) {
        raw_calls::inherit_verdict();
    }
}

fn prepare() {
    if setup::stands_aside() || Thread::current().is_inside() {
        return;
    }
    socket::finish_shutdowns();
    connection::note_fork();
    HAS_PAUSED.set(verbs::fears_fork());
    if HAS_PAUSED.get() {
        quiesce::pause();
    }
    std::mem::forget(Section::enter());
    // The child must not inherit a descriptor that the library has just made. A thread that has one may need any lock.
    let turn = loop {
        hold_all();
        if let Some(turn) = Turn::try_take() {
            break turn;
        }
        // SAFETY: `hold_all` has just taken them.
        unsafe { let_go(|_| true) };
        drop(Turn::take());
    };
    TURN.set(Some(ManuallyDrop::new(turn)));
}

pub extern "C" fn in_parent() {
    let Some(turn) = TURN.take() else { return };
    let section = Section::resume();
    drop(ManuallyDrop::into_inner(turn));
    // SAFETY: `prepare` holds them all.
    unsafe { let_go(|_| true) };
    drop(section);
    if HAS_PAUSED.get() {
        quiesce::resume();
    }
}

pub(super) fn in_child() {
    let Some(turn) = TURN.take() else { return };
    let _section = Section::resume();
    drop(ManuallyDrop::into_inner(turn));
    setup::note_pid();
    super::bare::forget_in_child();
    own_thread::forget_all();
    transient::forget_all();
    // SAFETY: `prepare` holds them all.
    unsafe { let_go(|rank| rank > Rank::Connection) };
    uring::reset_in_child(&mut RINGS.lock());
    socket::drop_spare_pipe();
    private::reset_in_child();
    verbs::forget_in_child();
    SPARES.lock().reset_in_child();
    budget::reset_in_child();
    totals::reset_in_child();
    transport::forget_in_child();
    OUTBOX.lock().reset_in_child();
    AGENDA.lock().reset_in_child();
    // The ring is not mapped here.
    std::mem::forget(tap::replace(None));
    SETS.lock().reset_in_child();
    // SAFETY: `prepare` holds the pool and the connections, which have not been let go yet.
    unsafe {
        UsedConnections::park_in_child();
        let_go(|rank| rank < Rank::Connection);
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
    // SAFETY: the path ends in a NUL. fork and _exit take no pointer, and the program has asked for them by calling
    // daemon.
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
