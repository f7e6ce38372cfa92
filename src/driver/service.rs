//! The background thread. It serves rendezvous, hand-back and timers, so that none of them waits for the program.
//!
//! It starts when a connection first needs it, blocks all signals, and is never on the data path.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLLIN};
use once_cell::race::OnceBox;

use super::inspect::{self, Callers};
use super::searches::Searches;
use super::{Handle, Held, setup};
use crate::observe::tap;
use crate::sys::address::Address;
use crate::sys::clock::Instant;
use crate::sys::loan::Loan;
use crate::sys::lock::Lock;
use crate::sys::own_thread::{self, OwnThread};
use crate::sys::poll::{self, Event};
use crate::sys::private::PrivateFd;
use crate::sys::thread::Section;
use crate::sys::{Result, net, random};

/// What an event in the thread's epoll set is about. The low half of its data is a connection's index.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum Source {
    Wake,
    Mailbox,
    Tcp,
    Bell,
    Alarm,
    Rendezvous,
    Caller,
}

pub(super) struct Descriptors {
    epoll: PrivateFd,
    wake: Event,
    /// Where other processes ask for a socket that they share with this one.
    mailbox: PrivateFd,
    /// Where `sidelane stat` and `sidelane tap` call. Lanes work without it.
    pub inspection: Option<PrivateFd>,
}

impl Descriptors {
    fn new() -> Result<Self> {
        let _loan = Loan::begin();
        let made = Self {
            epoll: poll::epoll_create()?,
            wake: Event::new()?,
            mailbox: net::unix_socket(libc::SOCK_DGRAM)?,
            inspection: inspect::listen().ok(),
        };
        net::bind(made.mailbox.get(), &mailbox_name(setup::pid()))?;
        made.watch(made.wake.fd(), EPOLLIN, Source::Wake, 0)?;
        made.watch(made.mailbox.get(), EPOLLIN, Source::Mailbox, 0)?;
        made.inspection.iter().try_for_each(|listener| Callers::watch_listener(&made, listener))?;
        Ok(made)
    }

    pub fn watch(&self, fd: RawFd, events: i32, source: Source, index: u32) -> Result<()> {
        let data = (source as u64) << 32 | u64::from(index);
        let control = |operation| poll::epoll_control(self.epoll.get(), operation, fd, events as u32, data);
        control(EPOLL_CTL_ADD).or_else(|_| control(EPOLL_CTL_MOD))
    }

    pub fn unwatch(&self, fd: RawFd) {
        poll::epoll_remove(self.epoll.get(), fd);
    }
}

/// Process ids repeat across pid namespaces, so the name also has a number that only one family of processes knows.
fn mailbox_name(process: i32) -> Address {
    static FAMILY: OnceBox<u64> = OnceBox::new();
    let family = FAMILY.get_or_init(|| Box::new(random::name_part()));
    Address::abstract_unix(format!("sidelane/process/{family:016x}/{process}").as_bytes())
}

/// Settles the mailbox's name before a fork, so that parent and child agree on it.
pub fn prepare_fork() {
    mailbox_name(0);
}

/// Asks another process to let go of the connection at `index`.
pub(super) fn nudge(process: i32, index: u32) {
    let _ = net::send_datagram(&mailbox_name(process), &index.to_ne_bytes());
}

struct Timer(Instant, Handle);

impl PartialEq for Timer {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for Timer {}

impl PartialOrd for Timer {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Timer {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.cmp(&other.0)
    }
}

pub(crate) struct Service {
    pub(super) running: Option<(Arc<Descriptors>, OwnThread)>,
    /// Counts the threads that have been started, so that a connection can tell that it is watched by none.
    pub(super) epoch: u32,
    timers: BinaryHeap<Reverse<Timer>>,
    /// Connections that have begun or ended a search.
    requests: Vec<Handle>,
    /// When the thread wakes by itself, while it sleeps.
    asleep_until: Option<Instant>,
    /// Whether the thread ends once it is the process's last.
    main_has_exited: bool,
    /// How many threads want no lane to begin. Once the thread has stopped, they also keep it from starting.
    pub(super) quiet: u32,
}

pub(crate) static SERVICE: Lock<Service> = Lock::new(Service::new(0));

impl Service {
    const fn new(epoch: u32) -> Self {
        Self {
            running: None,
            epoch,
            timers: BinaryHeap::new(),
            requests: Vec::new(),
            asleep_until: None,
            main_has_exited: false,
            quiet: 0,
        }
    }

