//! The background thread. It serves rendezvous, hand-back and timers, so that none of them waits for the program.
//!
//! It starts when a connection first needs it, blocks all signals, and is never on the data path.
//!
//! No thread is started inside a signal handler, since `pthread_create` calls the program's allocator. A connection
//! that would need that stays on TCP. All of the library's threads are stopped around changes of credentials,
//! `unshare`, `setns` and exec, and for good at a seccomp filter.

mod backoff;
#[cfg(feature = "churn")]
mod churn;
mod inspect;
mod searches;
mod setup_thread;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use inspect::Inspectors;
use searches::{SearchRequest, Searches, Watcher};
use setup_thread::SetupThread;

use crate::config::LaneChoice;
use crate::connection::agenda::{self, AGENDA, Poller, Timer, Topic, Worker};
use crate::connection::{self, Budget, Handle};
use crate::durations;
use crate::lane::shm::spare;
use crate::sys::clock::{self, Instant};
use crate::sys::epoll::{EpollEvent, EpollFlags};
use crate::sys::fd::Fd;
use crate::sys::rate::{Bucket, Throttle};
use crate::sys::thread::Section;
use crate::sys::{own_thread, private, process};
use crate::wire::Reason;
use crate::{setup, transport};

/// Set while the program waits for the set-up thread to start. It guards no other memory.
static IS_SETUP_THREAD_WANTED: AtomicBool = AtomicBool::new(false);

/// Lets connections start the thread.
pub fn install() {
    agenda::set_worker(&(serve as Worker));
}

/// The main thread is leaving by pthread_exit. From here on, ours must not keep the process alive.
pub fn note_main_exit() {
    let _section = Section::enter();
    AGENDA.lock().set_main_has_exited(true);
}

/// Starts the threads that lanes need, since the program is about to forbid itself new ones.
pub fn start_threads() {
    let _section = Section::enter();
    let deadline = Instant::now() + durations::THREAD_WAIT;
    IS_SETUP_THREAD_WANTED.store(setup::get().settings.lane != LaneChoice::Shm, Relaxed);
    while setup::vetoed().is_none()
        && AGENDA.lock().summon()
        && IS_SETUP_THREAD_WANTED.load(Relaxed)
        && Instant::now() < deadline
    {
        clock::sleep(durations::THREAD_PAUSE);
    }
}

struct Service<'a> {
    poller: &'a Arc<Poller>,
    searches: Searches,
    folder_searches: Searches,
    setup_thread: Option<SetupThread>,
    inspectors: Inspectors,
    limiter: SearchLimiter,
    /// Most connections end before their first timer. The thread sleeps until the latest of those, so that the next
    /// connections find it about to wake anyway.
    latest_ended: Option<Instant>,
    /// `sidelane drain` cannot always call, as from another network namespace.
    looks_at_mark: Throttle,
}

/// The work for one turn of the loop.
struct Turn {
    due: Vec<Timer>,
    seekers: Vec<Handle>,
    /// How long to wait for events first.
    limit: Option<Duration>,
    main_has_exited: bool,
}

fn serve(poller: &Arc<Poller>) {
    let mut service = Service {
        poller,
        searches: Searches::default(),
        folder_searches: Searches::default(),
        setup_thread: None,
        inspectors: Inspectors::default(),
        limiter: SearchLimiter::default(),
        latest_ended: None,
        looks_at_mark: Throttle::new(),
    };
    let mut events = [EpollEvent::UNUSED; 64];
    #[cfg(feature = "churn")]
    let mut churn = churn::Churn::new();
    loop {
        service.looks_at_mark.run(durations::DRAIN_MARK_INTERVAL, 0, inspect::heed_drain_mark);
        let own_deadline = Instant::earliest([service.searches.next_retry(), service.folder_searches.next_retry()]);
        #[cfg(feature = "churn")]
        let own_deadline = Instant::earliest([own_deadline, churn.step()]);
        let Some(turn) = service.plan(own_deadline) else { return service.stop_setup_thread() };
        // The main thread's zombie still counts.
        if turn.main_has_exited && own_thread::program_threads() == Some(1) {
            service.stop_setup_thread();
            return exit_as_last_thread(poller);
        }
        if IS_SETUP_THREAD_WANTED.load(Relaxed) {
            service.start_setup_thread();
            IS_SETUP_THREAD_WANTED.store(false, Relaxed);
        }
        let count = poller.wait(&mut events, turn.limit);
        AGENDA.lock().set_asleep_until(None);
        events[..count].iter().for_each(|&event| service.handle_event(event));
        service.handle_timers(turn.due);
        turn.seekers.into_iter().for_each(|handle| service.update_search(handle));
        service.searches.retry_due(&(&**poller, Topic::Rendezvous));
        service.folder_searches.retry_due(&(&**poller, Topic::Folder));
        spare::expire(Instant::now());
        transport::tidy();
    }
}

impl Watcher for (&Poller, Topic) {
    fn watch(&self, fd: Fd, index: u32) -> crate::sys::Result<()> {
        self.0.watch(fd, EpollFlags::IN, self.1, index)
    }

