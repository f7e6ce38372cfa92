//! The stream under test, the steps that the fuzzer chooses from, and what must hold after any of them.

use std::time::Duration;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use sidelane_core::durations::Timeouts;
use sidelane_core::lane::{Caller, Lane};
use sidelane_core::stream::{Attempt, Policy, Receiver, SendTerms, Sender, Start, Stream, Successor, Tracked};
use sidelane_core::sys::Errno;
use sidelane_core::sys::buffers::{Sink, Source};
use sidelane_core::sys::poll::Events;
use sidelane_core::wire::{Flags, Reason, Record, Status};

use crate::socket::Socket;

pub const RING_SIZE: usize = 16 << 10;
/// Every byte that the peer puts on a lane.
pub const PAYLOAD: u8 = b'p';
static OUR_BYTES: [u8; 1 << 16] = [b'o'; 1 << 16];

/// The other end of the lane.
pub trait Peer: Default {
    type Move: for<'a> Arbitrary<'a>;

    /// Makes a new lane, to which all later calls apply.
    fn connect(&mut self, variant: u8) -> Box<dyn Lane>;
    fn show(&mut self, status: Status);
    fn make(&mut self, action: Self::Move);
}

#[derive(Arbitrary, Debug)]
pub struct Input<M> {
    start: u8,
    steps: Vec<Step<M>>,
}

/// Nonces and counts are given in short forms, so that the fuzzer finds the right ones as well as the wrong.
#[derive(Arbitrary, Debug)]
enum Step<M> {
    Lane(M),
    Connect(u8),
    /// All of an honest peer's part in a switch.
    Switch(u8),
    Status {
        flags: u16,
        nonce: bool,
        count_error: i8,
        reason: u8,
    },
    Seal {
        nonce: bool,
        is_honest: bool,
    },
    Marker {
        nonce: bool,
        offset: u64,
        shift: u8,
        consumed: u32,
        is_final: bool,
        reason: u8,
        len: u8,
    },
    Bytes(Vec<u8>),
    Fin,
    Reset,
    Room(u16),
    Wait(u16),
    Advance,
    Bell,
    LaneDown,
    Close,
    Program(Call),
}

#[derive(Arbitrary, Debug)]
enum Call {
    /// While a buffer is lent, each of these is another try of the call that has lent it.
    Send {
        len: u16,
        may_offer: bool,
    },
    Receive {
        len: u16,
        peek: bool,
        is_asynchronous: bool,
    },
    SendShort(u16),
    ReceiveShort(u16),
    LimitSending(u16),
    Poll,
    Shutdown(u8),
    HandBack {
        escapes: bool,
    },
    Release {
        escapes: bool,
    },
}

pub struct Subject<P> {
    peer: P,
    /// What an honest seal says, for the latest lane.
    peer_identity: u64,
    stream: Tracked,
    socket: Socket,
    sender: Sender,
    unsent: &'static [u8],
    receiver: Receiver,
    /// It comes after the stream, and so outlives any loan.
    room: Vec<u8>,
    is_closed: bool,
}

impl<P: Peer> Subject<P> {
    pub fn run(input: Input<P::Move>) -> Self {
        let timeouts = Timeouts {
            switch: Duration::from_millis(20),
            stall: Duration::from_secs(1),
            end: Duration::from_millis(10),
        };
        let policy = Policy {
            start: [Start::Eager, Start::Lazy, Start::Required][usize::from(input.start % 3)],
            first_wait: Duration::from_millis(200),
            timeouts,
            timeouts_on_host: timeouts,
            handshake_timeout: Duration::from_secs(5),
            ring_size: RING_SIZE << (input.start >> 7),
            switch_bytes: 64,
            switch_calls: 2,
            switch_age: Duration::from_secs(1),
        };
        let mut socket = Socket::default();
        socket.room = 1 << 20;
        let stream = Tracked::new(Stream::new(policy, socket.now));
        let mut subject = Self {
            peer: P::default(),
            peer_identity: 0,
            stream,
            socket,
            sender: Sender::default(),
            unsent: &[],
            receiver: Receiver::default(),
            room: Vec::new(),
            is_closed: false,
        };
        for step in input.steps {
            if subject.is_closed && subject.stream.is_settled() {
                break;
            }
            subject.step(step);
        }
        subject
    }

