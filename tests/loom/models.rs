//! Compiles the library's own source of the shm protocol over loom's atomics, and checks it.

mod end;
#[path = "../../src/lane/shm/protocol.rs"]
mod protocol;

#[allow(dead_code, reason = "the models use only the header")]
#[path = "../../src/wire"]
mod wire {
    mod reason;
    pub mod shm;
    mod status;

    pub use loom::sync::atomic;
    pub use reason::Reason;
    pub use status::{Flags, Parting, Status};

    type Nonce = [u8; 16];
    const VERSION: u8 = 0;
}

use end::{End, RING_SIZE, check, compare};
use wire::shm::{WAITS_FOR_DATA, WAITS_FOR_ROOM};
use wire::{Flags, Parting, Reason, Status};

const ENDED: Status = Status { flags: Flags::ENDED, nonce: [7; 16], tcp_written: 9, reason: Some(Reason::Stalled) };

fn receive(end: &mut End, mut len: usize) {
    end.wait(WAITS_FOR_DATA, |end| {
        len -= end.read(len, false);
        len == 0
    });
}

#[test]
fn bytes_are_seen_only_after_they_are_written() {
    check(
        |writer| assert_eq!(writer.write(3), 3),
        |reader| {
            let peeked = reader.read(3, true);
            assert!(reader.read(3, false) >= peeked);
        },
    );
}

#[test]
fn bytes_are_not_overwritten_before_they_are_consumed() {
    check(
        |writer| {
            assert_eq!(writer.write(RING_SIZE), RING_SIZE);
            writer.write(3);
            assert!(writer.protocol.unconsumed().1 <= RING_SIZE);
        },
        |reader| {
            reader.read(3, false);
            reader.read(3, false);
        },
    );
}

#[test]
fn a_ring_starts_again_only_once_it_is_empty() {
    check(
        |writer| {
            for _ in 0..3 {
                let was_empty = writer.protocol.unconsumed().1 == 0;
                assert_eq!(writer.write(1), 1);
                assert!(!was_empty || writer.protocol.place(writer.protocol.offsets().0) == 1);
            }
        },
        |reader| (0..3).for_each(|_| _ = reader.read(1, false)),
    );
}

#[test]
fn a_sleeping_reader_is_woken_by_each_write() {
    check(|writer| assert_eq!(writer.write(1) + writer.write(1), 2), |reader| receive(reader, 2));
}

#[test]
fn a_sleeping_reader_is_woken_by_a_write_in_steps() {
    check(|writer| assert_eq!(writer.write(3), 3), |reader| receive(reader, 3));
}

#[test]
fn a_sleeping_reader_is_woken_by_a_write_that_fills_the_ring() {
    check(|writer| assert!(writer.write(RING_SIZE + 1) >= RING_SIZE), |reader| receive(reader, RING_SIZE));
}

#[test]
fn a_sleeping_writer_is_woken_at_the_low_water_mark() {
    check(
        |writer| {
            writer.write(RING_SIZE);
            writer.wait(WAITS_FOR_ROOM, |writer| writer.protocol.is_writable());
        },
        |reader| {
            receive(reader, 1);
            receive(reader, 1);
        },
    );
}

#[test]
fn a_waiter_for_status_is_woken_and_sees_all_of_it() {
    check(
        |publisher| publisher.protocol.publish(ENDED),
        |waiter| {
            waiter.wait(0, |waiter| !waiter.protocol.peer_flags().is_empty());
            assert_eq!(waiter.protocol.peer_status(), ENDED);
        },
    );
}

#[test]
fn the_end_of_the_stream_is_seen_after_its_last_byte() {
    check(
        |writer| {
            writer.write(1);
            writer.protocol.publish(ENDED);
        },
        |reader| {
            reader.wait(WAITS_FOR_DATA, |reader| reader.protocol.peer_flags() == Flags::ENDED);
            assert_eq!(reader.protocol.unread(), (0, 1));
        },
    );
}

#[test]
fn a_request_and_its_reply_wake_both_ends() {
    check(
        |client| {
            client.write(1);
            receive(client, 1);
        },
        |server| {
            receive(server, 1);
            server.write(1);
        },
    );
}

/// Writes, reads what has come, and parts. Gives the outcome, and where this end has stopped reading and resends from.
fn talk_and_part(end: &mut End, prefers_quiet: bool) -> (Parting, u64, u64) {
    end.write(1);
    end.read(1, false);
    let is_open = end.protocol.is_parting_open();
    let parting = end.protocol.part(prefers_quiet);
    assert!(is_open && !end.protocol.is_parting_open());
    (parting, end.protocol.offsets().1, end.protocol.resendable().0)
}

fn assert_agreement(first: (Parting, u64, u64), second: (Parting, u64, u64)) {
    for ((parting, consumed, _), (peers_parting, _, resends_from)) in [(first, second), (second, first)] {
        match parting {
            Parting::Marked => assert_eq!(peers_parting, Parting::Marked),
            Parting::Quiet { peer_resends_from } => {
                assert!(peer_resends_from == resends_from && resends_from <= consumed)
            }
        }
    }
}

#[test]
fn ends_that_part_at_once_agree_on_the_way_and_on_both_offsets() {
    compare(|end| talk_and_part(end, true), |end| talk_and_part(end, true), assert_agreement);
    compare(|end| talk_and_part(end, true), |end| talk_and_part(end, false), assert_agreement);
}

#[test]
fn a_write_that_crosses_a_parting_is_seen_or_sees_it() {
    compare(
        |leaver| {
            leaver.protocol.publish(Status { flags: Flags::LEFT, ..ENDED });
            leaver.protocol.unread().1 == 1
        },
        |writer| writer.write(1) == 1 && writer.protocol.peer_flags() == Flags::LEFT,
        |is_seen, has_seen| assert!(is_seen || has_seen),
    );
}
