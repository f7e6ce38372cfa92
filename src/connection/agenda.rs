//! What the background thread has to do: the descriptors that it watches, its timers, and the searches that are wanted.
//!
//! Connections write here, and the first that does starts the thread. What the thread then runs is in `service`.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::time::Duration;

use once_cell::race::OnceRef;
use rustix::net::SocketType;

use super::Handle;
use super::mailbox::Mailbox;
use crate::setup;
use crate::sys::clock::Instant;
use crate::sys::epoll::{EpollEvent, EpollFlags};
use crate::sys::eventfd::EventFd;
use crate::sys::fd::Fd;
use crate::sys::lock::{Lock, Rank};
use crate::sys::own_thread::OwnThread;
use crate::sys::private::PrivateFd;
use crate::sys::thread::Section;
use crate::sys::{Errno, Result, epoll, net, random};
use crate::wire::inspect::NAME_PREFIX;

/// What an event in the thread's epoll set is about.
#[derive(Clone, Copy)]
pub enum Topic {
    Wake,
    Mailbox,
    /// The TCP socket.
    Stream,
    Bell,
    /// A bell that has hung up.
    HangUp,
    Alarm,
    Rendezvous,
    /// A rendezvous in the shared folder.
    Folder,
    Inspection,
}

impl Topic {
    /// An event's topic, and the index that it was watched with.
    pub fn of(event: EpollEvent) -> (Self, u32) {
        use Topic::*;
        let data = event.data;
        (
            [Wake, Mailbox, Stream, Bell, HangUp, Alarm, Rendezvous, Folder, Inspection][(data >> 32) as usize],
            data as u32,
        )
    }
}

/// The thread's own descriptors.
pub struct Poller {
    epoll: PrivateFd,
    wake: EventFd,
    /// Where another process says that it uses one of this one's epoll sets.
    mailbox: PrivateFd,
    /// Where `sidelane stat` and `sidelane tap` call. Lanes work without it.
    inspection: Option<PrivateFd>,
}

impl Poller {
    fn new() -> Result<Self> {
        const INSPECTION_BACKLOG: i32 = 8;
        // The name ends in a random number, so that nobody can take it first. The commands find it through /proc.
        let inspection_name = format!("{NAME_PREFIX}{}/{:016x}", setup::pid(), random::name_part());
        let poller = Self {
            epoll: epoll::create()?,
            wake: EventFd::new()?,
            mailbox: net::bound(SocketType::DGRAM, &Mailbox::own().name())?,
            inspection: net::listen(&inspection_name, INSPECTION_BACKLOG).ok(),
        };
        poller.watch(poller.wake.fd(), EpollFlags::IN, Topic::Wake, 0)?;
        poller.watch(poller.mailbox.get(), EpollFlags::IN, Topic::Mailbox, 0)?;
        poller.watch_inspection()?;
        Ok(poller)
    }

    pub fn watch(&self, fd: Fd, flags: EpollFlags, topic: Topic, index: u32) -> Result<()> {
        epoll::add_or_modify(self.epoll.get(), fd, flags, (topic as u64) << 32 | u64::from(index))
    }

    pub fn unwatch(&self, fd: Fd) {
        epoll::remove(self.epoll.get(), fd);
    }

    pub fn wait(&self, events: &mut [EpollEvent], limit: Option<Duration>) -> usize {
        epoll::wait(self.epoll.get(), events, limit).unwrap_or(0)
    }

    pub fn clear_wake(&self) {
        self.wake.clear();
    }

    /// Anyone can write here, so the news may not be real.
    pub fn take_mail(&self) -> bool {
        net::receive(self.mailbox.get(), &mut [0]).is_ok()
    }

    /// The listener's events have the index 0. They come by edge, or a command for which there is no descriptor would
    /// keep the thread busy.
    fn watch_inspection(&self) -> Result<()> {
        let flags = EpollFlags::IN | EpollFlags::ET;
        self.inspection.iter().try_for_each(|listener| self.watch(listener.get(), flags, Topic::Inspection, 0))
    }

