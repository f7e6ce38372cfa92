//! What each program has done and seen, held against what plain TCP could have shown it.

use super::random::Random;
use crate::sys::Errno;

#[derive(Clone, Copy, Debug, Default)]
pub struct Account {
    pub sent: usize,
    /// The end of its latest offer. Plain TCP would have sent those bytes, taken or not.
    pub offered: usize,
    pub received: usize,
    /// It will send no more.
    pub ended: bool,
    /// It will read no more, so bytes that it has not read draw a reset.
    pub deaf: bool,
    pub read_shut: bool,
    pub saw_end: bool,
    pub saw_reset: bool,
    /// It needs a lane, and has had none.
    pub lacks_lane: bool,
}

#[derive(Default)]
pub struct Ledger {
    pub accounts: [Account; 2],
    /// Whether something has happened that may reset the connection, whatever has been read.
    pub may_reset: bool,
    /// Whether a record may have drawn a reset from a closed socket. That must cost no bytes.
    pub may_hang_up: bool,
}

/// Many are zero, as is the first of every nonce, so that payload often looks like the start of a record.
fn byte(side: usize, offset: usize) -> u8 {
    let mut random = Random((2 * offset + side) as u64);
    if random.one_in(3) { 0 } else { random.next() as u8 }
}

impl Ledger {
    pub fn next_bytes(&self, side: usize, count: usize) -> Vec<u8> {
        (self.accounts[side].sent..).take(count).map(|offset| byte(side, offset)).collect()
    }

    /// `lent` more bytes are on offer.
    pub fn note_sent(&mut self, side: usize, count: usize, lent: usize) {
        let account = &mut self.accounts[side];
        account.sent += count;
        account.offered = account.offered.max(account.sent + lent);
    }

    pub fn note_received(&mut self, side: usize, bytes: &[u8], peek: bool) {
        let account = &mut self.accounts[side];
        let is_right = bytes.iter().zip(account.received..).all(|(&got, offset)| got == byte(1 - side, offset));
        assert!(is_right, "wrong bytes");
        assert!(!account.saw_end, "bytes after the end");
        account.received += if peek { 0 } else { bytes.len() };
    }

    pub fn note_end(&mut self, side: usize) {
        let peer = self.accounts[1 - side];
        let account = &mut self.accounts[side];
        if !account.read_shut {
            assert!(
                account.saw_reset || (peer.ended && account.received >= peer.sent),
                "a clean end of a short stream"
            );
            account.saw_end = true;
        }
    }

    pub fn note_error(&mut self, side: usize, error: Errno, sending: bool) {
        if error == Errno::PIPE && sending && self.accounts[side].ended {
            return;
        }
        assert!(error == Errno::CONNRESET || (error == Errno::PIPE && sending), "an error that TCP never gives");
        let is_whole = self.accounts[side].received == self.accounts[1 - side].sent;
        let is_excused = self.could_lose_bytes() || (self.may_hang_up && (sending || is_whole));
        assert!(is_excused, "an error that TCP would not have given");
        let account = &mut self.accounts[side];
        if error == Errno::CONNRESET {
            assert!(!std::mem::replace(&mut account.saw_reset, true), "a reset reported twice");
        }
    }

    pub fn could_be_reset(&self) -> bool {
        self.may_hang_up || self.could_lose_bytes()
    }

    fn could_lose_bytes(&self) -> bool {
        let refuses = |side: usize| {
            let ours = self.accounts[side];
            let theirs = self.accounts[1 - side];
            ours.deaf && ours.received < theirs.sent.max(theirs.offered)
        };
        self.may_reset || (0..2).any(|side| refuses(side) || self.accounts[side].lacks_lane)
    }
}
