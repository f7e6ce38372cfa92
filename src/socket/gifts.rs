//! Sockets that go to another program: over an exec, or by SCM_RIGHTS.

use super::backlog::finish_writes;
use super::escape;
use crate::connection::epoll::Set;
use crate::connection::{self, Connection, Handle, table};
use crate::connection::{Note, Way};
use crate::readiness::watch;
use crate::setup;
use crate::stream::{Successor, Wait};
use crate::sys::fd::{self, Fd};
use crate::wire::Reason;

/// The connections that one call gives away.
pub struct Gifts {
    way: Way,
    with_ticket: Vec<Handle>,
}

impl Gifts {
    pub fn new(way: Way) -> Self {
        Self { way, with_ticket: Vec::new() }
    }

    /// Gives those away that another program is about to inherit.
    pub fn of_inherited(way: Way) -> Self {
        let mut gifts = Self::new(way);
        // This takes no connection's lock, so a forked child that passes none on need not reset them.
        if connection::is_unused() || setup::stands_aside() || !table::sockets().any(fd::survives_exec) {
            return gifts;
        }
        // All start together, so that the waits overlap.
        each_inherited(|handle| {
            handle.update(|connection| {
                if connection.state.is_managed() && !connection.is_ours() {
                    connection.try_wake(Note::Lane);
                } else if connection.state.is_managed() && connection.io.stream.is_live() && connection.check_socket() {
                    connection.io.try_release(Successor::Other, way.reason());
                    connection.ownership.departure_wait(&connection.io.stream);
                }
            });
        });
        each_inherited(|handle| gifts.add(handle));
        gifts
    }

    pub fn has(&self, handle: Handle) -> bool {
        self.with_ticket.contains(&handle)
    }

    /// Takes the socket off any lane. That is no use of it, and takes nothing from a holder that has bytes to read.
    pub fn add(&mut self, handle: Handle) {
        // After an exec, nothing is left to keep the bytes of a peer that dies before it has resent them.
        let stays = self.way != Way::Exec;
        let mut is_done = false;
        while !is_done && let Some(locked) = handle.lock().and_then(finish_writes).and_then(|it| it.wake(Note::Lane)) {
            watch(locked, |connection| {
                if !(connection.check_socket() && connection.state.is_managed()) {
                    connection.veto(self.way.reason());
                } else if !connection.io.try_release(Successor::Other, self.way.reason())
                    && let Some(wait) = if stays {
                        connection.ownership.departure_wait(&connection.io.stream)
                    } else {
                        Some(Wait::Change(None))
                    }
                {
                    return Some(wait);
                } else if connection.give(self.way) {
                    self.with_ticket.push(handle);
                }
                is_done = true;
                None
            });
        }
    }

    pub(super) fn add_descriptor(&mut self, fd: Fd) {
        if let Some(handle) = table::handle(fd).filter(|_| !setup::stands_aside()) {
            self.add(handle);
        }
    }

    /// The call has failed.
    pub fn take_back(&mut self) {
        self.with_ticket.drain(..).for_each(|handle| {
            _ = handle.update(|connection| connection.ownership.take_back_ticket(&connection.io, self.way))
        });
    }
}

/// Lets those connections escape that a child with this process's memory is about to inherit.
pub fn escape_inherited() {
    each_inherited(|handle| escape::release(handle, Successor::Other, Reason::Exec, Connection::escape));
}

fn each_inherited(mut release: impl FnMut(Handle)) {
    if connection::is_unused() || setup::stands_aside() {
        return;
    }
    for handle in connection::all() {
        if handle.lock().is_some_and(|locked| {
            (locked.state.is_managed() || locked.state.is_fresh()) && locked.descriptors.survives_exec()
        }) {
            release(handle);
        }
        if let Some(locked) =
            handle.lock().filter(|locked| locked.waiters.is_in_any_set() && locked.descriptors.survives_exec())
        {
            locked.update(|connection| {
                connection.with_waiters(|waiters, socket| waiters.memberships.leave(socket.mode(), Set::survives_exec))
            });
        }
    }
}