    fn step(&mut self, step: Step<P::Move>) {
        let Self { stream, socket, peer, .. } = self;
        match step {
            Step::Lane(action) => peer.make(action),
            Step::Connect(variant) => {
                stream.engage(socket);
                if stream.needs().seeking {
                    let lane = peer.connect(variant);
                    self.peer_identity = lane.traits().peer_identity;
                    stream.handle_search_result(socket, Ok(lane));
                }
            }
            Step::Switch(variant) => {
                let flags = (Flags::SHOWN | Flags::DRAINED | Flags::SEALED | Flags::LIVE).bits() as u16;
                self.step(Step::Connect(variant));
                self.step(Step::Status { flags, nonce: true, count_error: 0, reason: 0 });
                self.step(Step::Advance);
                self.step(Step::Seal { nonce: true, is_honest: true });
                self.step(Step::Advance);
            }
            Step::Status { flags, nonce, count_error, reason } => peer.show(Status {
                flags: Flags::from_peer(flags.into()),
                nonce: [nonce.into(); 16],
                tcp_read: socket.written.wrapping_add_signed(count_error.into()),
                tcp_written: socket.arrived,
                reason: Reason::from_code(reason),
            }),
            Step::Seal { nonce, is_honest } => {
                let identity = self.peer_identity.wrapping_add((!is_honest).into());
                socket.deliver(&Record::Seal { identity }.encode(&[nonce.into(); 16]));
            }
            Step::Marker { nonce, offset, shift, consumed, is_final, reason, len } => {
                let reason = Reason::from_code(reason).unwrap_or(Reason::Stalled);
                let marker = Record::Marker { offset: offset.unbounded_shr(shift.into()), reason, consumed, is_final };
                socket.deliver(&marker.encode(&[nonce.into(); 16])[..Record::LEN.min(len.into())]);
            }
            Step::Bytes(bytes) => socket.deliver(&bytes),
            Step::Fin => socket.has_fin = true,
            Step::Reset => socket.deliver_reset(),
            Step::Room(room) => socket.room = room.into(),
            Step::Wait(milliseconds) => {
                socket.now = socket.now + Duration::from_millis(milliseconds.into());
                if stream.needs().deadline.is_some_and(|deadline| deadline <= socket.now) {
                    stream.handle_timeout(socket);
                }
            }
            Step::Advance => stream.advance(socket),
            Step::Bell => stream.handle_bell(socket),
            Step::LaneDown => stream.handle_lane_down(socket),
            Step::Close | Step::Program(_) if self.is_closed => {}
            Step::Close => {
                self.is_closed = true;
                stream.close(socket);
            }
            Step::Program(call) => self.call(call),
        }
    }

    fn call(&mut self, call: Call) {
        let Self { stream, socket, .. } = self;
        let reason = |escapes| if escapes { Reason::Exec } else { Reason::Forked };
        match call {
            Call::Send { len, may_offer } => self.send(len.into(), may_offer),
            Call::Receive { len, peek, is_asynchronous } => {
                let caller = if is_asynchronous && !peek { Caller::Asynchronous } else { Caller::Blocking };
                let _ = self.receive(len.into(), if peek { libc::MSG_PEEK } else { 0 }, caller);
            }
            Call::SendShort(len) => {
                _ = Source::new(&OUR_BYTES[..len.into()]).as_piece().map(|it| stream.send_short(it))
            }
            Call::ReceiveShort(len) => {
                let mut bytes = vec![0; len.into()];
                let count = Sink::new(&mut bytes).as_piece().map_or(0, |room| stream.receive_short(room).count);
                assert!(bytes[..count].iter().all(|&byte| byte == PAYLOAD));
            }
            Call::LimitSending(limit) => {
                let Stream { output, session, .. } = &mut **stream;
                output.set_limit(session, limit.into());
            }
            Call::Poll => {
                stream.edges(socket);
                stream.arm(Events::IN | Events::OUT);
                stream.poll(socket, Events::IN | Events::OUT | Events::RDHUP);
                assert!(stream.unread(socket).in_library - stream.offered() <= RING_SIZE);
            }
            Call::Shutdown(how) => drop(stream.shutdown(socket, i32::from(how % 3))),
            Call::HandBack { escapes } => stream.hand_back(socket, reason(escapes)),
            Call::Release { escapes } => {
                stream.release(socket, if escapes { Successor::Other } else { Successor::Itself }, reason(escapes))
            }
        }
    }

