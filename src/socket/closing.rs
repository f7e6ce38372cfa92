//! The end of a descriptor, and of the connection if it was the last.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU32};
use std::time::Duration;

use super::{Real, aio, escape};
use crate::driver::interest::{Fate, Set};
use crate::driver::table::{self, Entry};
use crate::driver::{self, Handle, Held, Stage, setup};
use crate::observe::log::Level;
use crate::readiness::{Limit, Stop, Waiter};
use crate::sys::clock::Instant;
use crate::sys::private::{self, PrivateFd, is_hidden};
use crate::sys::thread::{self, Thread};
use crate::sys::{Errno, Result, lock, syscall};
use crate::wire::Reason;

/// Frees a descriptor's number by a direct system call, so that it can be made under a lock.
pub(super) type Closer<'a> = &'a mut dyn FnMut() -> Result<usize>;

pub fn close(fd: RawFd, mut real: impl Real) -> Result<usize> {
    // SAFETY: no pointers.
    let mut close = || unsafe { syscall!(SYS_close, fd) };
    if is_hidden(fd) {
        Err(Errno::BADF)
    } else if Thread::current().is_inside() {
        close()
    } else if !table::is_tracked(fd) || setup::is_stray_child() {
        real()
    } else {
        close_with(fd, &mut close, real)
    }
}

/// fclose. The stream's socket has escaped, so the kernel alone serves it.
pub fn close_stream(fd: RawFd) {
    if table::is_tracked(fd) && !setup::is_stray_child() {
        escape::escape(fd, Reason::Stdio);
        let _ = close_with(fd, &mut || Ok(0), || Ok(0));
    }
}

/// Closes the program's descriptors from `first` to `last`. `close` takes each range that has none of ours.
pub fn close_range(first: u32, last: u32, mut close: impl FnMut(u32, u32) -> Result<usize>) -> Result<usize> {
    let [low, high] = [first, last].map(|fd| fd.min(RawFd::MAX as u32) as RawFd);
    if first > last || Thread::current().is_inside() || setup::is_stray_child() {
        return close(first, last);
    }
    for fd in table::within(low, high) {
        // SAFETY: no pointers.
        let close = || unsafe { syscall!(SYS_close, fd) };
        let _ = close_with(fd, &mut { close }, close);
    }
    private::between(first, last, &mut close)
}

/// Frees the number `fd`: by `real` if the kernel alone serves it, and otherwise by `closer`.
pub(super) fn close_with(fd: RawFd, closer: Closer, mut real: impl Real) -> Result<usize> {
    if let Some(Entry::Epoll) = table::entry(fd) {
        Set::remove_descriptor(fd);
    }
    let Some(mut held) = table::lock(fd).and_then(aio::finish_writes) else { return real() };
    let handle = held.handle();
    held.log(Level::Call, format_args!("close({fd})"));
    held.fds.retain(|known| *known != fd);
    held.touch();
    if !held.is_open() {
        // Nothing says whether a relative holds a socket that the kernel alone serves.
        let fate = if held.fds.is_empty() { Fate::StaysWithRelative } else { Fate::StaysWithProgram };
        held.interests.close_descriptor(fd, fate);
        table::clear_socket(fd, handle);
        match held.fds.first().copied() {
            Some(other) => held.use_descriptor(other),
            None => {
                held.use_descriptor(-1);
                end(&mut held);
            }
        }
        drop(held);
        return real();
    }
    let mut lingers = None;
    let fate = if let Some(other) = held.fds.first().copied() {
        held.use_descriptor(other);
        Fate::StaysWithProgram
    } else if held.sleepers.has_call_in(handle) && keep(&mut held) {
        // As in the kernel, a call that is blocked on the socket keeps it open.
        Fate::StaysWithLibrary
    } else {
        let is_last = end(&mut held);
        if held.is_unsettled() && keep(&mut held) {
            lingers = held.tcp.stop_lingering();
        } else if held.is_unsettled() {
            // With no descriptor to spare, the program's own must serve until the stream has settled.
            held.fds.push(fd);
            let Some(settled) = settle(held, None) else { return real() };
            held = settled;
            held.fds.clear();
            held.touch();
        }
        match held.keeper {
            _ if !is_last => Fate::StaysWithRelative,
            Some(_) => Fate::StaysWithLibrary,
            None => Fate::Closes,
        }
    };
    held.interests.close_descriptor(fd, fate);
    if held.tcp.fd == fd {
        held.use_descriptor(-1);
    }
    // Under the lock, no other thread can reach the kernel socket in between, or find the entry on a reused number.
    let result = closer();
    table::clear_socket(fd, handle);
    if lingers.is_some() {
        settle(held, lingers);
    }
    result
}

