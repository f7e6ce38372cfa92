//! Gets the library out of the program's way: no lane, no thread, and if need be no descriptor.
//!
//! Running peers get a moment to do their part, and then the lanes are dropped. The background thread finishes the
//! hand-backs afterwards.

use std::time::Duration;

use super::gifts::Gifts;
use super::own_pipe::drop_spare_pipe;
use super::{backlog, escape};
use crate::connection::Connection;
use crate::connection::Way;
use crate::connection::agenda::{self, AGENDA};
use crate::connection::restless;
use crate::device::verbs;
use crate::durations;
use crate::lane::shm::spare;
use crate::readiness::watch;
use crate::stream::{Successor, Wait};
use crate::sys::clock::Instant;
use crate::sys::fault;
use crate::sys::fd::Fd;
use crate::sys::private::{self, LimitKept};
use crate::sys::thread::{Section, Thread};
use crate::sys::{Errno, Result, clock};
use crate::wire::Reason;
use crate::{connection, setup, transport};

/// Whether there may be anything to get out of the way. Any task may ask, also one with no thread-local storage.
pub fn is_at_work() -> bool {
    /// Inlined, this could have the storage's address computed ahead of the other tests.
    #[inline(never)]
    fn is_inside() -> bool {
        Thread::current().is_inside()
    }
    !(connection::is_unused() || setup::stands_aside() || is_inside())
}

/// How far the connections must have come before a call.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rest {
    /// None uses a lane. The background thread finishes what is left afterwards, so no peer can hold the call up.
    NoLane,
    /// As `NoLane`, and none keeps a bell to hear of a stopped peer's death.
    NoBell,
    /// The kernel has all that the library owes it.
    Settled,
    /// As `Settled`, but a stopped peer need not have resent the bytes that nobody is going to read.
    Clear,
    /// As `Settled`, and they stay on TCP for good.
    Pinned(Reason),
}

/// Makes a call while no connection has a lane, and the background thread is gone. Changes of credentials and of
/// namespaces need that, since verbs descriptors and a second thread do not survive them.
pub fn during<T>(call: impl FnOnce() -> T) -> T {
    quiesced(Rest::NoLane, call)
}

/// As [`during`], for a call after which the library may do nothing more.
pub(super) fn finally<T>(call: impl FnOnce() -> T) -> T {
    quiesced(Rest::Settled, call)
}

fn quiesced<T>(rest: Rest, call: impl FnOnce() -> T) -> T {
    if !is_at_work() {
        return call();
    }
    stop_work(rest);
    let outcome = call();
    resume();
    outcome
}

/// The first half of [`during`].
pub fn pause() {
    stop_work(Rest::NoLane);
}

/// Its second half.
pub fn resume() {
    let section = Section::enter();
    let may_resume = AGENDA.lock().allow_lanes();
    drop(section);
    if may_resume {
        connection::update_all(Connection::resubscribe);
    }
}

fn stop_work(rest: Rest) {
    let section = Section::enter();
    let may_have_lanes = AGENDA.lock().refuse_lanes();
    drop(section);
    if rest == Rest::NoLane {
        restless::note_interruption(may_have_lanes);
        if !may_have_lanes {
            return;
        }
    }
    let reason = if let Rest::Pinned(reason) = rest { reason } else { Reason::Quiesced };
    // All start together, so that the waits overlap.
    connection::update_all(|connection| connection.hand_back(reason));
    let deadline = Instant::now() + durations::QUIESCE_WAIT;
    for handle in connection::all() {
        let Some(locked) = handle.lock().filter(|locked| locked.state.needs_stream()) else { continue };
        let is_ours = locked.is_ours();
        let is_closing = locked.state.is_closing();
        let successor = if locked.ownership.is_shared() { Successor::Other } else { Successor::Itself };
        if matches!(rest, Rest::NoLane | Rest::NoBell) && is_ours && !locked.io.stream.lacks_required_lane() {
            let is_due = |connection: &Connection| connection.io.stream.is_settled() || Instant::now() >= deadline;
            watch(locked, |connection| (!is_due(connection)).then_some(Wait::Change(Some(deadline))));
            handle
                .update(|it| (rest == Rest::NoBell || it.io.stream.session.needs_markers()).then(|| it.io.drop_lane()));
            continue;
        }
        drop(locked);
        match rest {
            _ if is_closing => backlog::settle(handle, None),
            Rest::Pinned(_) => {
                escape::release(handle, Successor::Itself, reason, |connection, reason| connection.io.pin(reason))
            }
            Rest::Clear if is_ours => {
                if let Some(locked) = handle.lock().and_then(backlog::finish_writes) {
                    watch(locked, |connection| {
                        connection.io.try_release(successor, reason);
                        connection.ownership.departure_wait(&connection.io.stream)
                    });
                }
                handle.update(|connection| {
                    connection.ownership.note_unread(&mut connection.io);
                    connection.io.drop_lane();
                });
            }
            _ if is_ours => escape::release(handle, successor, reason, |_, _| {}),
            _ => {}
        }
    }
    agenda::stop_thread();
    spare::clear();
    transport::tidy();
}

/// Closes the descriptors that are kept between lanes and calls. The library's threads must be gone.
pub(super) fn drop_spares() {
    drop_spare_pipe();
    verbs::drop_alarms();
}

/// Frees the number of one of the library's descriptors, and then makes `call`, which gives `None` if it is taken still.
pub(super) fn vacate(fd: Fd, mut call: impl FnMut() -> Option<Result<usize>>) -> Result<usize> {
    /// Another thread's call may be using the number. Only a splice that is blocked does so for long.
    const TRIES: usize = 1000;
    let attempt = |tries| {
        clock::sleep(Duration::from_micros(tries as u64));
        drop_spares();
        connection::update_all(|connection| connection.move_keeper(fd));
        private::move_loose(fd);
        call()
    };
    // The kernel says so too, of a number that another thread's call is about to fill.
    quiesced(Rest::NoBell, || (0..TRIES).find_map(attempt)).unwrap_or(Err(Errno(libc::EBUSY)))
}

/// The program is running out of descriptors. Gives up ours, and returns whether that has made room.
#[cold]
pub(super) fn shed_descriptors() -> bool {
    if !is_at_work() || private::count_below_limit() == 0 {
        return false;
    }
    private::note_crowding(|| {
        quiesced(Rest::Pinned(Reason::NoResources), || {
            drop_spares();
            private::close_loose(false);
        });
    });
    true
}

/// Makes an exec, which closes or passes on every socket. If it fails, what can be undone is.
pub fn exec<T>(call: impl FnOnce() -> T) -> T {
    let call = || fault::with_ignored_signals(call);
    if !is_at_work() {
        return call();
    }
    let mut gifts = Gifts::of_inherited(Way::Exec);
    let _limit = LimitKept::begin();
    if connection::are_unused_since_fork() {
        return call();
    }
    quiesced(Rest::Clear, || {
        connection::update_all(|connection| _ = connection.state.is_connected().then(|| connection.note_departure()));
        let outcome = call();
        gifts.take_back();
        outcome
    })
}
