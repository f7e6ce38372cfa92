//! A real shm lane whose peer scribbles on the shared header between calls stays inside its rings, and never panics
//! or hangs. An impossible offset ends in a reset.

#![no_main]

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use libfuzzer_sys::fuzz_target;
use sidelane_core::config::Settings;
use sidelane_core::lane::Lane;
use sidelane_core::rules::Role;
use sidelane_core::sys::memory::Mapping;
use sidelane_core::sys::private::PrivateFd;
use sidelane_core::sys::{net, rights};
use sidelane_core::transport::{Endpoints, LaneParams, Outcome, Shm, Transport};
use sidelane_core::wire::Status;
use sidelane_core::wire::shm::{HEADER_LEN, Header, rendezvous_name};
use sidelane_fuzz::{Input, PAYLOAD, Peer, RING_SIZE, Subject};

#[derive(Arbitrary, Debug)]
enum Move {
    Scribble {
        at: u16,
        word: u64,
    },
    Write(i16),
    Consume(i16),
    /// Fills the ring, or empties the lane's, give or take a few bytes: chance alone rarely lands beside a bound.
    Fill(i8),
    Empty(i8),
    Wait(u8),
    Ring,
    HangUp,
}

/// The dialler's end of a lane.
struct Dialled {
    mapping: Mapping,
    bell: Option<PrivateFd>,
}

impl Dialled {
    fn header(&self) -> &Header {
        // SAFETY: the mapping starts with a header, which is all atomics.
        unsafe { &*self.mapping.at(0).cast() }
    }
}

impl Drop for Dialled {
    fn drop(&mut self) {
        // SAFETY: the range is the dialler's ring, and no lane call is under way.
        let ring = unsafe { std::slice::from_raw_parts(self.mapping.at(HEADER_LEN), RING_SIZE) };
        assert!(ring == [PAYLOAD; RING_SIZE], "the lane wrote to its peer's ring");
    }
}

#[derive(Default)]
struct Scribbler(Option<Dialled>);

impl Peer for Scribbler {
    type Move = Move;

    fn connect(&mut self, _: u8) -> Box<dyn Lane> {
        // The addresses only name a unix socket, which must differ between fuzzers that run side by side.
        let [local, peer] = [std::process::id(), 0].map(|bits| SocketAddr::from((Ipv4Addr::from_bits(bits), 0)));
        let endpoints = Endpoints { role: Role::Client, local, peer };
        let params = LaneParams::new(endpoints, Settings::default());
        let mut listener = Shm.start(&params).unwrap();
        assert!(matches!(listener.step(), Outcome::Waiting));

        let line = net::dial(&rendezvous_name(local, peer)).unwrap();
        let [own, reply_socket] = net::unix_pair().unwrap();
        rights::send(line.get(), &(RING_SIZE as u32).to_le_bytes(), [reply_socket.get()]).unwrap();
        let Outcome::Found(lane) = listener.step() else { panic!("the listener refused a good reply socket") };

        let [file, bell] = rights::receive(own.get(), &mut [0]).unwrap().unwrap();
        let mapping = Mapping::of_file(file.get(), HEADER_LEN + 2 * RING_SIZE).unwrap();
        // SAFETY: the range is the dialler's ring.
        unsafe { mapping.at(HEADER_LEN).write_bytes(PAYLOAD, RING_SIZE) };
        self.0 = Some(Dialled { mapping, bell: PrivateFd::duplicate(bell.get()).ok() });
        lane
    }

    fn show(&mut self, status: Status) {
        let Some(dialled) = &self.0 else { return };
        let shared = &dialled.header().sides[0].status.0;
        let nonce = u128::from_le_bytes(status.nonce);
        shared.nonce[0].store(nonce as u64, Relaxed);
        shared.nonce[1].store((nonce >> 64) as u64, Relaxed);
        shared.tcp_read.store(status.tcp_read, Relaxed);
        shared.reason.store(status.reason.map_or(0, |reason| reason as u32), Relaxed);
        shared.flags.store(status.flags.bits(), Relaxed);
    }

    fn make(&mut self, action: Move) {
        let Some(dialled) = &mut self.0 else { return };
        let [ours, theirs] = &dialled.header().sides;
        match action {
            Move::Scribble { at, word } => {
                let at = usize::from(at) * size_of::<u64>() % size_of::<Header>();
                // SAFETY: the word is aligned and inside the header, and no lane call is under way.
                unsafe { dialled.mapping.at(at).cast::<u64>().write_volatile(word) };
            }
            Move::Write(count) => _ = ours.written.0.offset.fetch_add(count as u64, Relaxed),
            Move::Consume(count) => _ = ours.consumed.0.fetch_add(count as u64, Relaxed),
            Move::Fill(error) => {
                let full = theirs.consumed.0.load(Relaxed).wrapping_add(RING_SIZE as u64);
                ours.written.0.offset.store(full.wrapping_add_signed((error % 3).into()), Relaxed);
            }
            Move::Empty(error) => {
                ours.consumed
                    .0
                    .store(theirs.written.0.offset.load(Relaxed).wrapping_add_signed((error % 3).into()), Relaxed);
            }
            Move::Wait(events) => ours.waits.0.store(events.into(), Relaxed),
            Move::Ring => _ = dialled.bell.as_ref().map(|bell| net::send(bell.get(), &[0])),
            Move::HangUp => dialled.bell = None,
        }
    }
}

fuzz_target!(|input: Input<Move>| {
    let mut subject = Subject::<Scribbler>::run(input);
    subject.expect_reset_after(|peer, _| peer.make(Move::Scribble { at: 0, word: 1 << 63 }));
    subject.expect_close_to_end();
});
