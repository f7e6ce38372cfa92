//! Sockets that go to another program: over an exec, or by SCM_RIGHTS.

use super::escape;
use crate::connection::epoll::Set;
use crate::connection::moved::Way;
use crate::connection::{self, Connection, Handle, table};
use crate::setup;
use crate::sys::fd::Fd;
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
        each_inherited(|handle| gifts.add(handle));
        gifts
    }

    pub fn has(&self, handle: Handle) -> bool {
        self.with_ticket.contains(&handle)
    }

    pub fn add(&mut self, handle: Handle) {
        escape::release(handle, self.way.reason(), |connection, handover, _| {
            if connection.give(handover, self.way) {
                self.with_ticket.push(handle);
            }
        });
    }

    pub(super) fn add_descriptor(&mut self, fd: Fd) {
        table::handle(fd).filter(|_| !setup::stands_aside()).into_iter().for_each(|handle| self.add(handle));
    }

    /// The call has failed.
    pub fn take_back(&mut self) {
        self.with_ticket
            .drain(..)
            .for_each(|handle| _ = handle.update(|connection| connection.take_back_ticket(self.way)));
    }
}

/// Lets those connections escape that a child with this process's memory is about to inherit.
pub fn escape_inherited() {
    each_inherited(|handle| escape::release(handle, Reason::Exec, Connection::escape));
}

fn each_inherited(mut release: impl FnMut(Handle)) {
    if connection::is_unused() || setup::stands_aside() {
        return;
    }
    for handle in connection::all() {
        if handle.lock().is_some_and(|locked| (locked.is_managed() || locked.is_fresh()) && locked.survives_exec()) {
            release(handle);
        }
        if let Some(locked) = handle.lock().filter(|locked| locked.is_in_any_set() && locked.survives_exec()) {
            locked.update(|connection| connection.leave_sets(Set::survives_exec));
        }
    }
}
