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
    pub use status::{Flags, Status};

    type Nonce = [u8; 16];
    const VERSION: u8 = 0;
}

use end::{End, RING_SIZE, check, compare};
use wire::shm::{WAITS_FOR_DATA, WAITS_FOR_ROOM};
use wire::{Flags, Reason, Status};

const LEFT: Status =
    Status { flags: Flags::LEFT, nonce: [7; 16], tcp_read: 9, tcp_written: 8, reason: Some(Reason::Stalled) };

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
                assert!(!was_empty || writer.protocol.position(writer.protocol.offsets().0) == 1);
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
        |publisher| {
            publisher.protocol.publish(LEFT);
            publisher.protocol.ring_bell();
        },
        |waiter| {
            waiter.wait(0, |waiter| !waiter.protocol.peer_flags().is_empty());
            assert_eq!(waiter.protocol.peer_status(), LEFT);
        },
    );
}

#[test]
fn a_status_is_seen_after_the_bytes_before_it() {
    check(
        |writer| {
            writer.write(1);
            writer.protocol.publish(LEFT);
            writer.protocol.ring_bell();
        },
        |reader| {
            reader.wait(WAITS_FOR_DATA, |reader| reader.protocol.peer_flags() == Flags::LEFT);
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

#[test]
fn both_ends_agree_on_where_a_resend_starts() {
    compare(
        |writer| {
            writer.write(2);
            writer.protocol.publish(LEFT);
            writer.protocol.resendable().0
        },
        |reader| {
            reader.read(1, false);
            reader.read(1, false);
            let offset = reader.protocol.peer_resends_from();
            assert!(offset <= reader.protocol.offsets().1);
            offset
        },
        |sent_from, expected_from| assert_eq!(sent_from, expected_from),
    );
}

#[test]
fn a_read_that_crosses_a_parting_is_seen_or_sees_it() {
    compare(
        |leaver| {
            leaver.write(1);
            leaver.protocol.publish(LEFT);
            leaver.protocol.resendable().0 == 1
        },
        |reader| reader.read(1, false) == 0 || reader.protocol.peer_flags() == Flags::LEFT,
        |is_seen, has_seen| assert!(is_seen || has_seen),
    );
}

#[test]
fn a_write_that_crosses_a_parting_is_seen_or_sees_it() {
    compare(
        |leaver| {
            leaver.protocol.publish(LEFT);
            leaver.protocol.unread().1 == 1
        },
        |writer| writer.write(1) == 1 && writer.protocol.peer_flags() == Flags::LEFT,
        |is_seen, has_seen| assert!(is_seen || has_seen),
    );
}
