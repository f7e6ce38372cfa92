//! The one loop of a call that waits for one connection: try, wait, try again.

use super::sleep::{self, Until};
use super::spin::{Spinner, Step};
use super::{Limit, Patience};
use crate::connection::{Connection, Direction, Handle, Locked, Sources, Waiters, calls};
use crate::stream::{Attempt, Stop, Wait};
use crate::sys::clock::Instant;
use crate::sys::poll::PollEntry;
use crate::sys::thread::Section;
use crate::sys::{Errno, Result};

/// What one try is told, and says beside its outcome.
pub struct Try {
    /// Whether a signal handler has run, or is waiting to.
    pub is_signalled: bool,
    /// The try sets this if it has moved bytes. The next wait then spins afresh.
    pub has_moved: bool,
}

/// What comes between two tries, with the connection unlocked.
enum Pause {
    None,
    Spin(Wait),
    Sleep(Wait, Sources, Until),
    TimedOut,
}

pub struct Waiter {
    handle: Handle,
    patience: Patience<'static>,
    spinner: Spinner,
    /// The direction of a call whose time-out has yet to be checked against the kernel's.
    unchecked: Option<Direction>,
    /// Held while the caller's buffer is lent: no signal handler may run then, and perhaps jump away.
    lending: Option<Section>,
    hold: Option<Hold>,
    /// Whether the call takes the socket over from another process.
    is_use: bool,
}

/// As in the kernel, a call that has slept keeps its socket open. This releases it, also if the thread is cancelled.
struct Hold;

impl Drop for Hold {
    fn drop(&mut self) {
        calls::leave();
    }
}

impl Waiter {
    /// `direction` says which of the socket's time-outs applies, if one does.
    #[inline]
    pub fn new(handle: Handle, direction: Option<Direction>) -> Self {
        let patience = Patience::new(Limit(None), None);
        let spinner = Spinner::default();
        Self { handle, patience, spinner, unchecked: direction, lending: None, hold: None, is_use: true }
    }

    /// After [`Errno::INTR`]: whether SA_RESTART lets the call go on.
    pub fn restart(&mut self) -> bool {
        self.patience.restart()
    }

    /// Starts the time-out again, for a call of many steps. `direction` is as for [`Waiter::new`].
    pub fn renew(&mut self, direction: Option<Direction>) {
        self.patience.correct(Limit(None));
        self.unchecked = direction;
    }

    /// Sleeps on another descriptor than the connection's, until it is ready or the thread is woken.
    pub fn sleep_on(&mut self, entry: PollEntry) -> Result<()> {
        let _ = self.patience.sleep(&mut [entry, PollEntry::UNUSED], Until::Woken);
        if self.patience.is_signalled() { Err(Errno::INTR) } else { Ok(()) }
    }

    /// The short cut for a reader that has found its lane silent. It spends the busy part of its spin on the cheapest
    /// looks, and lets `take` try once when that ends. Gives the lock back if `take` failed, to go on with [`Waiter::run`].
    #[inline]
    pub fn listen(&mut self, mut locked: Locked, take: impl FnOnce(&mut Locked) -> bool) -> Result<Option<Locked>> {
        let mut is_busy = self.spins(&locked);
        while is_busy {
            drop(locked);
            let step = self.spinner.step(None);
            locked = self.handle.lock().ok_or(Errno::BADF)?;
            is_busy = step == Step::Busy && locked.is_silent();
        }
        if !take(&mut locked) {
            return Ok(Some(locked));
        }
        self.spinner.succeed();
        Ok(None)
    }

    /// Repeats `attempt` until it gives a result or an error, and waits in between as it says. The wait itself ends with
    /// EAGAIN at its time-out, EINTR after a signal handler, and EBADF if the connection has ended.
    #[inline]
    pub fn run<T>(
        &mut self,
        mut locked: Locked,
        mut attempt: impl FnMut(&mut Connection, &mut Try) -> Attempt<T>,
    ) -> Result<T> {
        let mut has_bell_rung = false;
        loop {
            if !locked.is_ours() && !self.is_use {
                return Err(Errno::BADF);
            }
            let outcome = locked.claim(|connection| {
                if has_bell_rung {
                    connection.with_waiters(Waiters::note_bell);
                }
                self.try_and_plan(connection, &mut attempt)
            });
            match outcome.unwrap_or(Ok(Err(Errno::BADF))) {
                Err(pause) => has_bell_rung = self.pause(pause)?,
                Ok(result) => {
                    self.spinner.succeed();
                    self.lending = None;
                    return result;
                }
            }
            locked = self.handle.lock().ok_or(Errno::BADF)?;
        }
    }

