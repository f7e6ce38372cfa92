//! The JSON that the library writes: report lines, and its answers to the command.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{CharEscape, Formatter, Serializer};

use super::text::is_control;

/// One line, without its newline.
pub fn to_string(value: &impl Serialize) -> String {
    let mut bytes = Vec::new();
    // A `Vec` takes every write, and the library's types have no map whose keys could be refused.
    let _ = value.serialize(&mut Serializer::with_formatter(&mut bytes, Version1));
    String::from_utf8(bytes).unwrap_or_default()
}

/// The spelling of format version 1. Every character that could act on a terminal is written as `\uXXXX`, and a
/// fraction has six decimals and no exponent.
struct Version1;

impl Formatter for Version1 {
    fn write_f64<W: Write + ?Sized>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        write!(out, "{value:.6}")
    }

    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        text.chars().try_for_each(|c| write_char(out, c))
    }

    fn write_char_escape<W: Write + ?Sized>(&mut self, out: &mut W, escape: CharEscape) -> io::Result<()> {
        let c = match escape {
            CharEscape::Quote => '"',
            CharEscape::ReverseSolidus => '\\',
            CharEscape::Solidus => '/',
            CharEscape::Backspace => '\x08',
            CharEscape::FormFeed => '\x0c',
            CharEscape::LineFeed => '\n',
            CharEscape::CarriageReturn => '\r',
            CharEscape::Tab => '\t',
            CharEscape::AsciiControl(byte) => byte.into(),
        };
        write_char(out, c)
    }
}

fn write_char(out: &mut (impl Write + ?Sized), c: char) -> io::Result<()> {
    match c {
        '"' | '\\' => write!(out, "\\{c}"),
        _ if is_control(c) => write!(out, "\\u{:04x}", u32::from(c)),
        _ => out.write_all(c.encode_utf8(&mut [0; 4]).as_bytes()),
    }
}
