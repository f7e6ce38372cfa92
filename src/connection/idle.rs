//! An idle connection gives its lane up, unless keeping it costs next to nothing.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Handle, Io, all};
use crate::durations;
use crate::stream::Stream;
use crate::sys::clock::Instant;
use crate::sys::private;
use crate::wire::Reason;

/// An shm lane that has carried no more than this has touched under 64 KiB, with its header and partly used pages.
const SMALL: u64 = 48 << 10;

/// It is `None` while there is no live lane.
#[derive(Default)]
pub struct Idleness(Option<Watch>);

struct Watch {
    next: Instant,
    /// The bytes that the connection had carried when the lane came up, and at the last check.
    first: u64,
    last: Option<u64>,
    /// What it had carried when an eviction first found it so.
    quiet_since: Option<(u64, Instant)>,
}

fn next_check() -> Instant {
    (Instant::now() + Duration::from_nanos(1)).round_up(durations::IDLE_CHECK)
}

/// Frees up to so many lanes that have been quiet since an earlier call.
pub fn evict_quiet(most: usize) {
    let now = Instant::now();
    let evict = |handle: &Handle| handle.update(|connection| connection.idleness.evict(&mut connection.io, now));
    let managed = all().into_iter().filter(|handle| handle.is_managed());
    managed.filter(|handle| evict(handle) == Some(true)).take(most).for_each(drop);
}

/// The kernel copies each lane's mapping and descriptor in a fork, only for the child to drop them. So a process that
/// has many lanes and keeps forking gives up those that it does not use. The caller holds no lock.
pub fn note_fork() {
    /// A lane adds about as much to so many forks as its hand-back costs.
    const FORKS: u32 = 32;
    const MANY: usize = 64;
    /// It guards no other memory.
    static COUNT: AtomicU32 = AtomicU32::new(0);
    if COUNT.fetch_add(1, Relaxed).is_multiple_of(FORKS) && private::count() >= MANY {
        evict_quiet(usize::MAX);
    }
}

impl Idleness {
    pub(super) fn next_check(&mut self, stream: &Stream) -> Option<Instant> {
        if !stream.is_live() {
            self.0 = None;
        } else if self.0.is_none() {
            let first = if stream.session.lane_count() == 1 { 0 } else { stream.accounts.traffic_on_lanes() };
            self.0 = Some(Watch { next: next_check(), first, last: None, quiet_since: None });
        }
        self.0.as_ref().map(|watch| watch.next)
    }

    /// `is_tight` says whether a descriptor is worth more than an idle lane.
    pub(super) fn check(&mut self, io: &mut Io, now: Instant, is_tight: &mut dyn FnMut() -> bool) {
        let Some(watch) = self.0.as_mut().filter(|watch| now >= watch.next) else { return };
        watch.next = next_check();
        let carried = io.stream.accounts.traffic_on_lanes();
        let is_dear = io.stream.accounts.best_lane().is_some_and(|kind| kind.pins_memory)
            || carried.saturating_sub(watch.first) > SMALL;
        if watch.last.replace(carried) == Some(carried) && (is_dear || is_tight()) {
            io.hand_back(Reason::Idle);
        }
    }

    /// Returns whether the connection was quiet, and has given its lane up.
    fn evict(&mut self, io: &mut Io, now: Instant) -> bool {
        let Some(watch) = &mut self.0 else { return false };
        let carried = io.stream.accounts.traffic_on_lanes();
        let since = watch.quiet_since.filter(|quiet| quiet.0 == carried).map_or(now, |quiet| quiet.1);
        watch.quiet_since = Some((carried, since));
        let is_quiet = now.since(since) >= durations::EVICTION_AGE;
        if is_quiet {
            io.hand_back(Reason::Idle);
        }
        is_quiet
    }
}