/// Gives the connection a descriptor of the library's own.
fn keep(held: &mut Held) -> bool {
    let Ok(keeper) = PrivateFd::duplicate(held.tcp.fd) else { return false };
    held.use_descriptor(keeper.get());
    held.keeper = Some(keeper);
    true
}

/// This process is done with the socket. Returns whether it was the last to hold it.
fn end(held: &mut Held) -> bool {
    let (is_last, connection) = (held.drop_holder(), &mut **held);
    connection.abandon_requests(|_| true);
    if !is_last {
        connection.established = false;
        connection.release_share();
    } else if connection.is_open() && connection.is_ours() {
        connection.stream.close(&mut connection.tcp);
    }
    connection.stage = Stage::Closed;
    connection.touch();
    is_last
}

/// Waits until a closed connection needs its socket no more. Gives `None` if it has ended with that.
pub(super) fn settle(mut held: Held, limit: Option<Duration>) -> Option<Held> {
    let (handle, mut waiter) = (held.handle(), Waiter::new(0, Limit(limit)));
    while held.is_unsettled() {
        held = match waiter.pause(held) {
            Ok(held) => held,
            Err(Stop::Signalled) => {
                waiter.restart();
                handle.lock()?
            }
            Err(_) => return handle.lock(),
        };
    }
    Some(held)
}

/// Closes a connection whose last descriptor went while calls were blocked on it, once the last of those returns.
pub(super) fn close_orphan(handle: Handle) {
    let is_orphan = |held: &Held| held.fds.is_empty() && held.stage == Stage::Connected;
    if let Some(mut held) = handle.lock().filter(|held| is_orphan(held) && !held.sleepers.has_call_in(handle)) {
        held.tcp.stop_lingering();
        end(&mut held);
    }
}

/// Takes `fd` out of the table, without touching what the number now stands for.
pub(super) fn forget(fd: RawFd) {
    if let Some(Entry::Epoll) = table::entry(fd) {
        Set::remove_descriptor(fd);
    }
    let Some(mut held) = table::lock(fd) else { return };
    held.fds.retain(|known| *known != fd);
    held.interests.close_descriptor(fd, Fate::Closes);
    table::clear_socket(fd, held.handle());
    let other = held.fds.first().copied();
    held.use_descriptor(other.unwrap_or(-1));
    if other.is_none() {
        end(&mut held);
    }
}

/// How long exit waits for peers that do not answer.
const EXIT_PATIENCE: Duration = Duration::from_secs(30);

/// The thread that is ending the process, or zero. It guards no other memory.
static EXITING: AtomicI32 = AtomicI32::new(0);

/// Closes every connection as the process ends, and waits until all accepted bytes are safe.
pub fn close_at_exit() {
    if Thread::current().is_inside() || driver::is_unused() || setup::is_stray_child() {
        return;
    }
    EXITING.store(thread::id(), Relaxed);
    let handles = driver::all();
    for mut held in handles.iter().copied().filter_map(Handle::lock).filter_map(aio::finish_writes) {
        if held.is_open() {
            end(&mut held);
        } else if held.stage == Stage::Connected {
            held.established &= held.drop_holder();
            held.report();
        }
    }
    // Bytes that only this process has are worth any wait. Those in the kernel outlive it, if the peer is just slow.
    let deadline = Instant::now() + EXIT_PATIENCE;
    for held in handles.into_iter().filter_map(Handle::lock) {
        if let Some(held) = settle(held, Some(deadline.remaining())).filter(|held| held.stream.unsent().0 != 0) {
            settle(held, None);
        }
    }
}

/// A thread that finds its connection closed by exit must see no error, so it waits for the end of the process.
pub(super) fn wait_for_exit() {
    let exiting = EXITING.load(Relaxed);
    while exiting != 0 && exiting != thread::id() && !setup::is_stray_child() {
        lock::wait(&AtomicU32::new(0), 0, None);
    }
}
