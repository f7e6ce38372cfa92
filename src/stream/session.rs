//! The latest lane, and what the two ends have told each other on it. That outlives the lane, until the peer's last
//! record has been read.

use std::time::Duration;

use crate::lane::{Lane, Traits, WakeFor, Zcopy};
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::wire::{Flags, Nonce, Reason, Status};

#[derive(Default)]
pub struct Session {
    pub(super) lane: Option<Box<dyn Lane>>,
    /// `None` before the first lane.
    pub(super) traits: Option<Traits>,
    count: u32,
    pub(super) ours: Status,
    /// The peer's status, as last seen off the fast path.
    pub(super) theirs: Status,
    /// Whether the peer's seal has shown that the lane leads to it.
    pub(super) is_proven: bool,
    /// [`Lane::is_backed_up`], as last seen.
    pub(super) is_backed_up: bool,
    has_other_holders: bool,
}

impl Session {
    /// `tcp_written` is as in [`Status`].
    pub(super) fn open(&mut self, lane: Box<dyn Lane>, nonce: Nonce, tcp_written: u64) {
        *self = Self {
            traits: Some(lane.traits()),
            lane: Some(lane),
            count: self.count.wrapping_add(1),
            ours: Status { nonce, tcp_written, ..Status::default() },
            has_other_holders: self.has_other_holders,
            ..Self::default()
        };
        self.publish(Flags::SHOWN | if self.has_other_holders { Flags::SHARED } else { Flags::empty() });
    }

    /// Lets the lane go.
    pub(super) fn close(&mut self) {
        self.is_backed_up = false;
        self.lane = None;
    }

    /// As [`Session::close`], for a lane that has done no harm. Returns whether there was one.
    pub(super) fn retire(&mut self) -> bool {
        self.is_backed_up = false;
        self.lane.take().map(Lane::retire).is_some()
    }

    pub(super) fn forgotten(self) -> Self {
        Self { count: self.count, ..Self::default() }
    }

    /// Tells one lane from the next, whose descriptors may have the same numbers.
    pub fn lane_number(&self) -> Option<u32> {
        self.lane.as_ref().map(|_| self.count)
    }

    /// How many lanes there have been.
    pub fn lane_count(&self) -> u32 {
        self.count
    }

    /// As [`Traits::peer_process`], for the latest lane.
    pub fn peer_process(&self) -> Option<i32> {
        self.traits?.peer_process
    }

    pub fn bell(&self) -> Option<Fd> {
        self.lane.as_ref().map(|lane| lane.bell())
    }

    /// Call [`super::Stream::handle_lane_down`] when this is readable.
    pub fn alarm(&self) -> Option<Fd> {
        self.lane.as_ref().and_then(|lane| lane.alarm())
    }

    /// Asks for the bell when any of `wanted` may have come about. Poll again before sleeping.
    pub(super) fn arm(&mut self, wanted: Events) {
        if let Some(lane) = &mut self.lane {
            lane.arm(WakeFor { data: wanted.intersects(Events::READABLE), room: wanted.intersects(Events::WRITABLE) });
        }
    }

    /// As [`Lane::expected_wait`]. `None` too while this end does not use the lane.
    #[inline]
    pub fn expected_wait(&self) -> Option<Duration> {
        let is_live = self.ours.flags & (Flags::LIVE | Flags::LEFT | Flags::PARTING) == Flags::LIVE;
        self.lane.as_ref().filter(|_| is_live)?.expected_wait()
    }

    /// Whether the lane crosses a network, so that only a marker on TCP can say where the stream goes on.
    #[inline]
    pub fn needs_markers(&self) -> bool {
        self.traits.is_some_and(|traits| !traits.kind.is_immediate)
    }

    /// The bytes that wait in the lane, those on offer included.
    #[inline]
    pub fn unread(&mut self) -> usize {
        self.lane.as_mut().map_or(0, |lane| lane.unread().1)
    }

    pub(super) fn zcopy(&mut self) -> Option<&mut dyn Zcopy> {
        self.lane.as_mut()?.zcopy()
    }

    pub(super) fn has_failed(&mut self) -> bool {
        self.lane.as_mut().is_some_and(|lane| lane.has_failed())
    }

    #[inline]
    pub(super) fn is_over_budget(&self) -> bool {
        self.lane.as_ref().is_some_and(|lane| lane.is_over_budget())
    }

    /// Whether the lane has carried so much that it was surely worth having.
    pub(super) fn has_carried_much(&mut self) -> bool {
        const RINGS: u64 = 256;
        let Some(lane) = &mut self.lane else { return false };
        lane.unconsumed().0 + lane.unread().0 >= RINGS * lane.traits().capacity as u64
    }

    /// Adds to this end's status, and shows it to the peer if the lane is still there.
    pub(super) fn publish(&mut self, flags: Flags) {
        if self.traits.is_some() {
            self.ours.flags |= flags;
        }
        if let Some(lane) = &mut self.lane {
            lane.publish(self.ours);
            self.is_backed_up = lane.is_backed_up();
        }
    }

    /// See [`Status::tcp_written`].
    pub(super) fn show_written(&mut self, offset: u64) {
        self.ours.tcp_written = offset;
        self.publish(Flags::empty());
    }

    /// The peer's status at this moment.
    fn latest(&self) -> Status {
        self.lane.as_ref().map_or(self.theirs, |lane| lane.peer_status())
    }

    /// Whether the peer has announced a seal that this end has yet to read.
    pub(super) fn awaits_seal(&self) -> bool {
        !self.is_proven && self.latest().flags.contains(Flags::SEALING)
    }

    /// How much of what the peer has written on TCP, or is writing, this end has yet to read.
    pub(super) fn unread_on_tcp(&self, read: u64) -> u64 {
        match self.latest().tcp_written {
            u64::MAX => 0,
            written => written.saturating_sub(read),
        }
    }

    pub(super) fn has_left(&self) -> bool {
        self.ours.flags.contains(Flags::LEFT)
    }

    pub(super) fn say_left(&mut self, reason: Reason) {
        if !self.has_left() {
            self.ours.reason = Some(reason);
            self.publish(Flags::LEFT);
        }
    }

    /// Other processes hold the socket too.
    pub fn note_other_holders(&mut self) {
        let is_in_use = self.lane.is_some() && !self.ours.flags.intersects(Flags::LEFT | Flags::PARTING);
        if !std::mem::replace(&mut self.has_other_holders, true) && is_in_use {
            self.publish(Flags::SHARED);
        }
    }

    /// Copies the peer's status from the lane, and gives its flags.
    pub(super) fn refresh(&mut self) -> Flags {
        if let Some(lane) = &mut self.lane {
            let flags = self.theirs.flags | lane.refresh();
            let status = lane.peer_status();
            let nonce = if self.theirs.flags.contains(Flags::SHOWN) { self.theirs.nonce } else { status.nonce };
            self.theirs = Status { flags, nonce, ..status };
            self.is_backed_up = lane.is_backed_up();
        }
        self.theirs.flags
    }
}
