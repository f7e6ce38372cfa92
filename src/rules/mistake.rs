//! What is wrong with a statement, where, and how to mend it.

use std::fmt::{self, Display};

use super::space::is_space;
use crate::observe::text::{Printable, is_control};

/// Characters shown of a quoted word, and on each side of a mistake in its line.
const SHOWN: usize = 60;

/// A cause and a likely fix. Both are safe to print.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flaw {
    pub cause: String,
    pub fix: String,
}

impl Flaw {
    pub fn new(cause: impl Display, fix: impl Display) -> Flaw {
        Flaw { cause: Printable(cause).to_string(), fix: Printable(fix).to_string() }
    }
}

/// A position in a rule file. Lines and columns count from 1, and columns count characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub line: usize,
    pub column: usize,
    pub(super) width: usize,
    pub(super) source: Box<str>,
}

/// Two lines: the source, and carets under the mistake.
impl Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let before = (self.column - 1).min(SHOWN);
        let shown = self.source.chars().skip(self.column - 1 - before).take(before + SHOWN);
        // Each character is replaced by exactly one, so that the carets stay aligned.
        let harmless = |c| match c {
            c if is_space(c) => ' ',
            c if is_control(c) => char::REPLACEMENT_CHARACTER,
            c => c,
        };
        writeln!(out, "{:>5} | {}", self.line, shown.map(harmless).collect::<String>().trim_end())?;
        write!(out, "{:>5} | {:before$}{}", "", "", "^".repeat(self.width.min(SHOWN)))
    }
}

/// A flaw at a place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    pub place: Place,
    pub flaw: Flaw,
}

/// The user's text in a message, cut to a readable length.
pub(crate) struct Quoted<'a>(pub &'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(SHOWN) {
            Some((end, _)) => write!(out, "`{}...`", &self.0[..end]),
            None => write!(out, "`{}`", self.0),
        }
    }
}

/// Looks `text` up among `choices`, in any case, and with `_` for `-`. `what` names the field in the flaw.
pub(crate) fn keyword<T: Copy>(text: &str, what: &str, choices: &[(&str, T)]) -> Result<T, Flaw> {
    let same = |name: &str| text.bytes().map(fold).eq(name.bytes());
    if let Some((_, value)) = choices.iter().find(|(name, _)| same(name)) {
        return Ok(*value);
    }
    let names = choices.iter().map(|(name, _)| *name);
    let fix = match likely(text, names.clone()) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("write one of: {}", names.collect::<Vec<_>>().join(", ")),
    };
    Err(match text {
        "" => Flaw::new(format_args!("the {what} is missing"), fix),
        _ => Flaw::new(format_args!("unknown {what} {}", Quoted(text)), fix),
    })
}

fn fold(byte: u8) -> u8 {
    if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() }
}

/// The name with the least edit distance from `text`, however large that is.
pub fn nearest<'a>(text: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    names.min_by_key(|name| (edit_distance(text, name), *name))
}

/// The nearest name, if it is close enough for `text` to be a typo of it.
fn likely<'a>(text: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let is_close =
        |name: &&str| name.len().abs_diff(text.len()) <= 2 && edit_distance(text, name) <= name.len().div_ceil(4);
    nearest(text, names.filter(is_close))
}

/// Counts insertions, deletions, replacements, and swaps of neighbours. It compares only the first [`SHOWN`] bytes,
/// which bounds the work on a very long word.
fn edit_distance(typed: &str, name: &str) -> usize {
    let start = |text: &str| text.bytes().take(SHOWN).map(fold).map(char::from).collect::<String>();
    strsim::osa_distance(&start(typed), &start(name))
}
