//! A socket that forked processes hold in common.
//!
//! One process at a time owns its stream. While the stream is plain TCP, an owner holds it only during a call. While
//! it has or seeks a lane, another process must ask, and the owner's background thread hands back and lets go. So a
//! lane never leaves its process, and a child that does not touch the socket disturbs nothing.

mod ownership;
mod spill;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ownership::{Mark, Place, SharedOwnership};

use super::mailbox::Mailbox;
use super::moved::Moved;
use super::{Connection, Handle};
use crate::setup;
use crate::stream::{Kernel, Start};
use crate::sys::clock::Instant;
use crate::sys::memory::Mapping;
use crate::sys::process;
use crate::wire::Reason;

/// After this many changes of owner the connection stays on TCP, where they cost nothing.
const MOST_TURNS: u32 = 16;
/// How often a waiting process asks again, and checks that the owner is alive.
const ASK_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Tenure {
    /// Another process has the stream, or none does.
    Away,
    Owned,
    /// The stream is on its way to another process.
    Releasing,
}

pub(super) struct Share {
    ownership: Place,
    tenure: Tenure,
    /// The turn that this process's stream is up to date with.
    turn: Option<u32>,
    /// Whether this process is counted among the holders.
    is_counted: bool,
}

impl Share {
    pub fn reset_in_child(&mut self) {
        self.tenure = Tenure::Away;
        self.turn = None;
    }
}

/// Another process, which has the stream.
pub(super) struct Owner {
    ownership: Place,
    mark: Mark,
}

impl Owner {
    /// The connection must not be locked, since the background thread may need it.
    pub fn ask_and_wait(&self, handle: Handle) {
        self.ownership.want();
        // A forked relative has the connection under the same index.
        Mailbox::of_relative(self.mark.process()).ask_for(handle.index());
        self.ownership.wait_for_change(self.mark, ASK_INTERVAL);
    }
}

/// Shared memory for the connections that a fork is about to share for the first time.
pub struct NewShares(Option<Place>);

impl NewShares {
    pub fn new(count: usize) -> Self {
        if count == 0 {
            return Self(None);
        }
        // Parent and child must agree on their family's number.
        Mailbox::own();
        spill::prepare();
        let mapping = Mapping::inherited(count * size_of::<SharedOwnership>()).ok();
        Self(mapping.map(|mapping| Place { mapping: Arc::new(mapping), index: 0 }))
    }

    fn take(&mut self) -> Option<Place> {
        let place = self.0.clone()?;
        self.0.as_mut()?.index += 1;
        Some(place)
    }
}

impl Connection {
    /// Whether this process may use the stream without asking another.
    #[inline]
    pub fn is_ours(&self) -> bool {
        self.has_share() && !self.is_dormant()
    }

    /// Whether no forked relative has it.
    #[inline]
    fn has_share(&self) -> bool {
        self.share.as_ref().is_none_or(|share| share.tenure != Tenure::Away || !self.needs_stream())
    }

    fn owned_share(&mut self) -> Option<&mut Share> {
        self.share.as_mut().filter(|share| share.tenure != Tenure::Away)
    }

    pub fn needs_share(&self) -> bool {
        self.is_managed() && !self.descriptors.is_empty() && self.share.is_none()
    }

    /// Gets ready for a fork. It can be called again.
    pub fn prepare_fork(&mut self, shares: &mut NewShares) {
        self.registrations.drop_parked();
        // This thread may still be listed from its last sleep, and its relatives would then get no lane.
        self.sleepers.wake_caller();
        // Whichever process connects a fresh socket, the other would not know.
        self.veto(Reason::Forked);
        if self.needs_share() {
            let Some(ownership) = shares.take() else {
                // With no memory to agree in, the best that is left is to get off the lane.
                return self.hand_back(Reason::Shared);
            };
            ownership.negative_timeouts.store(self.negative_timeouts(), Relaxed);
            ownership.begin();
            self.share = Some(Share { ownership, tenure: Tenure::Owned, turn: Some(0), is_counted: true });
            self.update_registrations();
            self.offer_share();
        }
    }

    /// Counts the child that is about to be forked as a holder.
    pub fn count_child(&self) {
        if let Some(share) = self.share.as_ref().filter(|_| self.is_connected() && !self.descriptors.is_empty()) {
            share.ownership.add_holder();
        }
    }

    /// Takes this process off the holders. Returns whether it was the last.
    pub(super) fn drop_holder(&mut self) -> bool {
        self.share.as_mut().is_none_or(|share| !share.ownership.drop_holder(std::mem::take(&mut share.is_counted)))
    }

    /// Counts this process as a holder again, after an exec that failed.
    pub fn add_holder(&mut self) {
        if let Some(share) = self.share.as_mut().filter(|share| !share.is_counted) {
            share.is_counted = true;
            share.ownership.add_holder();
        }
    }