    pub fn accept_inspection(&self) -> Option<PrivateFd> {
        let socket = net::accept(self.inspection.as_ref()?.get()).ok()?;
        let _ = self.watch_inspection();
        Some(socket)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timer {
    pub time: Instant,
    pub handle: Handle,
}

/// What the thread runs.
pub type Worker = fn(&Arc<Poller>);

static WORKER: OnceRef<Worker> = OnceRef::new();

/// Call this before the first connection is made.
pub fn set_worker(worker: &'static Worker) {
    let _ = WORKER.set(worker);
}

#[derive(Default)]
pub struct Agenda {
    running: Option<(Arc<Poller>, OwnThread)>,
    /// Counts the threads that have been started, so that a connection can tell that it is watched by none.
    epoch: u32,
    timers: BinaryHeap<Reverse<Timer>>,
    /// Connections that have begun or ended a search.
    seekers: Vec<Handle>,
    /// When the thread wakes by itself, while it sleeps.
    asleep_until: Option<Instant>,
    /// Whether the thread ends once it is the process's last.
    main_has_exited: bool,
    /// How many threads want no lane to begin. Once the thread has stopped, they also keep it from starting.
    refusers: u32,
    /// Whether a connection has lost the thread meanwhile, or has wanted it.
    is_missed: bool,
}

pub static AGENDA: Lock<Agenda> = Lock::new(
    Rank::Agenda,
    Agenda {
        running: None,
        epoch: 0,
        timers: BinaryHeap::new(),
        seekers: Vec::new(),
        asleep_until: None,
        main_has_exited: false,
        refusers: 0,
        is_missed: false,
    },
);

/// For connections.
impl Agenda {
    /// Starts the thread if need be, and gives its poller and its epoch. `None` while it must not run.
    pub(super) fn start(&mut self) -> Result<Option<(Arc<Poller>, u32)>> {
        if self.running.is_none() && self.refusers == 0 {
            let poller = Arc::new(Poller::new()?);
            let worker = WORKER.get().ok_or(Errno::INVAL)?;
            self.running = Some((poller.clone(), OwnThread::spawn(c"sidelane", move || worker(&poller))?));
            self.epoch += 1;
        }
        self.is_missed |= self.running.is_none();
        Ok(self.poller().map(|poller| (poller.clone(), self.epoch)))
    }

    pub(super) fn set_timer(&mut self, timer: Timer) {
        self.timers.push(Reverse(timer));
        self.wake_by(timer.time);
    }

    /// The connection has begun or ended a search.
    pub(super) fn note_seeker(&mut self, handle: Handle) {
        self.seekers.push(handle);
        self.wake_by(Instant::default());
    }

    pub(super) fn is_refusing_lanes(&self) -> bool {
        self.refusers != 0
    }

    fn wake_by(&mut self, time: Instant) {
        if self.asleep_until.take_if(|until| time < *until).is_some()
            && let Some(poller) = self.poller()
        {
            poller.wake.set();
        }
    }
}

/// For the thread.
impl Agenda {
    pub fn poller(&self) -> Option<&Arc<Poller>> {
        self.running.as_ref().map(|running| &running.0)
    }

    /// Takes the first timer if it is due, or if its connection has ended.
    pub fn pop_timer(&mut self, now: Instant) -> Option<Timer> {
        self.timers.peek().filter(|Reverse(timer)| timer.time <= now || !timer.handle.is_current())?;
        self.timers.pop().map(|Reverse(timer)| timer)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.peek().map(|Reverse(timer)| timer.time)
    }

    pub fn take_seekers(&mut self) -> Vec<Handle> {
        std::mem::take(&mut self.seekers)
    }

    /// `None` says that the thread is awake.
    pub fn set_asleep_until(&mut self, time: Option<Instant>) {
        self.asleep_until = time;
    }

    pub fn main_has_exited(&self) -> bool {
        self.main_has_exited
    }
}

/// For the process.
impl Agenda {
    /// While this is set, the thread must not keep the process alive.
    pub fn set_main_has_exited(&mut self, has_exited: bool) {
        self.main_has_exited = has_exited;
        self.wake_by(Instant::default());
    }

    /// Starts the thread, though no connection may need it yet, and has it take a turn. Returns whether it runs.
    pub fn summon(&mut self) -> bool {
        self.start().ok().flatten().inspect(|(poller, _)| poller.wake.set()).is_some()
    }

    /// Lets no lane begin until [`Agenda::allow_lanes`]. Returns whether there can be any now.
    pub fn refuse_lanes(&mut self) -> bool {
        self.refusers += 1;
        self.running.is_some() || self.is_missed
    }

    /// Returns whether a thread is wanted, and may start again.
    pub fn allow_lanes(&mut self) -> bool {
        self.refusers = self.refusers.saturating_sub(1);
        self.refusers == 0 && std::mem::take(&mut self.is_missed)
    }

    /// A forked child has no thread, and its copies of the descriptors are closed already.
    pub fn reset_in_child(&mut self) {
        *self = Self { epoch: self.epoch, ..Self::default() };
    }
}

/// Ends the thread, and waits until it is gone.
pub fn stop_thread() {
    let _section = Section::enter();
    let mut agenda = AGENDA.lock();
    agenda.timers.clear();
    agenda.seekers.clear();
    let running = agenda.running.take();
    agenda.is_missed |= running.is_some();
    drop(agenda);
    if let Some((poller, thread)) = running {
        thread.join(|| poller.wake.set());
    }
}
