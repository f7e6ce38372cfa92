//! Which process uses an epoll set that a fork has shared.
//!
//! A lane's events exist only in its own process. So a set that two processes use holds no lanes.

#![allow(unsafe_code, reason = "the word lies in shared memory")]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::connection::mailbox::Mailbox;
use crate::sys::memory::Mapping;

const UNUSED: u64 = 0;
const CONTESTED: u64 = u64::MAX;

/// The mailbox of the one process that has used the set since its first fork. It guards no other memory.
pub(super) struct User(Mapping);

impl User {
    pub fn new() -> Option<Self> {
        // Parent and child must agree on their family's number.
        Mailbox::own();
        Mapping::inherited(size_of::<u64>()).ok().map(Self)
    }

    fn word(&self) -> &AtomicU64 {
        // SAFETY: the mapping is aligned, and is used for nothing else.
        unsafe { AtomicU64::from_ptr(self.0.at(0).cast()) }
    }

    pub fn is_contested(&self) -> bool {
        self.word().load(Relaxed) == CONTESTED
    }

    /// This process waits on the set, or puts a lane in it. If it is the second to, both are told to take theirs out.
    pub fn enter(&self) {
        let own = Mailbox::own();
        let next =
            |user| (user != own.0 && user != CONTESTED).then_some(if user == UNUSED { own.0 } else { CONTESTED });
        if let Ok(first @ 1..) = self.word().fetch_update(Relaxed, Relaxed, next) {
            [Mailbox(first), own].into_iter().for_each(Mailbox::tell_of_shared_set);
        }
    }
}
