//! The real rdma lane, on a device whose peer sends anything. The lane never panics or hangs, and never makes the
//! device touch memory that is not registered. Nonsense ends in a reset.

#![no_main]

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use libfuzzer_sys::fuzz_target;
use sidelane_core::device::{Access, BATCH, Completion, Device, Fabric, Grant, Keys, Monitored, Region, WorkRequest};
use sidelane_core::lane::Lane;
use sidelane_core::lane::rdma::{
    Introduction, LaneSize, Options, PooledResources, ROOM_FOR_DIRECT_RECEIVES, Resources, Unconnected,
};
use sidelane_core::sys::Result;
use sidelane_core::sys::clock::Instant;
use sidelane_core::sys::fd::Fd;
use sidelane_core::wire::Status;
use sidelane_core::wire::rdma::{Capabilities, Immediate, Message, Remote, Sequence};
use sidelane_fuzz::{Input, PAYLOAD, Peer, RING_SIZE, Subject};

const GRANT: Grant = Grant {
    fabric: Fabric::InfiniBand,
    sends: 72,
    receives: 24,
    extra_receives: ROOM_FOR_DIRECT_RECEIVES,
    inline: 0,
    is_software: false,
};

/// Numbers are short, so that the fuzzer finds the right ones as well as the wrong.
#[derive(Arbitrary, Debug)]
enum Move {
    Write {
        len: u16,
        bytes: u16,
        receives: u8,
    },
    Offer {
        id: u8,
        len: u16,
    },
    Target {
        id: u8,
        len: u16,
    },
    DirectReceive {
        id: u8,
        len: u16,
        number: u8,
    },
    /// Uses up the receives before the lane's next direct receive, and then that with so many bytes, or with its own length.
    ReachLanding(Option<u16>),
    Filled(u16),
    /// Fills the target that the lane has opened last.
    FillTarget,
    Decline(u8),
    Placed(u16),
    Withdraw,
    Raw {
        bytes: [u8; Message::LEN],
        len: u32,
        immediate: u32,
    },
    Repeat,
    Acknowledge,
    Unexpected,
    Fail,
}

#[derive(Default)]
struct State {
    regions: BTreeMap<u32, Range<usize>>,
    last_key: u32,
    /// Each with whether it is a direct receive.
    receives: VecDeque<(usize, bool)>,
    completions: VecDeque<Completion>,
    /// The signalled requests that are not complete yet.
    signalled: VecDeque<u64>,
    last_target: u32,
    sequence: Sequence,
    has_windows: bool,
}

#[derive(Clone, Default)]
struct Scripted(Arc<Mutex<State>>);

struct Registered(Scripted, u32);

impl Region for Registered {
    fn keys(&self) -> Keys {
        Keys { local: self.1, remote: self.1 }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.0.state().regions.remove(&self.1);
    }
}

/// No buffer is monitored.
enum Never {}

impl Monitored for Never {
    fn is_void(&self) -> bool {
        match *self {}
    }

    fn is_valid(&self) -> bool {
        match *self {}
    }
}

impl Scripted {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn check(&self, key: u32, range: &Range<usize>) {
        let is_inside = |region: &Range<usize>| region.start <= range.start && range.end <= region.end;
        assert!(self.state().regions.get(&key).is_some_and(is_inside), "access to memory that is not registered");
    }

    /// The peer fills all that it may write to.
    ///
    /// # Safety
    /// The memory is writable.
    unsafe fn open(&self, range: Range<usize>) {
        self.state().last_target = range.len() as u32;
        // SAFETY: the caller passes writable memory.
        unsafe { (range.start as *mut u8).write_bytes(PAYLOAD, range.len()) };
    }

    /// A card completes only a receive that has been posted.
    fn deliver(&self, len: u32, immediate: Immediate, bytes: [u8; Message::LEN]) {
        let mut state = self.state();
        if let Some((slot, is_direct)) = state.receives.pop_front() {
            if !is_direct {
                // SAFETY: the lane has posted the slot, and the device is not dropped yet.
                unsafe { (slot as *mut [u8; Message::LEN]).write(bytes) };
            }
            let immediate = Some(state.sequence.tag(immediate));
            state.completions.push_back(Completion::Arrived { len, immediate });
        }
    }

    fn send(&self, message: Message) {
        self.deliver(Message::LEN as u32, Immediate { is_send: true, ..Immediate::default() }, message.encode());
    }
}

/// The lane's handle on the device.
struct Card(Scripted);

impl Drop for Card {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Device for Card {
    type Region = Registered;
    type Window = ();
    type Monitored = Never;

    fn grant(&self) -> Grant {
        GRANT
    }

    fn number(&self) -> u32 {
        1
    }

    fn now(&self) -> Instant {
        Instant::default() + Duration::from_secs(1)
    }

    unsafe fn register(&self, range: Range<usize>, access: Access) -> Result<Registered> {
        if access == Access::RemoteWrite {
            // SAFETY: the lane has registered the range for the peer to write to, so it is writable.
            unsafe { self.0.open(range.clone()) };
        }
        let state = &mut *self.0.state();
        state.last_key += 1;
        state.regions.insert(state.last_key, range);
        Ok(Registered(self.0.clone(), state.last_key))
    }

    fn monitor(&mut self, _: Range<usize>) -> Option<Never> {
        None
    }

    fn takes_buffers(&self) -> bool {
        true
    }

    fn can_pin(&self, _: &Range<usize>) -> bool {
        true
    }

    fn new_window(&self) -> Option<()> {
        self.0.state().has_windows.then_some(())
    }

