//! The background thread. It serves rendezvous, hand-back and timers, so that none of them waits for the program.
//!
//! It starts when a connection first needs it, blocks all signals, and is never on the data path.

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
use crate::connection::{self, Connection, Handle, Means};
use crate::sys::clock::{self, Instant};
use crate::sys::epoll::{EpollEvent, EpollFlags};
use crate::sys::fd::Fd;
use crate::sys::thread::Section;
use crate::sys::{own_thread, private, process};
use crate::wire::Reason;
use crate::{setup, transport};

/// How often the thread looks whether it is the last, once the main thread is gone.
const LAST_THREAD_CHECK: Duration = Duration::from_millis(50);

/// Set while the program waits for the workshop to be opened. It guards no other memory.
static IS_WORKSHOP_WANTED: AtomicBool = AtomicBool::new(false);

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
    let (_section, deadline) = (Section::enter(), Instant::now() + Duration::from_millis(100));
    IS_WORKSHOP_WANTED.store(setup::get().settings.lane != LaneChoice::Shm, Relaxed);
    while setup::vetoed().is_none()
        && AGENDA.lock().summon()
        && IS_WORKSHOP_WANTED.load(Relaxed)
        && Instant::now() < deadline
    {
        clock::sleep(Duration::from_micros(200));
    }
}

struct Service<'a> {
    poller: &'a Arc<Poller>,
    searches: Searches,
    folder_searches: Searches,
    workshop: Option<SetupThread>,
    inspectors: Inspectors,
    thrift: Thrift,
    /// Most connections end before their first timer. The thread sleeps until the latest of those, so that the next
    /// connections find it about to wake anyway.
    latest_ended: Option<Instant>,
    /// `sidelane drain` cannot always call, as from another network namespace.
    next_look_at_mark: Instant,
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
        workshop: None,
        inspectors: Inspectors::default(),
        thrift: Thrift::default(),
        latest_ended: None,
        next_look_at_mark: Instant::default(),
    };
    let mut events = [EpollEvent::UNUSED; 64];
    #[cfg(feature = "churn")]
    let mut churn = churn::Churn::new();
    loop {
        if Instant::now() >= service.next_look_at_mark {
            service.next_look_at_mark = Instant::now() + Duration::from_secs(1);
            inspect::heed_drain_mark();
        }
        let own_deadline = Instant::earliest([service.searches.next_retry(), service.folder_searches.next_retry()]);
        #[cfg(feature = "churn")]
        let own_deadline = Instant::earliest([own_deadline, churn.step()]);
        let Some(turn) = service.plan(own_deadline) else { return service.close_workshop() };
        // The main thread's zombie still counts.
        if turn.main_has_exited && own_thread::program_threads() == Some(1) {
            service.close_workshop();
            return exit_as_last_thread(poller);
        }
        if IS_WORKSHOP_WANTED.load(Relaxed) {
            service.open_workshop();
            IS_WORKSHOP_WANTED.store(false, Relaxed);
        }
        let count = poller.wait(&mut events, turn.limit);
        AGENDA.lock().set_asleep_until(None);
        events[..count].iter().for_each(|&event| service.handle_event(event));
        service.handle_timers(turn.due);
        turn.seekers.into_iter().for_each(|handle| service.update_search(handle));
        service.searches.retry_due(&(&**poller, Topic::Rendezvous));
        service.folder_searches.retry_due(&(&**poller, Topic::Folder));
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
        let wish = SearchRequest::of(handle);
        let is_slow = wish.is_some_and(|wish| wish.is_slow());
        self.folder_searches.update(&(&**self.poller, Topic::Folder), handle, wish.and_then(SearchRequest::in_folder));
        self.searches.update(&(&**self.poller, Topic::Rendezvous), handle, wish.filter(|_| !is_slow));
        if is_slow {
            self.open_workshop();
        }
        match &self.workshop {
            Some(workshop) if is_slow || wish.is_none() => workshop.note_seeker(handle, wish),
            None if is_slow => {
                _ = handle.update(|connection| connection.handle_search_result(Err(Reason::NoResources)))
            }
            _ => {}
        }
    }

    fn open_workshop(&mut self) {
        self.workshop = self.workshop.take().or_else(|| SetupThread::start().ok());
    }

    fn close_workshop(&mut self) {
        self.workshop.take().into_iter().for_each(SetupThread::stop);
    }

    /// Takes the next work off the agenda. Gives `None` once the thread has been told to stop.
    fn plan(&mut self, own_deadline: Option<Instant>) -> Option<Turn> {
        let (now, mut agenda) = (Instant::now(), AGENDA.lock());
        agenda.poller().filter(|poller| Arc::ptr_eq(poller, self.poller))?;
        let mut due = Vec::new();
        while let Some(timer) = agenda.pop_timer(now) {
            if timer.handle.is_current() {
                due.push(timer);
            } else if timer.time <= now + setup::get().settings.switch_age {
                self.latest_ended = self.latest_ended.max(Some(timer.time));
            }
        }
        let (seekers, main_has_exited) = (agenda.take_seekers(), agenda.main_has_exited());
        let deadlines = [
            (!due.is_empty() || !seekers.is_empty()).then_some(now),
            agenda.next_timer(),
            self.latest_ended.filter(|&time| time > now),
            own_deadline,
            main_has_exited.then(|| now + LAST_THREAD_CHECK),
        ];
        let next = Instant::earliest(deadlines);
        agenda.set_asleep_until(Some(next.unwrap_or(Instant(u64::MAX))).filter(|&next| next > now));
        Some(Turn { due, seekers, limit: next.map(|next| next.since(now)), main_has_exited })
    }

    fn handle_timers(&mut self, due: Vec<Timer>) {
        self.thrift.is_tight = None;
        self.thrift.connections = connection::count();
        for timer in due {
            timer.handle.update(|connection| connection.handle_timer(timer.time, &mut self.thrift));
        }
    }

    fn handle_event(&mut self, event: EpollEvent) {
        match Topic::of(event) {
            (Topic::Wake, _) => self.poller.clear_wake(),
            (Topic::Mailbox, _) if self.poller.take_mail() => connection::update_all(Connection::leave_shared_sets),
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
struct Thrift {
    /// Found out once for each batch of timers.
    is_tight: Option<bool>,
    connections: usize,
    /// Until when the searches so far would have lasted, one interval after another.
    paid_until: Instant,
}

impl Means for Thrift {
    fn are_descriptors_tight(&mut self) -> bool {
        *self.is_tight.get_or_insert_with(|| private::count_below_limit() as u64 > process::descriptor_limit() / 8)
    }

    /// A lane costs several times what a connect does, so a burst of those must not bring one of searches.
    fn spend_on_search(&mut self, now: Instant) -> bool {
        const INTERVAL: Duration = Duration::from_millis(8);
        const BURST: u32 = 32;
        const CROWD: usize = 256;
        if self.connections < CROWD {
            return true;
        }
        let can_spend = self.paid_until <= now + INTERVAL * BURST;
        if can_spend {
            self.paid_until = self.paid_until.max(now) + INTERVAL;
        }
        can_spend
    }
}

/// glibc calls `exit(0)` when the last thread ends. Exit needs this thread's work, so another takes its place.
fn exit_as_last_thread(poller: &Arc<Poller>) {
    AGENDA.lock().set_main_has_exited(false);
    if own_thread::exit_on_new_thread() {
        serve(poller);
    }
}
