//! A file means the same however an editor saved it.

use std::fs;
use std::process::Command;

use super::{Config, load, try_load};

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

fn utf16(text: &str) -> [Vec<u8>; 2] {
    [u16::to_le_bytes, u16::to_be_bytes].map(|order| text.encode_utf16().flat_map(order).collect())
}

fn utf32(text: &str) -> [Vec<u8>; 2] {
    [u32::to_le_bytes, u32::to_be_bytes].map(|order| text.chars().map(u32::from).flat_map(order).collect())
}

#[test]
fn utf16_is_read_with_a_byte_order_mark() {
    for bytes in utf16(&format!("\u{feff}{CLEAN}")) {
        assert_eq!(load(&bytes), load(CLEAN), "{bytes:?}");
        assert_eq!(load([&bytes[..], b"\n"].concat()), load(CLEAN), "{bytes:?} and a one-byte newline");
    }
}

#[test]
fn utf32_and_unmarked_utf16_are_refused_with_a_command_that_converts_them() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("it's $a rule.conf");
    let converted = folder.path().join("it's $a rule.conf.utf8");
    let text = CLEAN.replace('\n', "\r\n");
    // The comment's last letter becomes half of a surrogate pair.
    let [mut damaged, _] = utf16(CLEAN);
    damaged[11] = 0xdc;
    for bytes in [&utf16(&text)[..], &utf32(&text), &utf32(&format!("\u{feff}{CLEAN}")), &[damaged]].concat() {
        fs::write(&path, &bytes).unwrap();
        let error = Config::from_file(&path).unwrap_err().to_string();
        let command = error.split('`').nth(1).unwrap();
        assert!(command.starts_with("iconv "), "{error}");
        assert!(Command::new("sh").args(["-c", command]).status().unwrap().success(), "{command}");
        assert_eq!(load(fs::read(&converted).unwrap()), load(CLEAN), "{command}");
    }
}

#[test]
fn a_latin1_comment_does_not_change_a_utf8_rule() {
    let rule = "use sdp client d\u{e9}j\u{e0} *:*";
    assert_eq!(load([rule.as_bytes(), b"\xa0# caf\xe9\xa0\n"].concat()), load(rule));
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
    let mut bytes: Vec<u8> = "\u{feff}use sdp client * *:5001".encode_utf16().flat_map(u16::to_le_bytes).collect();
    bytes.pop();
    assert!(try_load(bytes).is_err());
}

#[test]
fn a_binary_file_is_one_mistake() {
    let error = try_load(b"\x7fELF\x02\x01\x01\0\0\nabc\ndef\n").unwrap_err();
    assert_eq!(error.to_string(), "f: the rule file is not text: it holds NUL bytes");
}
