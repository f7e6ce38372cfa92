//! A file means the same however an editor saved it.

use super::{load, try_load};

const CLEAN: &str = "# caf\u{e9}\nuse tcp server ttcp* *:22-25\n\nconnect 192.0.2.0/24 80\nset ring-size 64 KiB\n";

#[test]
fn line_ends_and_separators_do_not_matter() {
    for variant in [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\r\r\n"),
        CLEAN.replace('\n', " \t\n  "),
        CLEAN.replace(' ', "\t"),
        CLEAN.replace(' ', "\u{a0}"),
        CLEAN.replace(' ', "\u{200b}\u{3000}"),
        CLEAN.replace("22-25", "22\u{2013}25"),
        CLEAN.trim_end().to_owned(),
        format!("\u{feff}{CLEAN}\u{1a}"),
        CLEAN.replace("connect", "\u{feff}connect"),
    ] {
        assert_eq!(load(&variant), load(CLEAN), "{variant:?}");
    }
}

#[test]
fn utf16_and_utf32_are_read_with_or_without_a_mark() {
    for text in [CLEAN.replace('\n', "\r\n"), format!("\u{feff}{CLEAN}")] {
        for bytes in [
            text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
            text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            text.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect(),
            text.chars().flat_map(|c| u32::from(c).to_be_bytes()).collect(),
        ] {
            assert_eq!(load(&bytes), load(CLEAN), "{bytes:?}");
        }
    }
}

#[test]
fn latin1_is_accepted_in_comments_and_as_a_space() {
    let latin1: Vec<u8> = CLEAN.replace(' ', "\u{a0}").chars().map(|c| c as u8).collect();
    assert_eq!(load(latin1), load(CLEAN));
}

#[test]
fn bytes_of_an_unknown_encoding_in_a_rule_are_not_guessed_at() {
    assert!(try_load(b"use sdp client caf\xe9 *:*").unwrap_err().to_string().contains("not UTF-8"));
}

#[test]
fn utf16_cut_in_the_middle_of_a_port_is_a_mistake() {
    let mut bytes: Vec<u8> = "use sdp client * *:5001".encode_utf16().flat_map(u16::to_le_bytes).collect();
    bytes.pop();
    assert!(try_load(bytes).is_err());
}

#[test]
fn a_binary_file_is_one_mistake() {
    let error = try_load(b"\x7fELF\x02\x01\x01\0\0\nabc\ndef\n").unwrap_err();
    assert_eq!(error.to_string(), "f: the rule file is not text: it holds NUL bytes");
}
