//! From the bytes that an editor saved to text.

use std::borrow::Cow;
use std::char::REPLACEMENT_CHARACTER;

const LATIN1_NO_BREAK_SPACE: u8 = 0xa0;

/// Decodes UTF-8, UTF-16 or UTF-32, with or without a byte order mark.
///
/// Bytes that fit none of them become U+FFFD, which the parser accepts in comments only.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    // Without a mark, the zeros around the first character, which is ASCII in any valid file, give the encoding.
    match bytes {
        [0xff, 0xfe, 0, 0, rest @ ..] | rest @ [1..=0x7f, 0, 0, 0, ..] => utf32(rest, u32::from_le_bytes).into(),
        [0, 0, 0xfe, 0xff, rest @ ..] | rest @ [0, 0, 0, 1..=0x7f, ..] => utf32(rest, u32::from_be_bytes).into(),
        [0xff, 0xfe, rest @ ..] | rest @ [1..=0x7f, 0, ..] => utf16(rest, u16::from_le_bytes).into(),
        [0xfe, 0xff, rest @ ..] | rest @ [0, 1..=0x7f, ..] => utf16(rest, u16::from_be_bytes).into(),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => utf8(rest),
    }
}

fn utf8(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes) {
        return text.into();
    }
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        match chunk.invalid() {
            [] => {}
            [LATIN1_NO_BREAK_SPACE] => text.push('\u{a0}'),
            _ => text.push(REPLACEMENT_CHARACTER),
        }
    }
    text.into()
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let (units, rest) = bytes.as_chunks();
    let chars = char::decode_utf16(units.iter().copied().map(unit)).map(|c| c.unwrap_or(REPLACEMENT_CHARACTER));
    chars.chain(cut_short(rest)).collect()
}

fn utf32(bytes: &[u8], unit: fn([u8; 4]) -> u32) -> String {
    let (units, rest) = bytes.as_chunks();
    let chars = units.iter().map(|bytes| char::from_u32(unit(*bytes)).unwrap_or(REPLACEMENT_CHARACTER));
    chars.chain(cut_short(rest)).collect()
}

/// Half a character may have been the last digit of a port, so it must not vanish.
fn cut_short(rest: &[u8]) -> Option<char> {
    (!matches!(rest, [] | [b'\n'])).then_some(REPLACEMENT_CHARACTER)
}

/// Besides white space: what copying from a web page or joining files leaves behind, and DOS's end-of-file mark.
pub(crate) fn is_space(c: char) -> bool {
    !c.is_ascii_graphic()
        && (c.is_whitespace() || matches!(c, '\u{1a}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}'))
}
