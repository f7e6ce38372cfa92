//! All that poll, select and epoll know of a socket. Another kind of socket joins them by implementing [`Pollable`], and
//! by keeping its [`super::Waiters`].

use std::time::Duration;

use crate::stream::Edges;
use crate::sys::fd::Fd;
use crate::sys::poll::{Events, PollEntry};

/// Who says what is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The kernel, until the socket is connected.
    Unconnected,
    /// The kernel, for good.
    KernelOnly,
    /// The kernel, for as long as the revision stays.
    OnTcp,
    /// The library, with the kernel's help for the [`Route::delegated`] events.
    Changing,
    /// The library. A waiter may spin.
    OnLane,
    /// Nobody: the program has closed the socket, and the library has yet to.
    Closing,
}

impl Mode {
    /// Whether the library has a say, or may get one at any moment.
    #[inline]
    pub fn is_managed(self) -> bool {
        matches!(self, Self::OnTcp | Self::Changing | Self::OnLane)
    }

    #[inline]
    pub fn is_judged_by_library(self) -> bool {
        matches!(self, Self::Changing | Self::OnLane)
    }
}

/// Where a socket's events come from now.
#[derive(Clone, Copy)]
pub struct Route {
    pub mode: Mode,
    /// The events for which the kernel socket speaks.
    pub delegated: Events,
    /// The bell, with a number that tells it from an earlier one that had the same descriptor.
    pub bell: Option<(u32, Fd)>,
    /// Whether a call is in the kernel by itself, and has yet to say whether it was refused.
    pub has_direct_calls: bool,
    /// Whether the background thread can watch the kernel socket in an epoll set's place.
    pub can_be_watched: bool,
}

/// What a thread sleeps on, beside its waker. Either entry may be unused.
#[derive(Clone, Copy)]
pub struct Sources {
    pub bell: PollEntry,
    pub kernel: PollEntry,
    /// Whether the socket lacks the background thread, so that the sleeper must look again soon.
    pub is_unserved: bool,
}

pub trait Pollable {
    fn mode(&self) -> Mode;
    fn route(&self) -> Route;
    /// Changes whenever the route does, or the readiness for any cause that rings no bell.
    fn revision(&mut self) -> u32;

    /// The program is about to wait for the socket.
    fn engage(&mut self);
    /// The events among `wanted` that the program would see now, with an error or a hang-up.
    fn poll(&mut self, wanted: Events) -> Events;
    /// The counts behind edge triggers, as of the last poll.
    fn edges(&mut self) -> Edges;
    /// The program has found the socket full, so an edge-triggered waiter is owed an event.
    fn note_refusal(&mut self);
    /// How much longer than in memory a quick answer will take, or `None` if spinning would not pay.
    fn expected_wait(&self) -> Option<Duration>;

    /// Asks for one ring of the bell when any of `wanted` may have come about. If the caller cannot be woken for other
    /// changes, the socket avoids them where it can.
    fn arm(&mut self, wanted: Events, can_be_woken: bool);
    /// The last step before a sleep for `events`.
    fn begin_sleep(&mut self, events: Events) -> Sources;
    /// Makes the bell unreadable again, and takes in its news.
    fn answer_bell(&mut self);
}