    pub(super) fn negative_timeouts(&self) -> u32 {
        let shared = self.share.as_ref().map(|share| share.ownership.negative_timeouts.load(Relaxed));
        shared.unwrap_or(self.options.blocking.negative_timeouts)
    }

    pub(super) fn set_negative_timeouts(&mut self, directions: u32) {
        self.options.blocking.negative_timeouts = directions;
        self.share.iter().for_each(|share| share.ownership.negative_timeouts.store(directions, Relaxed));
    }

    pub(super) fn is_awaited_elsewhere(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.ownership.is_awaited_elsewhere())
    }

    pub(super) fn tell_relatives_of_move(&self, way: Reason) {
        self.share.iter().for_each(|share| share.ownership.moved_by.store(way as u32, Relaxed));
    }

    /// Notes that the stream is about to get a lane, so that this process's death cannot pass for a clean state.
    pub(super) fn engage_share(&self) {
        self.share.iter().for_each(|share| share.ownership.set_engaged(true));
    }

    /// Starts to let go, if another process has asked.
    pub fn answer_relative(&mut self) {
        if self.owned_share().is_some_and(|share| share.ownership.is_wanted()) {
            self.release_share();
        }
    }

    /// Hands back, so that the other holders can go on without this process.
    pub(super) fn release_share(&mut self) {
        if let Some(share) = self.owned_share() {
            share.tenure = Tenure::Releasing;
            self.abandon_requests(|_| true);
            self.stream.release(&mut self.tcp, Reason::Forked);
            self.news.force();
        }
    }

    /// Lets go if the stream is idle on TCP, or has been released.
    pub(super) fn offer_share(&mut self) {
        let Some(share) = self.share.as_ref().filter(|share| share.tenure != Tenure::Away) else { return };
        let is_plain = self.stream.is_plain() && self.requests.is_none();
        if self.stream.is_settled() && (is_plain || share.tenure == Tenure::Releasing) {
            self.leave_share();
        } else {
            share.ownership.set_engaged(!is_plain);
        }
    }

    pub(super) fn leave_share(&mut self) {
        let (is_closed, is_awaited) = (self.is_closed(), !self.sleepers.is_empty() || self.is_in_any_set());
        let is_managed = self.is_managed();
        let Some(share) = &mut self.share else { return };
        if is_managed && is_awaited {
            share.ownership.note_awaited_here();
        }
        if std::mem::replace(&mut share.tenure, Tenure::Away) == Tenure::Away {
            return;
        }
        let mut handover = self.stream.pack(&mut self.tcp);
        if !handover.is_only_counts() || !handover.debts.is_empty() {
            // Even this process must unpack it again.
            share.turn = None;
        }
        if is_closed && !share.ownership.has_holders() {
            handover.leftover.clear();
        }
        share.ownership.leave(handover);
    }

    /// Becomes the owner if this process was the last one: timers must not take a socket from the process that uses it.
    pub(super) fn resume_share(&mut self) -> bool {
        !self.is_dormant() && (self.has_share() || self.take_share(Mark::own())) && self.is_ours()
    }

    /// Becomes the owner, or gives the process that must be asked. One that `is_overdue` may be dead.
    pub(super) fn try_take_share(&mut self, is_overdue: bool) -> Option<Owner> {
        while !self.has_share() {
            let ownership = self.share.as_ref()?.ownership.clone();
            let mark = ownership.owner();
            if mark.is_busy() && !(is_overdue && process::has_ended(mark.process())) {
                return Some(Owner { ownership, mark });
            }
            self.take_share(mark);
        }
        None
    }

    /// Becomes the owner in place of `owner`, which is idle or dead.
    fn take_share(&mut self, owner: Mark) -> bool {
        let (Some(origin), Some(share)) = (self.origin(), &mut self.share) else { return true };
        let Some(turn) = share.ownership.take_from(owner) else { return false };
        share.tenure = Tenure::Owned;
        self.news.force();
        if share.turn.replace(turn) == Some(turn) {
            return true;
        }
        let mut handover = share.ownership.take_handover();
        if let Some(way) = Reason::from_code(share.ownership.moved_by.load(Relaxed) as u8) {
            self.moved.get_or_insert(Moved::dormant(way));
        }
        if owner.is_busy() && share.ownership.is_engaged() {
            // The dead owner took bytes with it.
            self.tcp.reset();
            handover.note_loss();
        }
        if owner.is_busy() || turn > MOST_TURNS {
            handover.pinned.get_or_insert(Reason::Shared);
        }
        handover.pinned = handover.pinned.or_else(setup::vetoed);
        // A required lane has been had if anything, a seal at least, was written.
        let start =
            if origin.start == Start::Required && handover.tcp.written != 0 { Start::Eager } else { origin.start };
        self.stream.restart(setup::get().policy(start, Some(origin.endpoints)), Instant::now());
        self.stream.unpack(handover);
        if self.moved.is_some() {
            self.stream.note_other_holders(None);
        }
        self.reread_options();
        self.registrations.forget_kernel_state();
        true
    }
}
