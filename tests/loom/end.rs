//! One end of a modelled lane: the real protocol, over a ring whose every access loom checks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::thread::{self, Thread};

use crate::protocol::{Bell, Protocol};
use crate::wire::shm::{Header, Line, SharedStatus, Side, Written};

pub const RING_SIZE: usize = 4;
const LOW_WATER: usize = 2;
const STEP: usize = 2;
const FRONT: usize = 1;

struct Memory {
    header: Header,
    rings: [[UnsafeCell<u8>; RING_SIZE]; 2],
    /// Whether each end's bell is readable. loom runs one thread at a time and does not see these, so a ring orders
    /// no more than the wake-up of a thread that really sleeps.
    bells: [std::sync::atomic::AtomicBool; 2],
    sleepers: [std::sync::Mutex<Option<Thread>>; 2],
}

// SAFETY: loom fails the model if two accesses to a cell race.
unsafe impl Sync for Memory {}

fn side() -> Side {
    let status = SharedStatus {
        flags: 0.into(),
        reason: 0.into(),
        nonce: [0.into(), 0.into()],
        tcp_read: 0.into(),
        tcp_written: 0.into(),
        resends_from: 0.into(),
    };
    let written = Line(Written { offset: 0.into(), origin: 0.into() });
    Side { written, consumed: Line(0.into()), waits: Line(0.into()), status: Line(status) }
}

pub struct PeerBell<'a>(&'a Memory, usize);

impl Bell for PeerBell<'_> {
    fn ring(&self) {
        let Self(memory, peer) = *self;
        memory.bells[peer].store(true, Relaxed);
        let sleeper = memory.sleepers[peer].lock().unwrap().take();
        if let Some(sleeper) = sleeper {
            sleeper.unpark();
        }
    }
}

/// The byte at each stream offset is that offset plus one.
pub struct End<'a> {
    pub protocol: Protocol<'a, PeerBell<'a>, STEP, FRONT>,
    memory: &'a Memory,
    side: usize,
}

impl<'a> End<'a> {
    fn new(memory: &'a Memory, side: usize) -> Self {
        let protocol = Protocol::new(&memory.header, side, RING_SIZE, LOW_WATER, PeerBell(memory, 1 - side));
        Self { protocol, memory, side }
    }

    pub fn write(&mut self, len: usize) -> usize {
        let (ring, mut byte_value) = (&self.memory.rings[self.side], self.protocol.offsets().0 as u8);
        self.protocol.write(len, |position, count| {
            for at in position as usize..position as usize + count {
                byte_value += 1;
                // SAFETY: loom checks that nothing races with this.
                ring[at % RING_SIZE].with_mut(|byte| unsafe { *byte = byte_value });
            }
            true
        })
    }

    pub fn read(&mut self, len: usize, peek: bool) -> usize {
        let (ring, (_, before)) = (&self.memory.rings[1 - self.side], self.protocol.offsets());
        let mut byte_value = before as u8;
        let count = self.protocol.read(len, peek, |position, count| {
            for at in (0..count).map(|index| index.wrapping_add(position as usize)) {
                byte_value += 1;
                // SAFETY: loom checks that nothing races with this.
                assert_eq!(ring[at % RING_SIZE].with(|byte| unsafe { *byte }), byte_value);
            }
            true
        });
        assert_eq!(self.protocol.offsets().1 - before, if peek { 0 } else { count as u64 });
        count
    }

    /// Tries, arms, tries again and sleeps, as a blocking call does. loom reports a lost wake-up as a deadlock.
    pub fn wait(&mut self, events: u32, mut is_done: impl FnMut(&mut Self) -> bool) {
        while !is_done(self) {
            self.protocol.arm(events);
            if is_done(self) {
                return;
            }
            while !self.memory.bells[self.side].swap(false, Relaxed) {
                *self.memory.sleepers[self.side].lock().unwrap() = Some(thread::current());
                thread::park();
            }
        }
    }
}

/// Runs the two ends against each other in every order with up to three preemptions, or `LOOM_MAX_PREEMPTIONS`.
pub fn check(first: fn(&mut End), second: fn(&mut End)) {
    compare(first, second, |(), ()| {});
}

/// As [`check`], and lets `judge` see what both ends have found.
pub fn compare<T: Send + 'static>(first: fn(&mut End) -> T, second: fn(&mut End) -> T, judge: fn(T, T)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(move || {
        let memory = Arc::new(Memory {
            header: Header { sides: [side(), side()], lease: Line(Default::default()) },
            rings: Default::default(),
            bells: Default::default(),
            sleepers: Default::default(),
        });
        let run = move |memory: Arc<Memory>, side: usize| {
            let mut end = End::new(&memory, side);
            let found = [first, second][side](&mut end);
            assert!(end.protocol.fault.is_empty());
            found
        };
        let shared = memory.clone();
        let peer = thread::spawn(move || run(shared, 1));
        judge(run(memory, 0), peer.join().unwrap());
    });
}
