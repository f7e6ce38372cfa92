//! Which process uses an epoll set that a fork has shared.
//!
//! A lane's events exist only in its own process. So a set that two processes use holds no lanes.

#![allow(unsafe_code, reason = "the record lies in shared memory")]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::connection::mailbox::Mailbox;
use crate::sys::memory::Mapping;

const UNUSED: u64 = 0;
const CONTESTED: u64 = u64::MAX;

/// Neither guards other memory.
#[repr(C)]
struct Record {
    /// The mailbox of the one process that has used the set since its first fork.
    user: AtomicU64,
    has_had_cookies: AtomicBool,
}

pub(super) struct Sharing(Mapping);

impl Sharing {
    pub fn new() -> Option<Self> {
        Mapping::inherited(size_of::<Record>()).ok().map(Self)
    }

    fn record(&self) -> &Record {
        // SAFETY: the record is all atomics. The mapping is aligned, and is used for nothing else.
        unsafe { &*self.0.at(0).cast() }
    }

    pub fn note_cookies(&self) {
        self.record().has_had_cookies.store(true, Relaxed);
    }

    /// Whether any process has put one in the set.
    pub fn has_had_cookies(&self) -> bool {
        self.record().has_had_cookies.load(Relaxed)
    }

    pub fn is_contested(&self) -> bool {
        self.record().user.load(Relaxed) == CONTESTED
    }

    /// This process waits on the set, or puts a lane in it. If it is the second to, both are told to take theirs out.
    pub fn enter(&self) {
        let own = Mailbox::own();
        let next =
            |user| (user != own.0 && user != CONTESTED).then_some(if user == UNUSED { own.0 } else { CONTESTED });
        if let Ok(first @ 1..) = self.record().user.fetch_update(Relaxed, Relaxed, next) {
            [Mailbox(first), own].into_iter().for_each(Mailbox::tell_of_shared_set);
        }
    }
}
