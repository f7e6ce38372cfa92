//! Tells the background thread what each connection needs of it.

use super::Handle;
use super::agenda::{AGENDA, Timer, Topic};
use crate::setup;
use crate::stream::{Needs, Stream};
use crate::sys::Result;
use crate::sys::clock::Instant;
use crate::sys::epoll::EpollFlags;
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::sys::thread::{self, Thread};

/// What the thread has been told to watch for one connection.
#[derive(Default)]
pub(super) struct Subscription {
    epoch: u32,
    tcp: Option<(Fd, Events)>,
    /// The numbers of the lanes whose descriptors are watched. Closing a descriptor ends its watch.
    bell: Option<(u32, Events)>,
    alarm: Option<u32>,
    timer: Option<Instant>,
    is_seeking: bool,
    has_failed: bool,
    /// Whether the thread watches nothing until the next timer.
    is_deferred: bool,
    /// Where the program's thread ran that has last needed anything, if there may be a choice of devices.
    pub node: Option<u32>,
}

impl Subscription {
    /// Whether the last update found no thread to be had.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub fn is_seeking(&self) -> bool {
        self.is_seeking
    }

    /// One search has had its result, so any other must end too.
    pub fn note_search_over(&mut self, handle: Handle) {
        if std::mem::take(&mut self.is_seeking) {
            AGENDA.lock().note_seeker(handle);
        }
    }

    /// Leaves a new lane to the program's own calls, which hear of all that they need by its bell. Most connections that
    /// get a spare lane have ended before their first timer.
    pub fn defer(&mut self) {
        self.is_deferred = self.timer.is_some();
    }

    /// Returns whether the timer for `time` is the one that counts.
    pub fn take_timer(&mut self, time: Instant) -> bool {
        let counts = self.timer.take_if(|timer| *timer == time).is_some();
        self.is_deferred &= !counts;
        counts
    }

    /// Brings the thread up to date with what the stream needs, and `also` with the connection's own needs.
    pub fn update(&mut self, handle: Handle, stream: &Stream, tcp: Fd, also: Needs) -> Result<()> {
        self.is_deferred &= stream.is_served_by_bell() && !also.bell && also.tcp.is_empty();
        let outcome = self.try_update(handle, stream, tcp, stream.needs().and(also));
        self.has_failed = outcome.is_err();
        outcome
    }

    fn try_update(&mut self, handle: Handle, stream: &Stream, tcp: Fd, needs: Needs) -> Result<()> {
        let lane = stream.session.lane_number().filter(|_| !self.is_deferred);
        let wanted_tcp = (!needs.tcp.is_empty() && !self.is_deferred).then_some((tcp, needs.tcp));
        let bell_events = if needs.bell { Events::IN } else { Events::RDHUP.when(stream.session.alarm().is_none()) };
        let wanted_bell = lane.filter(|_| !bell_events.is_empty()).map(|lane| (lane, bell_events));
        let earlier =
            |timer: Option<Instant>| needs.deadline.filter(|&deadline| timer.is_none_or(|timer| deadline < timer));
        if (wanted_tcp, wanted_bell, lane, needs.seeking) == (self.tcp, self.bell, self.alarm, self.is_seeking)
            && earlier(self.timer).is_none()
        {
            return Ok(());
        }
        let mut agenda = AGENDA.lock();
        let Some((poller, epoch)) = agenda.start()? else { return Ok(()) };
        if self.epoch != epoch {
            *self = Self { epoch, ..Self::default() };
        }
        if !setup::get().settings.rdma_networks.is_empty() && !Thread::current().is_own.get() {
            self.node = thread::numa_node();
        }
        if let Some(time) = earlier(self.timer) {
            self.timer = Some(time);
            agenda.set_timer(Timer { time, handle });
        }
        if std::mem::replace(&mut self.is_seeking, needs.seeking) != needs.seeking {
            agenda.note_seeker(handle);
        }
        drop(agenda);
        let watch =
            |fd, events: Events, topic| poller.watch(fd, events.to_epoll() | EpollFlags::ET, topic, handle.index());
        match (std::mem::replace(&mut self.tcp, wanted_tcp), wanted_tcp) {
            (old, Some((fd, events))) if old != wanted_tcp => watch(fd, events, Topic::Stream)?,
            (Some((fd, _)), None) => poller.unwatch(fd),
            _ => {}
        }
        match (std::mem::replace(&mut self.bell, wanted_bell), stream.session.bell()) {
            (old, _) if old == wanted_bell => {}
            (_, Some(bell)) if needs.bell => watch(bell, bell_events, Topic::Bell)?,
            (_, Some(bell)) if wanted_bell.is_some() => watch(bell, bell_events, Topic::HangUp)?,
            (Some((watched, _)), Some(bell)) if Some(watched) == lane => poller.unwatch(bell),
            _ => {}
        }
        match (std::mem::replace(&mut self.alarm, lane), stream.session.alarm()) {
            (old, Some(alarm)) if old != lane => watch(alarm, Events::IN, Topic::Alarm),
            _ => Ok(()),
        }
    }

    /// Stops watching the TCP socket by the descriptor in use, which is about to be closed.
    pub fn cancel_tcp(&mut self) {
        if let Some((fd, _)) = self.tcp.take()
            && let Some(poller) = AGENDA.lock().poller()
        {
            poller.unwatch(fd);
        }
    }

    pub fn cancel(&mut self, handle: Handle) {
        self.cancel_tcp();
        if std::mem::take(self).is_seeking {
            AGENDA.lock().note_seeker(handle);
        }
    }
}
