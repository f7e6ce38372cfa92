//! Tells the background thread what each connection needs of it.

use std::os::fd::RawFd;

use libc::{EPOLLET, EPOLLIN};

use super::Handle;
use super::service::{SERVICE, Source};
use crate::stream::{Needs, Stream};
use crate::sys::Result;
use crate::sys::clock::Instant;

/// What the thread has been told to watch for one connection.
#[derive(Default)]
pub(super) struct Watched {
    epoch: u32,
    tcp: Option<(RawFd, i16)>,
    /// The numbers of the lanes whose descriptors are watched. Closing a descriptor ends its watch.
    bell: Option<u32>,
    alarm: Option<u32>,
    pub timer: Option<Instant>,
    pub seeking: bool,
    pub has_failed: bool,
}

impl Watched {
    /// Brings the thread up to date with what the stream needs, and `also` with the connection's own needs.
    pub fn follow(&mut self, handle: Handle, stream: &Stream, tcp: RawFd, also: Needs) -> Result<()> {
        let followed = self.try_follow(handle, stream, tcp, also);
        self.has_failed = followed.is_err();
        followed
    }

    fn try_follow(&mut self, handle: Handle, stream: &Stream, tcp: RawFd, also: Needs) -> Result<()> {
        let (mut needs, lane) = (stream.needs(), stream.lane_number());
        (needs.tcp, needs.bell) = (needs.tcp | also.tcp, needs.bell || also.bell);
        needs.deadline = Instant::earliest(needs.deadline, also.deadline);
        let wanted_tcp = (needs.tcp != 0).then_some((tcp, needs.tcp));
        let wanted_bell = lane.filter(|_| needs.bell);
        let is_earlier = needs.deadline.is_some_and(|deadline| self.timer.is_none_or(|timer| deadline < timer));
        if (wanted_tcp, wanted_bell, lane, needs.seeking) == (self.tcp, self.bell, self.alarm, self.seeking)
            && !is_earlier
        {
            return Ok(());
        }
        let mut service = SERVICE.lock();
        if service.quiet != 0 && service.running.is_none() {
            return Ok(());
        }
        let descriptors = service.start()?;
        if self.epoch != service.epoch {
            *self = Self { epoch: service.epoch, ..Self::default() };
        }
        let watch = |fd, events: i32, source| descriptors.watch(fd, events | EPOLLET, source, handle.index());
        if let Some(deadline) = needs.deadline.filter(|&deadline| self.timer.is_none_or(|timer| deadline < timer)) {
            self.timer = Some(deadline);
            service.set_timer(deadline, handle);
        }
        if std::mem::replace(&mut self.seeking, needs.seeking) != needs.seeking {
            service.request_search(handle);
        }
        drop(service);
        match (std::mem::replace(&mut self.tcp, wanted_tcp), wanted_tcp) {
            (old, Some((fd, events))) if old != wanted_tcp => watch(fd, events.into(), Source::Tcp)?,
            (Some((fd, _)), None) => descriptors.unwatch(fd),
            _ => {}
        }
        match (std::mem::replace(&mut self.bell, wanted_bell), stream.bell()) {
            (old, Some(bell)) if needs.bell && old != lane => watch(bell, EPOLLIN, Source::Bell)?,
            (old, Some(bell)) if !needs.bell && old == lane => descriptors.unwatch(bell),
            _ => {}
        }
        match (std::mem::replace(&mut self.alarm, lane), stream.alarm()) {
            (old, Some(alarm)) if old != lane => watch(alarm, EPOLLIN, Source::Alarm),
            _ => Ok(()),
        }
    }

    /// Stops watching the TCP socket by the descriptor in use, which is about to be closed.
    pub fn release_tcp(&mut self) {
        if let Some((fd, _)) = self.tcp.take()
            && let Some((descriptors, _)) = &SERVICE.lock().running
        {
            descriptors.unwatch(fd);
        }
    }

    pub fn clear(&mut self, handle: Handle) {
        self.release_tcp();
        if std::mem::take(self).seeking {
            let mut service = SERVICE.lock();
            service.request_search(handle);
        }
    }
}

impl super::Connection {
    /// Makes the library use the socket through `fd`, since the descriptor that it used is about to be closed.
    pub fn use_descriptor(&mut self, fd: RawFd) {
        self.watched.release_tcp();
        self.tcp.fd = fd;
        self.touch();
    }

    /// The thread has been stopped. If the stream needs one, unlocking starts another.
    pub fn forget_service(&mut self) {
        self.watched = Watched::default();
        self.touch();
    }
}