    fn unwatch(&self, fd: Fd) {
        self.0.unwatch(fd);
    }
}

impl Service<'_> {
    fn update_search(&mut self, handle: Handle) {
        let request = SearchRequest::of(handle);
        let is_slow = request.is_some_and(|request| request.is_slow());
        self.folder_searches.update(
            &(&**self.poller, Topic::Folder),
            handle,
            request.and_then(SearchRequest::in_folder),
        );
        self.searches.update(&(&**self.poller, Topic::Rendezvous), handle, request.filter(|_| !is_slow));
        if is_slow {
            self.start_setup_thread();
        }
        match &self.setup_thread {
            Some(setup_thread) if is_slow || request.is_none() => setup_thread.note_seeker(handle, request),
            None if is_slow => {
                _ = handle.update(|connection| connection.handle_search_result(Err(Reason::NoResources)))
            }
            _ => {}
        }
    }

    fn start_setup_thread(&mut self) {
        self.setup_thread = self.setup_thread.take().or_else(|| SetupThread::start().ok());
    }

    fn stop_setup_thread(&mut self) {
        if let Some(thread) = self.setup_thread.take() {
            thread.stop();
        }
    }

    /// Takes the next work off the agenda. Gives `None` once the thread has been told to stop.
    fn plan(&mut self, own_deadline: Option<Instant>) -> Option<Turn> {
        let now = Instant::now();
        let mut agenda = AGENDA.lock();
        agenda.poller().filter(|poller| Arc::ptr_eq(poller, self.poller))?;
        let mut due = Vec::new();
        while let Some(timer) = agenda.pop_timer(now) {
            if timer.handle.is_current() {
                due.push(timer);
            } else if timer.time <= now + setup::get().settings.switch_age {
                self.latest_ended = self.latest_ended.max(Some(timer.time));
            }
        }
        let seekers = agenda.take_seekers();
        let main_has_exited = agenda.main_has_exited();
        let deadlines = [
            (!due.is_empty() || !seekers.is_empty()).then_some(now),
            agenda.next_timer(),
            self.latest_ended.filter(|&time| time > now),
            own_deadline,
            spare::next_expiry(),
            main_has_exited.then(|| now + durations::LAST_THREAD_CHECK),
        ];
        let next = Instant::earliest(deadlines);
        agenda.set_asleep_until(Some(next.unwrap_or(Instant(u64::MAX))).filter(|&next| next > now));
        Some(Turn { due, seekers, limit: next.map(|next| next.since(now)), main_has_exited })
    }

    fn handle_timers(&mut self, due: Vec<Timer>) {
        self.limiter.is_tight = None;
        self.limiter.connections = connection::count();
        for timer in due {
            timer.handle.update(|connection| connection.handle_timer(timer.time, &mut self.limiter));
        }
    }

    fn handle_event(&mut self, event: EpollEvent) {
        match Topic::of(event) {
            (Topic::Wake, _) => self.poller.clear_wake(),
            (Topic::Mailbox, _) if self.poller.take_mail() => connection::update_all(|connection| {
                if connection.waiters.memberships.has_shared_set() {
                    connection.hand_back(Reason::Shared);
                }
            }),
            (Topic::Mailbox, _) => {}
            (Topic::Inspection, index) => self.inspectors.step(self.poller, index),
            (topic @ Topic::Rendezvous, index) => self.searches.step(&(&**self.poller, topic), index),
            (topic @ Topic::Folder, index) => self.folder_searches.step(&(&**self.poller, topic), index),
            (topic @ (Topic::Stream | Topic::Bell | Topic::HangUp | Topic::Alarm), index) => {
                Handle::at(index).and_then(|handle| handle.update(|connection| connection.handle_event(topic)));
            }
        }
    }
}

#[derive(Default)]
struct SearchLimiter {
    /// Found out once for each batch of timers.
    is_tight: Option<bool>,
    connections: usize,
    searches: Bucket,
}

impl Budget for SearchLimiter {
    fn are_descriptors_tight(&mut self) -> bool {
        *self.is_tight.get_or_insert_with(|| private::count_below_limit() as u64 > process::descriptor_limit() / 8)
    }

    /// A lane costs several times what a connect does, so a burst of those must not bring one of searches.
    fn try_acquire_search(&mut self, now: Instant) -> bool {
        const BURST: u32 = 32;
        /// A process with fewer connections has no limit.
        const MANY: usize = 256;
        if self.connections < MANY {
            return true;
        }
        let is_allowed = !self.searches.is_empty(durations::AGED_SEARCH_INTERVAL * BURST, now);
        if is_allowed {
            self.searches.take(durations::AGED_SEARCH_INTERVAL, durations::AGED_SEARCH_INTERVAL * (BURST + 1), now);
        }
        is_allowed
    }
}

/// glibc calls `exit(0)` when the last thread ends. Exit needs this thread's work, so another takes its place.
fn exit_as_last_thread(poller: &Arc<Poller>) {
    AGENDA.lock().set_main_has_exited(false);
    if own_thread::exit_on_new_thread() {
        serve(poller);
    }
}