    /// Makes a try, and gives its result or the pause that follows it. Before a sleep it arms the bell, and tries once more.
    #[inline]
    fn try_and_plan<T>(
        &mut self,
        connection: &mut Connection,
        attempt: &mut impl FnMut(&mut Connection, &mut Try) -> Attempt<T>,
    ) -> Result<Result<T>, Pause> {
        let mut armed = None;
        loop {
            let mut this_try = Try { is_signalled: self.patience.is_signalled(), has_moved: false };
            let wait = match attempt(connection, &mut this_try) {
                Ok(result) => return Ok(Ok(result)),
                Err(Stop::Error(error)) => return Ok(Err(error)),
                Err(Stop::Wait(wait)) => wait,
            };
            if this_try.has_moved {
                self.spinner.succeed();
                armed = None;
            }
            if wait.is_loan() != self.lending.is_some() {
                self.lending = self.lending.is_none().then(Section::enter);
                // The peer has done its part, and what is waited for now takes a time of its own.
                self.spinner.succeed();
            }
            if wait == Wait::Nothing {
                return Err(Pause::None);
            } else if let Some(direction) = self.unchecked {
                self.patience.correct(Limit(connection.io.options.blocking.last_wait_limit(direction)));
            }
            if armed == Some(wait.events()) {
                return Err(self.plan_sleep(connection, wait));
            } else if !matches!(wait, Wait::Change(_)) && self.spins(connection) {
                return Err(Pause::Spin(wait));
            }
            connection.with_waiters(|waiters, socket| waiters.prepare_sleep(socket, wait.events()));
            if wait == Wait::Ready(wait.events()) && connection.io.stream.is_on_tcp() {
                // The sleep is on the kernel socket itself, and so misses nothing.
                return Err(self.plan_sleep(connection, wait));
            }
            armed = Some(wait.events());
        }
    }

    #[inline]
    fn spins(&mut self, connection: &Connection) -> bool {
        let stream = &connection.io.stream;
        if self.spinner.is_new()
            && let Some(expected) = stream.session.expected_wait().or_else(|| stream.expected_wait_in_switch())
        {
            self.spinner.begin(expected);
        }
        self.spinner.is_spinning() && (stream.is_live() || stream.expected_wait_in_switch().is_some())
    }

    #[cold]
    fn plan_sleep(&mut self, connection: &mut Connection, wait: Wait) -> Pause {
        if wait.is_like_tcp() {
            if let Some(direction) = self.unchecked.take() {
                self.patience.correct(Limit(connection.io.options.blocking.wait_limit(connection.io.fd(), direction)));
            }
            if self.patience.has_run_out() {
                return Pause::TimedOut;
            }
            connection.calls.enter(self.handle);
            self.hold.get_or_insert_with(|| Hold);
        }
        let mut sources = connection.with_waiters(|_, socket| socket.begin_sleep(wait.events()));
        let until = match connection.state.needs_stream() {
            _ if sources.is_unserved || (wait == Wait::MoreData && !sources.kernel.fd.is_none()) => Until::Soon,
            true => Until::Woken,
            false if wait.is_like_tcp() => Until::Ready,
            // Nothing wakes a thread for a connection that the kernel alone serves.
            false => Until::Soon,
        };
        if sources.kernel.wanted.is_empty() || wait == Wait::MoreData {
            sources.kernel = PollEntry::UNUSED;
        }
        Pause::Sleep(wait, sources, until)
    }

    /// Returns whether the bell has rung.
    #[inline]
    fn pause(&mut self, pause: Pause) -> Result<bool> {
        let (wait, has_bell_rung) = match pause {
            Pause::None => return Ok(false),
            Pause::TimedOut => return Err(Errno::AGAIN),
            Pause::Spin(wait) => {
                self.spinner.step(if wait.is_like_tcp() { self.patience.deadline() } else { wait.deadline() });
                (wait, false)
            }
            Pause::Sleep(wait, Sources { bell, kernel, .. }, until) => {
                let mut entries = [bell, kernel, PollEntry::UNUSED];
                if wait.is_like_tcp() {
                    // The kernel's EINTR can also come from a handler of glibc's own, which restarts calls.
                    let _ = self.patience.sleep(&mut entries, until);
                } else {
                    sleep::sleep_deaf(&mut entries, until, wait.deadline());
                }
                (wait, !entries[0].found.is_empty())
            }
        };
        if wait.is_like_tcp() && self.patience.is_signalled() { Err(Errno::INTR) } else { Ok(has_bell_rung) }
    }
}

/// Waits until `look` gives something, after any change of the connection. Gives `None` at the deadline, and if the
/// connection has ended.
pub fn wait_until<T>(
    locked: Locked,
    deadline: Option<Instant>,
    mut look: impl FnMut(&mut Connection) -> Option<T>,
) -> Option<T> {
    let attempt = |connection: &mut Connection, _: &mut Try| match look(connection) {
        None if deadline.is_none_or(|deadline| Instant::now() < deadline) => Err(Wait::Change(deadline).into()),
        found => Ok(found),
    };
    Waiter::new(locked.handle(), None).run(locked, attempt).ok().flatten()
}

/// Waits as `look` says, until it gives nothing. That is no use of the socket, so it ends if another process may have that.
pub fn watch(locked: Locked, mut look: impl FnMut(&mut Connection) -> Option<Wait>) {
    let attempt = |connection: &mut Connection, _: &mut Try| look(connection).map_or(Ok(()), |wait| Err(wait.into()));
    let _ = Waiter { is_use: false, ..Waiter::new(locked.handle(), None) }.run(locked, attempt);
}
