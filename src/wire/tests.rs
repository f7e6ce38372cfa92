use proptest::prelude::*;
use proptest::sample::select;

use super::rdma::{Capabilities, Hello, Immediate, Message, Remote, Sequence};
use super::*;

fn reason() -> impl Strategy<Value = Reason> {
    select(Reason::ALL)
}

fn record() -> impl Strategy<Value = Record> {
    prop_oneof![
        any::<u64>().prop_map(|identity| Record::Seal { identity }),
        (any::<u64>(), reason(), any::<u32>(), any::<bool>())
            .prop_map(|(offset, reason, consumed, is_final)| Record::Marker { is_final, offset, reason, consumed }),
    ]
}

fn remote() -> impl Strategy<Value = Remote> {
    any::<(u64, u32, u32)>().prop_map(|(address, key, len)| Remote { address, key, len })
}

fn hello() -> impl Strategy<Value = Hello> {
    (any::<(u16, u8, u8)>(), remote(), 14..=21u32).prop_map(|((server_port, capabilities, mtu), ring, bits)| Hello {
        mtu,
        server_port,
        ring: Remote { len: 1 << bits, ..ring },
        capabilities: Capabilities::from_bits_truncate(capabilities),
    })
}

fn message() -> impl Strategy<Value = Message> {
    let status = (any::<(u32, Nonce, u64)>(), proptest::option::of(reason()));
    prop_oneof![
        status.prop_map(|((bits, nonce, tcp_read), reason)| {
            Message::Status(Status { flags: Flags::from_peer(bits), nonce, tcp_read, tcp_written: 0, reason })
        }),
        any::<(u32, u32)>().prop_map(|(id, len)| Message::Offer { id, len }),
        (any::<u32>(), remote()).prop_map(|(id, buffer)| Message::Target { id, buffer }),
        any::<u32>().prop_map(|len| Message::Filled { len }),
        any::<u32>().prop_map(|id| Message::Decline { id }),
        any::<u32>().prop_map(|len| Message::Placed { len }),
        Just(Message::Withdraw),
        any::<(u32, u32, u32)>().prop_map(|(id, len, number)| Message::DirectReceive { id, len, number }),
    ]
}

proptest! {
    #[test]
    fn a_record_decodes_to_itself(record in record(), nonce: Nonce) {
        prop_assert_eq!(Record::decode(&record.encode(&nonce), &nonce), Some(record));
    }

    #[test]
    fn one_wrong_bit_in_the_nonce_makes_a_record_payload(record in record(), nonce: Nonce, bit in 0..128usize) {
        let mut bytes = record.encode(&nonce);
        bytes[bit / 8] ^= 1 << (bit % 8);
        prop_assert_eq!(Record::decode(&bytes, &nonce), None);
        prop_assert!(Record::may_start_with(&bytes[..bit / 8], &nonce));
        prop_assert!(!Record::may_start_with(&bytes[..=bit / 8], &nonce));
    }

    #[test]
    fn a_message_decodes_to_itself(message in message()) {
        prop_assert_eq!(Message::decode(&message.encode()), Some(message));
    }

    #[test]
    fn any_bytes_are_refused_or_are_a_message(mut bytes: [u8; Message::LEN], kind in 0..8u8) {
        bytes[0] = kind;
        if let Some(message) = Message::decode(&bytes) {
            prop_assert_eq!(Message::decode(&message.encode()), Some(message));
        }
    }

    #[test]
    fn a_peer_cannot_claim_a_local_fault(bits: u32) {
        prop_assert!(!Flags::from_peer(bits).intersects(Flags::DOWN | Flags::BROKEN));
    }

    #[test]
    fn a_hello_decodes_to_itself(hello in hello()) {
        prop_assert_eq!(Hello::decode(&hello.encode()), Some(hello));
    }

    #[test]
    fn a_hello_with_another_magic_or_version_is_refused(hello in hello(), index in 0..6usize, change in 1..=255u8) {
        let mut bytes = hello.encode();
        bytes[index] ^= change;
        prop_assert_eq!(Hello::decode(&bytes), None);
    }

    #[test]
    fn immediate_data_holds_the_largest_ring_and_counts_only_once(
        bytes in 0..=2u32 << 20,
        is_send: bool,
        receives in 0..=Immediate::MOST_RECEIVES,
    ) {
        let immediate = Immediate { bytes, is_send, receives };
        let mut sender = Sequence::default();
        let mut receiver = Sequence::default();
        for _ in 0..5 {
            let bits = sender.tag(immediate);
            prop_assert_eq!([receiver.accept(bits), receiver.accept(bits)], [Some(immediate), None]);
        }
    }
}

#[test]
fn a_marker_has_a_fixed_layout() {
    let bytes = Record::Marker { offset: 0x0102, reason: Reason::Exec, consumed: 0, is_final: false }.encode(&[7; 16]);
    assert_eq!(bytes[..16], [7; 16]);
    assert_eq!(bytes[16..], [2, 19, 0, 0, 0, 0, 0, 0, 2, 1, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn a_hello_has_a_fixed_layout() {
    let ring = Remote { address: 1, key: 2, len: 1 << 16 };
    let hello = Hello { server_port: 80, ring, capabilities: Capabilities::TAKES_OFFERS, mtu: 5 };
    assert_eq!(&hello.encode(), b"SLANE\x02\x50\0\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\x01\0\x01\x05");
}

#[test]
fn a_target_has_a_fixed_layout() {
    let bytes = Message::Target { id: 4, buffer: Remote { address: 5, key: 6, len: 7 } }.encode();
    assert_eq!(bytes[..16], [3, 0, 0, 0, 4, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(bytes[16..], [6, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn a_marker_with_an_unknown_reason_still_hands_back() {
    let mut bytes = Record::Marker { offset: 5, reason: Reason::Exec, consumed: 0, is_final: false }.encode(&[7; 16]);
    bytes[17] = u8::MAX;
    assert_eq!(
        Record::decode(&bytes, &[7; 16]),
        Some(Record::Marker { offset: 5, reason: Reason::LinkDown, consumed: 0, is_final: false })
    );
}

#[test]
fn a_length_beyond_32_bits_is_refused() {
    for message in [Message::Offer { id: 1, len: 1 }, Message::Filled { len: 1 }] {
        let mut bytes = message.encode();
        bytes[28] = 1;
        assert_eq!(Message::decode(&bytes), None);
    }
}

#[test]
fn a_hello_with_an_impossible_ring_is_refused() {
    for len in [0, 8 << 10, 48 << 10, 4 << 20] {
        let hello = Hello {
            server_port: 80,
            ring: Remote { address: 0, key: 0, len },
            capabilities: Capabilities::all(),
            mtu: 5,
        };
        assert_eq!(Hello::decode(&hello.encode()), None);
    }
}

#[test]
fn every_reason_has_its_own_code_and_name() {
    assert_eq!(Reason::from_code(0), None);
    for &reason in Reason::ALL {
        assert_eq!(Reason::from_code(reason as u8), Some(reason));
        assert_eq!(Reason::ALL.iter().filter(|other| other.name() == reason.name()).count(), 1);
    }
}

#[test]
fn the_longest_rendezvous_name_fits_a_unix_address() {
    let address = "[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff]:65535".parse().unwrap();
    assert!(shm::rendezvous_name(address, address).len() < 108);
}
