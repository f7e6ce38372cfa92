//! Splits text into lines and words, and remembers where each word stood.

use super::mistake::{Flaw, Mistake, Place};
use super::space::is_space;

/// A stretch of one line.
#[derive(Clone, Copy, Debug)]
pub struct Word<'a> {
    pub text: &'a str,
    /// The line's number, from 1.
    pub line: usize,
    source: &'a str,
    offset: usize,
}

impl<'a> Word<'a> {
    /// Makes a mistake that points at this word.
    pub fn blame(&self, flaw: Flaw) -> Mistake {
        let column = self.source[..self.offset].chars().count() + 1;
        let width = self.text.chars().count().max(1);
        Mistake { place: Place { line: self.line, column, width, source: self.source.into() }, flaw }
    }

    /// The parts before and after the one-byte separator at `index`.
    pub(super) fn split_around(&self, index: usize) -> (Word<'a>, Word<'a>) {
        let after = Word { text: &self.text[index + 1..], offset: self.offset + index + 1, ..*self };
        (Word { text: &self.text[..index], ..*self }, after)
    }
}

/// The words of one line, up to its comment.
#[derive(Clone, Debug)]
pub(super) struct Words<'a> {
    /// What is not yet read.
    unread: Word<'a>,
}

impl<'a> Words<'a> {
    /// Everything that is left, as one word. At the end of the line it is empty, and stands where the next would.
    pub fn rest(&self) -> Word<'a> {
        let text = self.unread.text.trim_start_matches(is_space);
        Word { text, offset: self.unread.offset + self.unread.text.len() - text.len(), ..self.unread }
    }
}

impl<'a> Iterator for Words<'a> {
    type Item = Word<'a>;

    fn next(&mut self) -> Option<Word<'a>> {
        let rest = self.rest();
        let (text, after) = rest.text.split_at(rest.text.find(is_space).unwrap_or(rest.text.len()));
        self.unread = Word { text: after, offset: rest.offset + text.len(), ..rest };
        (!text.is_empty()).then_some(Word { text, ..rest })
    }
}

/// Lines end with LF, CRLF or a lone CR.
pub(super) fn lines(text: &str) -> impl Iterator<Item = Words<'_>> {
    let lines = text.split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r'));
    lines.zip(1..).map(|(source, line)| {
        let text = source.split_once('#').map_or(source, |(code, _)| code).trim_end_matches(is_space);
        Words { unread: Word { text, line, source, offset: 0 } }
    })
}
