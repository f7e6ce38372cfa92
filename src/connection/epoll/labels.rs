//! The data that the program has given each member of a set.
//!
//! Until a lane needs a cookie, the kernel's events carry that data. It is then all that tells whose they are.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use crate::connection::Handle;
use crate::sys::fd::{self, Fd};

pub struct Label {
    data: u64,
    /// `None` for any descriptor but a connection's.
    connection: Option<Handle>,
    /// Whether another member has had the same data, so that an event may have passed with no known owner.
    is_ambiguous: bool,
    latch: Option<Latch>,
}

impl Label {
    pub fn new(data: u64, connection: Option<Handle>) -> Self {
        Self { data, connection, is_ambiguous: false, latch: None }
    }

    pub fn with_latch(self, latch: Option<Latch>) -> Self {
        Self { latch, ..self }
    }

    /// Ends the latch's say. Returns whether the label is a member's.
    fn unlatch(&mut self) -> bool {
        self.latch.take().is_none_or(|latch| latch.0.swap(Latch::LOST, Relaxed) != Latch::DELETED)
    }
}

/// Deletes a label and brings it back without the set's lock, since event loops do that at every request. It guards no
/// other memory.
#[derive(Clone, Default)]
pub struct Latch(Arc<AtomicU8>);

impl Latch {
    const PRESENT: u8 = 0;
    const DELETED: u8 = 1;
    /// The label has been replaced, or another has its data.
    const LOST: u8 = 2;

    /// Returns false if that takes [`Labels::replace`].
    #[inline]
    pub fn set_present(&self, is_present: bool) -> bool {
        let state = if is_present { Self::PRESENT } else { Self::DELETED };
        self.0.fetch_update(Relaxed, Relaxed, |old| (old != Self::LOST).then_some(state)).is_ok()
    }
}

#[derive(Default)]
pub struct Labels {
    by_member: FxHashMap<Fd, Label>,
    by_data: BTreeSet<(u64, Fd)>,
    /// The data of the latest one-shot entries that a stream has served and that are gone, each with the last
    /// wait that began before.
    retired: VecDeque<(u64, u64)>,
}

impl Labels {
    fn bearers(&self, data: u64) -> impl Iterator<Item = Fd> {
        self.by_data.range((data, Fd(0))..=(data, Fd(i32::MAX))).map(|&(_, fd)| fd)
    }

    /// Gives the label that `fd` had before.
    pub fn replace(&mut self, fd: Fd, label: Option<Label>) -> Option<Label> {
        let old = self.remove(fd);
        if let Some(mut label) = label {
            if self.mark_bearer(label.data) {
                label.is_ambiguous = true;
                label.unlatch();
            }
            self.by_data.insert((label.data, fd));
            self.by_member.insert(fd, label);
        }
        old
    }

    fn remove(&mut self, fd: Fd) -> Option<Label> {
        let mut old = self.by_member.remove(&fd)?;
        self.by_data.remove(&(old.data, fd));
        old.unlatch().then_some(old)
    }

    /// Returns whether a member has this data. Of several, all are marked already.
    fn mark_bearer(&mut self, data: u64) -> bool {
        // Closing a descriptor takes it out of the kernel's set with no word to this one.
        while let Some(fd) = { self.bearers(data).next() }
            && let Some(label) = self.by_member.get_mut(&fd)
        {
            if label.unlatch() && label.connection.map_or_else(|| fd::is_open(fd), Handle::is_current) {
                label.is_ambiguous = true;
                return true;
            }
            self.remove(fd);
        }
        false
    }

    fn is_member(&self, fd: Fd) -> bool {
        let is_present = |latch: &Latch| latch.0.load(Relaxed) != Latch::DELETED;
        self.by_member.get(&fd).is_some_and(|label| label.latch.as_ref().is_none_or(is_present))
    }

    /// The member that alone has this data.
    #[inline]
    pub fn owner(&self, data: u64) -> Option<Fd> {
        let mut bearers = self.bearers(data);
        bearers.next().filter(|&fd| bearers.next().is_none() && self.is_member(fd))
    }

    /// Such an entry goes. A wait up to `last_wait` may still bring the kernel's copy of an event that the stream has given.
    pub fn retire(&mut self, data: u64, last_wait: u64) {
        /// So many other members would have to go while that one thread stands still.
        const REMEMBERED: usize = 1024;
        self.retired.push_front((data, last_wait));
        self.retired.truncate(REMEMBERED);
    }

    /// The last wait, from `wait` on, that may bring an old event with this data.
    pub fn last_stale_wait(&self, data: u64, wait: u64) -> Option<u64> {
        self.retired.iter().take_while(|old| old.1 >= wait).find(|old| old.0 == data).map(|old| old.1)
    }

    /// Whether an event with this data is that of an entry which the stream has served since, and which is gone.
    pub fn is_stale(&self, data: u64, wait: u64) -> bool {
        self.last_stale_wait(data, wait).is_some() && !self.bearers(data).any(|fd| self.is_member(fd))
    }

    pub fn is_ambiguous(&self, fd: Fd) -> bool {
        self.by_member.get(&fd).is_some_and(|label| label.is_ambiguous)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Both are open in any test.
    const FIRST: Fd = Fd(1);
    const SECOND: Fd = Fd(2);
    const DATA: u64 = 7;

    fn label() -> Option<Label> {
        Some(Label::new(DATA, None))
    }

    #[test]
    fn a_deleted_member_owns_no_data_until_it_is_added_again() {
        let mut labels = Labels::default();
        labels.replace(FIRST, label());
        labels.retire(DATA, 1);
        assert!(labels.replace(FIRST, None).is_some());
        assert!(labels.owner(DATA).is_none() && labels.is_stale(DATA, 1));
        assert!(labels.replace(FIRST, label()).is_none());
        assert!(labels.owner(DATA) == Some(FIRST) && !labels.is_stale(DATA, 1));
    }

    #[test]
    fn a_latch_deletes_and_restores_a_label_until_another_takes_its_data() {
        for is_present in [false, true] {
            let (mut labels, latch) = (Labels::default(), Latch::default());
            labels.replace(FIRST, label().map(|label| label.with_latch(Some(latch.clone()))));
            assert!(latch.set_present(false) && labels.owner(DATA).is_none());
            assert!(latch.set_present(true) && labels.owner(DATA) == Some(FIRST));
            latch.set_present(is_present);
            labels.replace(SECOND, label());
            assert!(!latch.set_present(true) && labels.is_ambiguous(SECOND) == is_present);
            assert!(labels.owner(DATA) == (!is_present).then_some(SECOND));
        }
    }

    #[test]
    fn only_members_that_have_the_same_data_at_once_are_ambiguous() {
        let mut labels = Labels::default();
        labels.replace(FIRST, label());
        labels.replace(FIRST, None);
        labels.replace(SECOND, label());
        assert!(labels.owner(DATA) == Some(SECOND) && !labels.is_ambiguous(SECOND));
        labels.replace(FIRST, label());
        assert!(labels.owner(DATA).is_none() && labels.is_ambiguous(FIRST) && labels.is_ambiguous(SECOND));
    }
}