    unsafe fn post(&self, requests: &[WorkRequest]) -> Result<()> {
        for request in requests {
            self.0.check(request.local_key, &(request.start..request.start + request.len as usize));
            self.0.state().signalled.extend(request.is_signalled.then_some(request.id));
        }
        Ok(())
    }

    unsafe fn bind(&self, _: u64, _: &mut (), to: &Registered, range: Range<usize>) -> Result<u32> {
        self.0.check(to.1, &range);
        // SAFETY: the lane binds a window only to a range that the peer may write to.
        unsafe { self.0.open(range) };
        Ok(to.1)
    }

    fn invalidate(&self, id: u64, _: u32) -> Result<()> {
        self.0.state().signalled.push_back(id);
        Ok(())
    }

    unsafe fn post_receives(&self, buffers: impl Iterator<Item = (Range<usize>, u32)>) -> Result<()> {
        for (range, local_key) in buffers {
            self.0.check(local_key, &range);
            // The lane's own memory has the first two keys.
            let is_direct = local_key > 2;
            self.0.state().receives.push_back((range.start, is_direct));
            if is_direct {
                // SAFETY: the lane keeps a posted receive's buffer writable until it completes.
                unsafe { self.0.open(range) };
            }
        }
        Ok(())
    }

    fn poll(&self) -> impl ExactSizeIterator<Item = Completion> + use<> {
        let completions = &mut self.0.state().completions;
        completions.drain(..completions.len().min(BATCH)).collect::<Vec<_>>().into_iter()
    }

    fn bell(&self) -> Fd {
        Fd::NONE
    }

    fn arm(&self) {}

    fn take_bell_event(&self) -> bool {
        true
    }

    fn alarm(&self) -> Fd {
        Fd::NONE
    }

    fn stop(&self) {
        let mut state = self.0.state();
        state.receives.clear();
        state.signalled.clear();
    }
}

impl Peer for Scripted {
    type Move = Move;

    fn connect(&mut self, variant: u8) -> Box<dyn Lane> {
        *self = Self::default();
        self.state().has_windows = variant.is_multiple_of(2);
        let options = Options {
            locked_memory: 1 << 30,
            mtu: 5,
            spin: Duration::ZERO,
            is_threshold_fixed: true,
            smallest_target: 16,
            largest_piece: 4 << 10,
            hosts: [0; 2],
            seals_second: false,
        };
        let ring = Remote { address: u64::MAX, key: 0, len: RING_SIZE as u32 };
        let mut capabilities = Capabilities::TAKES_OFFERS;
        capabilities.set(Capabilities::POSTS_DIRECT_RECEIVES, variant & 2 != 0);
        let peer = Introduction { ring, number: 2, capabilities, mtu: 5 };
        let lane_size = LaneSize { ring_size: RING_SIZE, queues: GRANT, queue_bytes: 0 };
        let resources =
            PooledResources::new(Resources::new(Card(self.clone()), lane_size, options.locked_memory).unwrap(), drop);
        Unconnected::new(resources, options).unwrap().connect(peer, Arc::default(), Duration::from_millis(1))
    }

    fn show(&mut self, status: Status) {
        self.send(Message::Status(status));
    }

    fn make(&mut self, action: Move) {
        const NOTHING: [u8; Message::LEN] = [0; Message::LEN];
        match action {
            Move::Write { len, bytes, receives } => {
                let credit = Immediate { bytes: bytes.into(), is_send: false, receives: receives.into() };
                self.deliver(len.into(), credit, NOTHING);
            }
            Move::Offer { id, len } => self.send(Message::Offer { id: id.into(), len: len.into() }),
            Move::Target { id, len } => {
                self.send(Message::Target { id: id.into(), buffer: Remote { address: 0, key: 0, len: len.into() } });
            }
            Move::DirectReceive { id, len, number } => {
                self.send(Message::DirectReceive { id: id.into(), len: len.into(), number: number.into() })
            }
            Move::ReachLanding(len) => {
                let (ahead, whole) = {
                    let state = self.state();
                    (state.receives.iter().position(|receive| receive.1), state.last_target)
                };
                (0..ahead.unwrap_or(0)).for_each(|_| self.deliver(0, Immediate::default(), NOTHING));
                let len = len.map_or(whole, u32::from);
                self.deliver(len, Immediate { is_send: len != 0, ..Immediate::default() }, NOTHING);
            }
            Move::Filled(len) => self.send(Message::Filled { len: len.into() }),
            Move::FillTarget => {
                let len = self.state().last_target;
                self.send(Message::Filled { len });
            }
            Move::Decline(id) => self.send(Message::Decline { id: id.into() }),
            Move::Placed(len) => self.send(Message::Placed { len: len.into() }),
            Move::Withdraw => self.send(Message::Withdraw),
            Move::Raw { bytes, len, immediate } => self.deliver(len, Immediate::decode(immediate), bytes),
            Move::Repeat => {
                let state = &mut *self.state();
                let last = state.completions.back().filter(|last| matches!(last, Completion::Arrived { .. })).copied();
                state.completions.extend(last.filter(|_| state.receives.pop_front().is_some()));
            }
            Move::Acknowledge => {
                let state = &mut *self.state();
                state.completions.extend(state.signalled.drain(..).map(|id| Completion::Sent { id }));
            }
            Move::Unexpected => self.state().completions.push_back(Completion::Arrived { len: 0, immediate: None }),
            Move::Fail => self.state().completions.push_back(Completion::Failed),
        }
    }
}

fuzz_target!(|input: Input<Move>| {
    let mut subject = Subject::<Scripted>::run(input);
    subject.expect_reset_after(|peer, _| peer.make(Move::Unexpected));
    subject.expect_close_to_end();
});