    /// A forked child has no thread, and its copies of the descriptors are closed already.
    pub(crate) fn reset_in_child(&mut self) {
        *self = Self::new(self.epoch);
        // The ring is not mapped here.
        std::mem::forget(tap::replace(None));
    }

    pub(super) fn start(&mut self) -> Result<Arc<Descriptors>> {
        if let Some((descriptors, _)) = &self.running {
            return Ok(descriptors.clone());
        }
        let descriptors = Arc::new(Descriptors::new()?);
        self.running = Some((descriptors.clone(), {
            let descriptors = descriptors.clone();
            OwnThread::spawn(c"sidelane", move || serve(&descriptors))?
        }));
        self.epoch += 1;
        Ok(descriptors)
    }

    pub(super) fn set_timer(&mut self, time: Instant, handle: Handle) {
        self.timers.push(Reverse(Timer(time, handle)));
        self.wake_by(time);
    }

    /// The connection has begun or ended a search.
    pub(super) fn request_search(&mut self, handle: Handle) {
        self.requests.push(handle);
        self.wake_by(Instant::default());
    }

    fn wake_by(&mut self, time: Instant) {
        if let (Some((descriptors, _)), Some(_)) = (&self.running, self.asleep_until.take_if(|until| time < *until)) {
            descriptors.wake.set();
        }
    }
}

/// Lets no lane begin until [`resume`].
pub fn refuse_lanes() {
    let _section = Section::enter();
    SERVICE.lock().quiet += 1;
}

pub(super) fn is_refusing_lanes() -> bool {
    SERVICE.lock().quiet != 0
}

/// Returns whether a thread may start again.
pub fn resume() -> bool {
    let _section = Section::enter();
    let mut service = SERVICE.lock();
    service.quiet = service.quiet.saturating_sub(1);
    service.quiet == 0
}

/// Ends the thread, and waits until it is gone.
pub fn stop() {
    let _section = Section::enter();
    let Some((descriptors, thread)) = ({
        let mut service = SERVICE.lock();
        (service.timers, service.requests) = Default::default();
        service.running.take()
    }) else {
        return;
    };
    thread.join(|| descriptors.wake.set());
}

/// The main thread is leaving by pthread_exit. From here on, ours must not keep the process alive.
pub fn note_main_exit() {
    let _section = Section::enter();
    let mut service = SERVICE.lock();
    service.main_has_exited = true;
    service.wake_by(Instant::default());
}

/// Locks a connection whose stream the thread may drive.
pub(super) fn lock_own(handle: Handle) -> Option<Held> {
    let mut held = handle.lock()?;
    held.resume_work().then_some(held)
}

impl super::Connection {
    /// Returns whether the thread may drive the stream.
    fn resume_work(&mut self) -> bool {
        let may_work = !self.is_direct() && self.resume_share();
        if may_work {
            // A wait that does not block must not miss an event while the connection changes. Hot members make it wait
            // for the lock.
            self.heat_interests();
        }
        may_work
    }
}

fn serve(descriptors: &Arc<Descriptors>) {
    /// How often the thread looks whether it is the last, once the main thread is gone.
    const LAST_THREAD_CHECK: Duration = Duration::from_millis(50);
    let (mut searches, mut callers) = (Searches::default(), Callers::default());
    let mut latest_ended = None;
    let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
    #[cfg(feature = "churn")]
    let mut churn = super::churn::Churn::new();
    loop {
        #[cfg(feature = "churn")]
        let next_churn = churn.step();
        let now = Instant::now();
        let mut service = SERVICE.lock();
        if !service.running.as_ref().is_some_and(|running| Arc::ptr_eq(&running.0, descriptors)) {
            return;
        }
        // Most connections end before their first timer. The thread sleeps until the latest of those, so that the
        // next connections find it about to wake anyway.
        let mut due = Vec::new();
        while service.timers.peek().is_some_and(|timer| timer.0.0 <= now || !timer.0.1.is_current()) {
            match service.timers.pop().map(|timer| timer.0) {
                Some(timer) if timer.1.is_current() => due.push(timer),
                ended => {
                    latest_ended = ended
                        .map(|timer| timer.0)
                        .filter(|&time| time <= now + setup::get().settings.switch_age)
                        .max(latest_ended)
                }
            }
        }
        let requests = std::mem::take(&mut service.requests);
        let main_has_exited = service.main_has_exited;
        let next = [
            service.timers.peek().map(|timer| timer.0.0),
            latest_ended.filter(|&time| time > now),
            searches.next_retry(),
            #[cfg(feature = "churn")]
            next_churn,
            main_has_exited.then(|| now + LAST_THREAD_CHECK),
        ];
        let next = if due.is_empty() && requests.is_empty() { next.into_iter().flatten().min() } else { Some(now) };
        service.asleep_until = (next != Some(now)).then_some(next.unwrap_or(Instant(u64::MAX)));
        drop(service);
        // The main thread's zombie still counts.
        if main_has_exited && own_thread::program_threads() == Some(1) {
            return exit_as_last_thread();
        }
        let count = poll::epoll_wait(descriptors.epoll.get(), &mut events, next.map(|next| next.since(now)));
        SERVICE.lock().asleep_until = None;
        for event in &events[..count.unwrap_or(0)] {
            handle_event(descriptors, &mut searches, &mut callers, event.u64);
        }
        let mut is_tight = None;
        for Timer(time, handle) in due {
            handle_timer(time, handle, &mut || *is_tight.get_or_insert_with(super::idle::are_descriptors_tight));
        }
        for handle in requests {
            searches.update(descriptors, handle);
        }
        searches.retry_due(descriptors);
        crate::transport::tidy();
    }
}

/// glibc calls `exit(0)` when the last thread ends. Exit needs this thread's work, so another takes its place.
fn exit_as_last_thread() {
    SERVICE.lock().main_has_exited = false;
    if own_thread::exit_on_new_thread() {
        let running = SERVICE.lock().running.as_ref().map(|running| running.0.clone());
        running.iter().for_each(serve);
    }
}

fn handle_timer(time: Instant, handle: Handle, is_tight: &mut dyn FnMut() -> bool) {
    let Some(mut held) = handle.lock() else { return };
    if held.watched.timer.take_if(|timer| *timer == time).is_some() && held.resume_work() {
        let (connection, now) = (&mut *held, Instant::now());
        if connection.stream.needs().deadline.is_some_and(|deadline| deadline <= now) {
            connection.stream.handle_timeout(&mut connection.tcp);
        }
        connection.check_idleness(now, is_tight);
        connection.touch();
    }
}

fn handle_event(descriptors: &Descriptors, searches: &mut Searches, callers: &mut Callers, data: u64) {
    let is = |source: Source| data >> 32 == source as u64;
    if is(Source::Wake) {
        descriptors.wake.clear();
    } else if is(Source::Mailbox) {
        let mut index = [0; 4];
        // Anyone can write here. Only the shared seat says whether the request is real.
        if net::receive(descriptors.mailbox.get(), &mut index) == Ok(index.len())
            && let Some(mut held) = Handle::at(u32::from_ne_bytes(index)).and_then(Handle::lock)
        {
            held.answer_request();
        }
    } else if is(Source::Caller) {
        let _loan = Loan::begin();
        callers.step(descriptors, data as u32);
    } else if is(Source::Rendezvous) {
        searches.step(descriptors, data as u32);
    } else if let Some(mut held) = Handle::at(data as u32).and_then(Handle::lock) {
        let connection = &mut *held;
        connection.touch();
        if !connection.resume_work() {
            return;
        }
        if is(Source::Bell) {
            connection.answer_bell();
        } else if is(Source::Tcp) {
            connection.stream.advance(&mut connection.tcp);
        } else if connection.stream.alarm().is_some_and(|alarm| poll::now(alarm, libc::POLLIN) != 0) {
            connection.stream.handle_lane_down(&mut connection.tcp);
        }
    }
}
