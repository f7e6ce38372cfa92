//! Any control messages, on TCP and on a lane of either kind, cause no panic and no hang. Nonsense ends in a reset.

#![no_main]

use std::sync::{Arc, Mutex, MutexGuard};

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use libfuzzer_sys::fuzz_target;
use sidelane_core::device::Fabric;
use sidelane_core::lane::{Kind, Lane, Traits, WakeFor, rdma, shm};
use sidelane_core::sys::buffers::{Sink, Source};
use sidelane_core::sys::fd::Fd;
use sidelane_core::wire::rdma::{Hello, Immediate, Message};
use sidelane_core::wire::{Flags, Record, Status, is_ring_size};
use sidelane_fuzz::{Input, PAYLOAD, Peer, RING_SIZE, Subject};

#[derive(Arbitrary, Debug)]
enum Move {
    Hello([u8; Hello::LEN]),
    Message([u8; Message::LEN]),
    Record([u8; Record::LEN]),
    Credit(u32),
    Payload(u16),
    Fail { is_broken: bool },
    Delay(bool),
}

/// Offsets stay within the rings, since each real lane checks them itself. The status is anything.
#[derive(Default)]
struct State {
    kind: Option<&'static Kind>,
    status: Status,
    fault: Flags,
    is_delayed: bool,
    peer_consumed: u64,
    held: usize,
    consumed: u64,
    unread: usize,
}

#[derive(Clone, Default)]
struct Scripted(Arc<Mutex<State>>);

impl Scripted {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl Peer for Scripted {
    type Move = Move;

    fn connect(&mut self, variant: u8) -> Box<dyn Lane> {
        *self = Self::default();
        self.state().kind = Some(if variant.is_multiple_of(2) { &shm::KIND } else { rdma::kind(Fabric::Roce) });
        Box::new(self.clone())
    }

    fn show(&mut self, status: Status) {
        self.state().status = status;
    }

    fn make(&mut self, action: Move) {
        let mut state = self.state();
        match action {
            Move::Hello(bytes) => {
                if let Some(hello) = Hello::decode(&bytes) {
                    assert!(is_ring_size(hello.ring.len as usize));
                    assert_eq!(hello.encode(), bytes);
                }
            }
            Move::Message(bytes) => {
                let Some(message) = Message::decode(&bytes) else { return };
                assert_eq!(Message::decode(&message.encode()), Some(message));
                if let Message::Status(status) = message {
                    assert!(!status.flags.intersects(Flags::DOWN | Flags::BROKEN));
                    state.status = status;
                }
            }
            Move::Record(bytes) => {
                let nonce = &state.status.nonce;
                if let Some(record) = Record::decode(&bytes, nonce) {
                    assert!(bytes.starts_with(nonce));
                    assert_eq!(Record::decode(&record.encode(nonce), nonce), Some(record));
                }
            }
            Move::Credit(bits) => {
                let credit = Immediate::decode(bits);
                assert_eq!(credit.encode(), bits << 2 >> 2);
                let freed = state.held.min(credit.bytes as usize);
                state.held -= freed;
                state.peer_consumed += freed as u64;
            }
            Move::Payload(len) => state.unread = RING_SIZE.min(state.unread + usize::from(len)),
            Move::Fail { is_broken } => state.fault |= if is_broken { Flags::BROKEN } else { Flags::DOWN },
            Move::Delay(is_delayed) => state.is_delayed = is_delayed && state.kind != Some(&shm::KIND),
        }
    }
}

impl Lane for Scripted {
    fn traits(&self) -> Traits {
        Traits {
            kind: self.state().kind.unwrap(),
            capacity: RING_SIZE,
            identity: 1,
            peer_identity: 2,
            seals_second: false,
            peer_process: None,
        }
    }

    fn refresh(&mut self) -> Flags {
        let state = self.state();
        state.status.flags | state.fault
    }

    fn peer_status(&self) -> Status {
        self.state().status
    }

    fn publish(&mut self, _: Status) {}

    fn write(&mut self, from: &mut Source) -> usize {
        let mut state = self.state();
        let count = from.remaining().min(RING_SIZE - state.held);
        from.advance(count);
        state.held += count;
        count
    }

    fn is_writable(&mut self) -> bool {
        RING_SIZE - self.state().held >= RING_SIZE / 4
    }

    fn unconsumed(&mut self) -> (u64, usize) {
        let state = self.state();
        (state.peer_consumed, state.held)
    }

    fn recall(&mut self, to: &mut Vec<u8>) -> u64 {
        let (offset, held) = self.unconsumed();
        to.extend_from_slice(&[0; RING_SIZE][..held]);
        offset
    }

    fn read(&mut self, into: &mut Sink, peek: bool) -> usize {
        let mut state = self.state();
        let count = into.fill(&[PAYLOAD; RING_SIZE][..state.unread]);
        if !peek {
            state.unread -= count;
            state.consumed += count as u64;
        }
        count
    }

    fn unread(&mut self) -> (u64, usize) {
        let state = self.state();
        (state.consumed, state.unread)
    }

    fn bell(&self) -> Fd {
        Fd::NONE
    }

    fn arm(&mut self, _: WakeFor) {}

    fn clear_bell(&mut self) {}

    fn confirm(&mut self) -> bool {
        !self.state().is_delayed
    }

    fn is_backed_up(&self) -> bool {
        self.state().is_delayed
    }
}

fuzz_target!(|input: Input<Move>| {
    let mut subject = Subject::<Scripted>::run(input);
    subject.expect_reset_after(|_, socket| socket.deliver(&[0xff; Record::LEN]));
    subject.expect_close_to_end();
});
