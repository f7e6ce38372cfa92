//! Turns a rule file's bytes into text.

use std::borrow::Cow;
use std::path::Path;

use super::mistake::Flaw;

const LATIN1_NO_BREAK_SPACE: u8 = 0xa0;

/// Decodes UTF-8, or UTF-16 with a byte order mark. `path` is only for the error's text.
///
/// Malformed bytes become U+FFFD, which the parser accepts in comments only.
pub fn decode(bytes: &[u8], path: &Path) -> Result<String, Flaw> {
    refuse_unsupported(bytes, path)?;
    Ok(encoding_rs::UTF_8.decode(&repair_white_space(bytes)).0.into_owned())
}

/// Fails for UTF-32, and for UTF-16 with no byte order mark, with the command that converts the file.
fn refuse_unsupported(bytes: &[u8], path: &Path) -> Result<(), Flaw> {
    // A rule file starts with an ASCII character, so without a mark the zeros around it give the encoding.
    let encoding = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [1..=0x7f, 0, 0, 0, ..] => "UTF-32LE",
        [0, 0, 0xfe, 0xff, ..] | [0, 0, 0, 1..=0x7f, ..] => "UTF-32BE",
        [1..=0x7f, 0, ..] => "UTF-16LE",
        [0, 1..=0x7f, ..] => "UTF-16BE",
        _ => return Ok(()),
    };
    let file = path.to_string_lossy().replace('\'', r"'\''");
    // Without -c, a malformed character in a comment would cut off the rules after it.
    let command = format!("iconv -c -f {encoding} -t UTF-8 < '{file}' > '{file}.utf8'");
    // The command is part of the cause, because the log and the report show only that.
    let cause =
        format!("the rule file is neither UTF-8 nor UTF-16 with a byte order mark: convert it with `{command}`");
    Err(Flaw::new(cause, "run that command, and put its output in the file's place"))
}

/// Repairs two kinds of white space that are malformed, yet have only one meaning: a one-byte newline that a Unix tool
/// has appended to UTF-16, and Latin-1's no-break space in UTF-8.
fn repair_white_space(bytes: &[u8]) -> Cow<'_, [u8]> {
    match bytes {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            bytes.strip_suffix(b"\n").filter(|rest| rest.len().is_multiple_of(2)).unwrap_or(bytes).into()
        }
        _ if bytes.contains(&LATIN1_NO_BREAK_SPACE) => {
            let parts = bytes.utf8_chunks().flat_map(|chunk| match chunk.invalid() {
                [LATIN1_NO_BREAK_SPACE] => [chunk.valid().as_bytes(), "\u{a0}".as_bytes()],
                invalid => [chunk.valid().as_bytes(), invalid],
            });
            parts.flatten().copied().collect()
        }
        _ => bytes.into(),
    }
}
