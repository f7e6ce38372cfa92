//! The bytes that `--verify` sends and expects.
//!
//! The stream repeats a table of noise, so making it is a memcpy and checking it a memcmp. The last byte is inverted:
//! the receiver thus tells a whole stream from a short one without a header, and without knowing the sender's options.

use std::iter;

use anyhow::{Result, bail, ensure};

#[cfg(test)]
mod tests;

/// A prime, so that a ring's previous lap, or a buffer sent twice, does not look right.
const PERIOD: usize = 262_139;

/// A position in the endless pattern.
pub struct Pattern {
    table: Vec<u8>,
    position: u64,
}

impl Pattern {
    pub fn new() -> Pattern {
        let xorshift = |&state: &u64| {
            let state = state ^ (state << 13);
            let state = state ^ (state >> 7);
            Some(state ^ (state << 17))
        };
        let mut table = Vec::with_capacity(PERIOD + 8);
        for word in iter::successors(Some(0x9e37_79b9_7f4a_7c15), xorshift).take(PERIOD.div_ceil(8)) {
            table.extend_from_slice(&word.to_le_bytes());
        }
        table.truncate(PERIOD);
        Pattern { table, position: 0 }
    }

    /// Writes the stream's next bytes. `is_last` says that the stream ends with them.
    pub fn fill(&mut self, buffer: &mut [u8], is_last: bool) {
        let mut filled = 0;
        while filled < buffer.len() {
            let run = self.advance(buffer.len() - filled);
            buffer[filled..][..run.len()].copy_from_slice(run);
            filled += run.len();
        }
        if is_last && let Some(byte) = buffer.last_mut() {
            *byte = !*byte;
        }
    }

    /// The next bytes, as many as lie together in the table, up to `limit`.
    fn advance(&mut self, limit: usize) -> &[u8] {
        let start = (self.position % PERIOD as u64) as usize;
        let length = limit.min(PERIOD - start);
        self.position += length as u64;
        &self.table[start..start + length]
    }
}

/// Follows a received stream, however it is cut into reads.
pub struct Checker {
    pattern: Pattern,
    /// Whether the latest byte was inverted. It is the end mark if nothing follows, and else a wrong byte.
    marked: bool,
}

impl Checker {
    pub fn new() -> Checker {
        Checker { pattern: Pattern::new(), marked: false }
    }

    pub fn check(&mut self, mut received: &[u8]) -> Result<()> {
        while !received.is_empty() {
            let offset = self.pattern.position;
            ensure!(!self.marked, "wrong byte at offset {}, or bytes after the stream's end", offset - 1);
            let expected = self.pattern.advance(received.len());
            let (run, rest) = received.split_at(expected.len());
            if run != expected {
                let index = iter::zip(run, expected).take_while(|(got, wanted)| got == wanted).count();
                let got = run[index];
                let wanted = expected[index];
                let offset = offset + index as u64;
                if got != !wanted || index + 1 < run.len() {
                    let hint = if offset == 0 { "; does the sender have --verify?" } else { "" };
                    bail!("wrong byte at offset {offset}: {got:#04x} in place of {wanted:#04x}{hint}");
                }
                self.marked = true;
            }
            received = rest;
        }
        Ok(())
    }

    /// Judges the end of the stream.
    pub fn finish(&self) -> Result<()> {
        ensure!(self.marked, "bytes are missing: the stream stops at offset {}, before its end", self.pattern.position);
        Ok(())
    }
}
