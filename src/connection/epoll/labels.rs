//! The data that the program has given each member of a set.
//!
//! Until a lane needs a cookie, the kernel's events carry that data. It is then all that tells whose they are.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::connection::Handle;
use crate::sys::fd::{self, Fd};

#[derive(Clone, Copy)]
pub struct Label {
    data: u64,
    /// `None` for any descriptor but a connection's.
    connection: Option<Handle>,
    /// Whether another member has had the same data, so that an event may have passed with no known owner.
    is_ambiguous: bool,
    /// Event loops delete and add at every request. So a label whose data is its alone keeps its place in both trees.
    is_deleted: bool,
}

impl Label {
    pub fn new(data: u64, connection: Option<Handle>) -> Self {
        Self { data, connection, is_ambiguous: false, is_deleted: false }
    }
}

#[derive(Default)]
pub struct Labels {
    by_member: BTreeMap<Fd, Label>,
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
        if let Some(old) = self.by_member.get_mut(&fd).filter(|old| !old.is_ambiguous)
            && let new = label.unwrap_or(Label { is_deleted: true, ..*old })
            && new.data == old.data
        {
            return Some(std::mem::replace(old, new)).filter(|old| !old.is_deleted);
        }
        let old = self.remove(fd);
        if let Some(mut label) = label {
            label.is_ambiguous |= self.mark_bearer(label.data);
            self.by_member.insert(fd, label);
            self.by_data.insert((label.data, fd));
        }
        old
    }

    fn remove(&mut self, fd: Fd) -> Option<Label> {
        self.by_member.remove(&fd).inspect(|old| _ = self.by_data.remove(&(old.data, fd))).filter(|old| !old.is_deleted)
    }

    /// Returns whether a member has this data. Of several, all are marked already.
    fn mark_bearer(&mut self, data: u64) -> bool {
        // Closing a descriptor takes it out of the kernel's set with no word to this one.
        while let Some(fd) = { self.bearers(data).next() }
            && let Some(label) = self.by_member.get_mut(&fd)
        {
            if !label.is_deleted && label.connection.map_or_else(|| fd::is_open(fd), Handle::is_current) {
                label.is_ambiguous = true;
                return true;
            }
            self.remove(fd);
        }
        false
    }

    fn is_member(&self, fd: Fd) -> bool {
        self.by_member.get(&fd).is_some_and(|label| !label.is_deleted)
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
