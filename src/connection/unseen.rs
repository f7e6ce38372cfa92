//! A thread that waits on the kernel socket by a raw system call would never hear of bytes on a lane.
//!
//! So the background thread looks now and then whether bytes lie unread. If they stay so, it asks the kernel who is
//! waiting. A program that is only busy keeps its lane.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Connection;
use super::epoll::Cookie;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::waiters::Waiter;

/// The first pause between two looks. Most such programs show themselves at once, so the pauses then grow with the
/// lane's age, up to the period of the idle check. Looks fall on multiples of their pause, to share wake-ups.
const FIRST_PAUSE: Duration = Duration::from_millis(125);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct UnreadCheck {
    pub next: Instant,
    pause: Duration,
    /// What the program had received when the last look found bytes unread.
    found_at: Option<u64>,
}

impl UnreadCheck {
    pub fn new(now: Instant) -> Self {
        Self { next: (now + FIRST_PAUSE / 2).round_up(FIRST_PAUSE), pause: FIRST_PAUSE, found_at: None }
    }

    pub fn has_found_bytes(&self) -> bool {
        self.found_at.is_some()
    }
}

impl Connection {
    /// Returns whether bytes have lain unread since the last look.
    pub(super) fn check_unread(&mut self, now: Instant) -> bool {
        if self.idleness.as_ref().is_none_or(|idleness| now < idleness.unread.next) {
            return false;
        }
        let has_unread = self.stream.unread(&mut self.tcp).in_library != 0;
        let found_at = has_unread.then(|| self.stream.counts().1.total());
        let Some(check) = self.idleness.as_mut().map(|idleness| &mut idleness.unread) else { return false };
        let earlier = std::mem::replace(&mut check.found_at, found_at);
        check.pause = (check.pause * 2).min(LONGEST_PAUSE);
        let pause = if has_unread && earlier.is_none() { FIRST_PAUSE } else { check.pause };
        check.next = (now + FIRST_PAUSE / 2).round_up(pause);
        has_unread && earlier == found_at
    }

    /// Goes to TCP for good if one of these waiters is waiting for the socket. The library's own waits leave the
    /// socket out while it is on a lane, or have it under a cookie.
    pub fn serve_unseen(&mut self, waiters: &BTreeMap<Fd, Vec<Waiter>>) {
        let is_unseen = |waiter: &&Waiter| !matches!(waiter, Waiter::Poller { data: Some(data) } if Cookie::decode(*data).is_some());
        let ours = waiters.iter().filter(|(fd, _)| self.has_descriptor(**fd));
        let unseen: Vec<_> = ours.flat_map(|(_, waiters)| waiters).filter(is_unseen).copied().collect();
        if !unseen.is_empty() && self.is_managed() && self.is_ours() {
            self.stream.leave_to_unseen(&mut self.tcp, unseen.contains(&Waiter::Reader));
        }
    }
}
