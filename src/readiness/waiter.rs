//! The wait of a call that blocks on one connection.

use super::sleep::Until;
use super::spin::{Spinner, Step};
use super::{Limit, Patience};
use crate::driver::{Direction, Handle, Held, waker};
use crate::sys::poll;

/// Why a wait has ended without its event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    TimedOut,
    /// A signal handler has run, or is waiting to.
    Signalled,
    /// The connection has ended.
    Gone,
}

/// The caller tries its work, calls [`Waiter::pause`] if that would block, and repeats.
pub struct Waiter {
    events: i16,
    patience: Patience<'static>,
    spinner: Spinner,
    /// Whether the bell was armed before the caller's last try.
    is_armed: bool,
    /// Whether this is the program's own blocking call, which can be cancelled and keeps its socket open.
    is_call: bool,
    /// The direction of a call whose time-out has yet to be checked against the kernel's.
    unchecked: Option<Direction>,
    /// Whether the kernel socket's readiness says nothing, since the caller leaves bytes in it.
    pub peeks: bool,
    has_slept: bool,
}

impl Waiter {
    /// For the program's blocking call. `limit` is a guess, which serves until the first sleep.
    #[inline]
    pub fn for_call(direction: Direction, limit: Limit) -> Self {
        let events = if direction == Direction::Send { libc::POLLOUT } else { libc::POLLIN };
        Self { is_call: true, unchecked: Some(direction), ..Self::new(events, limit) }
    }

    /// For a wait of the library's own.
    #[inline]
    pub fn new(events: i16, limit: Limit) -> Self {
        Self {
            events,
            patience: Patience::new(limit, None),
            spinner: Spinner::default(),
            is_armed: false,
            is_call: false,
            unchecked: None,
            peeks: false,
            has_slept: false,
        }
    }

    /// The last try moved some bytes, so the next wait starts afresh.
    #[inline]
    pub fn note_progress(&mut self) {
        (self.spinner, self.is_armed) = (Spinner::default(), false);
    }

    pub fn is_signalled(&self) -> bool {
        self.patience.is_signalled()
    }

    pub fn has_slept(&self) -> bool {
        self.has_slept
    }

    /// After [`Stop::Signalled`]: whether SA_RESTART lets the call go on.
    pub fn restart(&mut self) -> bool {
        self.patience.restart()
    }

    /// Returns when another try is worth making. The connection is locked, and may have changed owner.
    #[inline]
    pub fn pause(&mut self, mut held: Held) -> Result<Held, Stop> {
        let handle = held.handle();
        if self.is_armed {
            return self.sleep(held);
        }
        if self.events != 0 && !self.spinner.is_over() && held.stream.is_worth_spinning() {
            drop(held);
            let step = self.spinner.step(self.patience.deadline());
            if self.patience.is_signalled() {
                return Err(Stop::Signalled);
            }
            held = handle.lock().ok_or(Stop::Gone)?;
            if step != Step::Over || !held.is_ours() {
                return Ok(held);
            }
        }
        held.prepare_sleep(self.events);
        self.is_armed = true;
        Ok(held)
    }

    #[cold]
    fn sleep(&mut self, mut held: Held) -> Result<Held, Stop> {
        self.is_armed = false;
        if let Some(direction) = self.unchecked.take() {
            self.patience.correct(Limit(held.wait_limit(direction)));
        }
        if self.patience.has_run_out() {
            return Err(Stop::TimedOut);
        }
        let (handle, is_unserved, [bell, mut tcp]) = (held.handle(), held.serve_itself(), held.sources(self.events));
        let until = match held.is_direct() {
            _ if is_unserved || (self.peeks && tcp.fd >= 0) => Until::Soon,
            true => Until::Ready,
            false => Until::Woken,
        };
        if tcp.events == 0 || self.peeks {
            tcp.fd = -1;
        }
        if self.is_call {
            self.has_slept = true;
            waker::enter_call(handle);
        }
        drop(held);
        let mut entries = [bell, tcp, poll::entry(-1, 0)];
        // The kernel's EINTR can also come from a handler of glibc's own, which restarts calls.
        let _ = self.patience.sleep(&mut entries, until, self.is_call);
        if self.patience.is_signalled() {
            return Err(Stop::Signalled);
        }
        let mut held = handle.lock().ok_or(Stop::Gone)?;
        held.bell_has_rung |= entries[0].revents != 0;
        // An epoll set gets no new edge from a bell that is still readable.
        if held.bell_has_rung && !held.interests.is_empty() {
            held.answer_bell();
        }
        Ok(held)
    }
}

pub(super) fn answer_bell(handle: Handle) {
    if let Some(mut held) = handle.lock() {
        held.answer_bell();
    }
}