    fn send(&mut self, len: usize, may_offer: bool) {
        if self.sender.lent().is_none() {
            self.sender = Sender::default();
            self.unsent = &OUR_BYTES[..len];
        }
        let terms = SendTerms { zcopy_threshold: may_offer.then_some(1), ..SendTerms::default() };
        let writes = std::iter::once(Source::new(self.unsent));
        // SAFETY: the bytes are static.
        let (count, _) = unsafe { self.sender.try_send(&mut self.stream, &mut self.socket, writes, terms) };
        self.unsent = self.unsent.get(count..).expect("a send counts no more than it was given");
    }

    fn receive(&mut self, len: usize, flags: i32, caller: Caller) -> Attempt<usize> {
        let was_lent = self.receiver.has_begun();
        if !was_lent {
            self.receiver = Receiver::default();
            self.room = vec![0; len];
        }
        let by_tcp = self.stream.accounts.received.tcp;
        let into = Sink::new(&mut self.room);
        // SAFETY: the buffer is replaced only when it is not lent.
        let count = unsafe { self.receiver.try_receive(&mut self.stream, &mut self.socket, &into, (flags, caller)) }?;
        let bytes = self.room.get(..count).expect("a receive counts no more than it has room for");
        if flags == 0 && self.stream.accounts.received.tcp == by_tcp {
            assert!(bytes.iter().all(|&byte| byte == PAYLOAD), "bytes that the peer could not have written");
        }
        Ok(count)
    }

    /// If the stream is still on a lane, `spoil` must end it in a reset that the program sees.
    pub fn expect_reset_after(&mut self, spoil: impl FnOnce(&mut P, &mut Socket)) {
        let Self { stream, socket, peer, .. } = self;
        stream.advance(socket);
        if !self.is_closed && stream.is_live() && stream.delegated().is_empty() && socket.read_since_seal == 0 {
            spoil(peer, socket);
            // A lane checks the peer's offset when it next needs it.
            stream.unread(socket);
            stream.advance(socket);
            assert!(socket.is_reset_by_us);
            assert_eq!(stream.accounts.reason(), Some(Reason::BadPeer));
            // A transfer that was complete before still counts.
            let first = self.receive(1, 0, Caller::Blocking);
            let outcome = if first.is_ok_and(|count| count != 0) && self.stream.accounts.received.zcopy != 0 {
                self.receive(1, 0, Caller::Blocking)
            } else {
                first
            };
            assert_eq!(outcome, Err(Errno::CONNRESET.into()));
        }
    }

    /// Whatever the peer has done, a close ends though it says no more, unless that would lose bytes.
    pub fn expect_close_to_end(mut self) {
        self.socket.room = usize::MAX;
        self.step(Step::Close);
        for _ in 0..10 {
            self.step(Step::Advance);
            if self.stream.is_settled() {
                return;
            }
            self.step(Step::Wait(5000));
        }
        // Only the marker that follows a notice says where accepted bytes must be sent again from.
        assert!(self.stream.output.awaits_marker_to_resend(), "the close never ends");
    }
}
