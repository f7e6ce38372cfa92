//! Cursors over the buffers of one call: a [`Source`] is only read, and a [`Sink`] is only written.
//!
//! The memory is the program's, and any address may be bad. So no reference to it is made, and every copy can fail.

#![allow(unsafe_code, reason = "the program's buffers are raw memory")]

use std::marker::PhantomData;
use std::sync::atomic::AtomicU8;

use libc::iovec;

use super::{Errno, Result, fault, net};
use crate::sys::fd::Fd;

/// The kernel moves at most this much in one call.
const MOST: usize = 0x7fff_f000;

/// The library itself throws no more than this away in one call.
pub const SMALL_DISCARD: usize = 64 << 10;

/// The bytes that a send has yet to move.
pub type Source<'a> = Cursor<'a, Readable>;
/// The room that a receive has yet to fill.
pub type Sink<'a> = Cursor<'a, Writable>;

#[derive(Clone, Copy)]
pub enum Readable {}
/// It is not `Clone`, so neither is a sink.
pub enum Writable {}

#[derive(Clone)]
pub struct Cursor<'a, Access> {
    /// The rest of the current buffer. Its length is zero only when nothing remains.
    start: *mut u8,
    len: usize,
    later: &'a [iovec],
    remaining: usize,
    /// MSG_TRUNC: received bytes are counted, and not stored.
    discards: bool,
    /// Whether a copy has met a bad address. The position then means nothing.
    has_faulted: bool,
    borrow: PhantomData<(&'a mut [u8], Access)>,
}

// SAFETY: the memory is lent for `'a`, whichever thread does the work.
unsafe impl<Access> Send for Cursor<'_, Access> {}

/// One contiguous buffer. It is two words, so that it stays in registers on the data path.
#[derive(Clone, Copy)]
pub struct Piece<'a, Access> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<(&'a mut [u8], Access)>,
}

impl<Access> Piece<'_, Access> {
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }
}

impl<'a, Access> Cursor<'a, Access> {
    /// # Safety
    /// The memory is lent for `'a`: to be read for a source, or written for a sink. Addresses may be bad.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        let len = len.min(MOST);
        Self { start, len, later: &[], remaining: len, discards: false, has_faulted: false, borrow: PhantomData }
    }

    /// # Safety
    /// As for [`Cursor::from_raw`], for every part.
    pub unsafe fn from_parts(parts: &'a [iovec]) -> Result<Self> {
        let mut remaining = 0usize;
        for part in parts {
            isize::try_from(part.iov_len).map_err(|_| Errno::INVAL)?;
            remaining = (remaining + part.iov_len).min(MOST);
        }
        let start = std::ptr::dangling_mut();
        let mut cursor =
            Self { start, len: 0, later: parts, remaining, discards: false, has_faulted: false, borrow: PhantomData };
        cursor.next_part();
        Ok(cursor)
    }

    #[inline]
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// The addresses of the next contiguous piece of memory. A discarding sink has none.
    #[inline]
    pub fn piece(&self) -> std::ops::Range<usize> {
        self.start as usize..(self.start as usize).saturating_add(if self.discards { 0 } else { self.len })
    }

    #[inline]
    fn only_piece(&self) -> Option<Piece<'_, Access>> {
        let is_one = self.len == self.remaining && !self.start.is_null() && !self.discards;
        is_one.then_some(Piece { start: self.start, len: self.len, borrow: PhantomData })
    }

    /// Whether a copy has met a bad address. Only the counts that copies have given say how far they got.
    #[inline]
    pub fn has_faulted(&self) -> bool {
        self.has_faulted
    }

    #[inline]
    fn duplicate<'b, Other>(&'b self) -> Cursor<'b, Other> {
        let Self { start, len, later, remaining, discards, has_faulted, .. } = *self;
        Cursor { start, len, later, remaining, discards, has_faulted, borrow: PhantomData }
    }

    fn next_part(&mut self) {
        while let (0, [part, later @ ..]) = (self.len, self.later) {
            self.start = part.iov_base.cast();
            self.len = part.iov_len.min(self.remaining);
            self.later = later;
        }
    }

    /// Passes over up to `count` bytes, and gives `visit` each piece with its length and its offset.
    #[inline]
    fn walk(&mut self, count: usize, mut visit: impl FnMut(*mut u8, usize, usize)) -> usize {
        let count = count.min(self.remaining);
        let mut done = 0;
        while done < count {
            let step = self.len.min(count - done);
            visit(self.start, step, done);
            self.start = self.start.wrapping_add(step);
            self.len -= step;
            self.remaining -= step;
            done += step;
            self.next_part();
        }
        count
    }

    /// As `walk`, with a `copy` that can fail. It gives zero if that happens.
    #[inline]
    fn copy_pieces(&mut self, count: usize, mut copy: impl FnMut(*mut u8, usize, usize) -> bool) -> usize {
        fault::arm();
        let mut is_good = !self.has_faulted;
        // Null is the commonest bad address, and this also finds it for a thread that blocks SIGSEGV.
        let count = self.walk(count, |piece, len, at| is_good = is_good && !piece.is_null() && copy(piece, len, at));
        self.has_faulted = !is_good;
        if is_good { count } else { 0 }
    }

    pub fn advance(&mut self, count: usize) {
        self.walk(count, |_, _, _| ());
    }

    /// One non-blocking call on a kernel socket, by the first of two system calls if there is only one piece.
    fn transfer(&mut self, socket: Fd, [single, vectored]: [libc::c_long; 2], flags: i32) -> Result<usize> {
        let socket = socket.index();
        let flags = (flags | libc::MSG_DONTWAIT) as usize;
        let moved = if self.later.is_empty() {
            // SAFETY: the buffer is lent to this cursor for `'a`, and the kernel gives EFAULT for a bad address.
            unsafe { super::raw(single, [socket, self.start as usize, self.len, flags, 0, 0]) }
        } else {
            let first = iovec { iov_base: self.start.cast(), iov_len: self.len };
            let parts: smallvec::SmallVec<[iovec; 16]> =
                [first].into_iter().chain(self.later.iter().copied()).collect();
            let mut message = net::message(&parts);
            // SAFETY: every part is lent to this cursor for `'a`, and the message outlives the call.
            unsafe { super::raw(vectored, [socket, &raw mut message as usize, flags, 0, 0, 0]) }
        }?;
        self.advance(moved);
        Ok(moved)
    }
}

impl<'a> Source<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        // SAFETY: the slice is readable.
        unsafe { Self::from_raw(bytes.as_ptr().cast_mut(), bytes.len()) }
    }

    /// All that remains, if it is one piece.
    #[inline]
    pub fn as_piece(&self) -> Option<Piece<'_, Readable>> {
        self.only_piece()
    }

    /// The bytes before the next piece of `large` bytes or more, not counting the present one.
    pub fn before_large_piece(&self, large: usize) -> Self {
        let count = self.later.iter().take_while(|part| part.iov_len < large).count();
        let later = &self.later[..count];
        let remaining = self.remaining.min(self.len + later.iter().map(|part| part.iov_len).sum::<usize>());
        Self { later, remaining, ..self.clone() }
    }

    /// Up to `most` bytes of the current buffer.
    pub fn head(&self, most: usize) -> Self {
        let len = self.len.min(most);
        Self { len, later: &[], remaining: len, ..self.clone() }
    }

    /// What follows the next `count` bytes.
    pub fn after(&self, count: usize) -> Self {
        let mut rest = self.clone();
        rest.advance(count);
        rest
    }

    /// Whether there is a next byte, and it can be read.
    pub fn can_begin(&self) -> bool {
        self.remaining != 0 && fault::check_readable(self.start, 1).is_ok()
    }

    /// Copies up to `count` bytes out of the buffers. It gives zero at a bad address.
    ///
    /// # Safety
    /// `to` is writable for `count` bytes.
    #[inline]
    pub unsafe fn drain_to(&mut self, to: *mut u8, count: usize) -> usize {
        // SAFETY: `at + len` is at most `count`.
        self.copy_pieces(count, |piece, len, at| unsafe { fault::copy(piece, to.add(at), len) })
    }

    /// As [`Source::drain_to`], by stores that leave the bytes in no cache.
    ///
    /// # Safety
    /// `to` is writable for `count` bytes.
    pub unsafe fn stream_to(&mut self, to: *mut u8, count: usize) -> usize {
        // SAFETY: `at + len` is at most `count`.
        self.copy_pieces(count, |piece, len, at| unsafe { fault::stream(piece, to.add(at), len) })
    }

    /// Appends up to `count` bytes to `to`, and none at a bad address.
    pub fn append_to(&mut self, to: &mut Vec<u8>, count: usize) -> usize {
        let count = count.min(self.remaining);
        to.reserve(count);
        // SAFETY: the vector has room, and grows only by the bytes that have been written.
        unsafe {
            let count = self.drain_to(to.spare_capacity_mut().as_mut_ptr().cast(), count);
            to.set_len(to.len() + count);
            count
        }
    }

    pub fn send_on(&mut self, socket: Fd, flags: i32) -> Result<usize> {
        self.transfer(socket, [libc::SYS_sendto, libc::SYS_sendmsg], flags | libc::MSG_NOSIGNAL)
    }
}

impl<'a> Sink<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the slice is writable.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// A sink that throws `len` bytes away.
    pub fn discard(len: usize) -> Self {
        // SAFETY: a discarding sink never touches its memory.
        Self { discards: true, ..unsafe { Self::from_raw(std::ptr::null_mut(), len) } }
    }

    /// All that remains, if it is one piece of real memory.
    #[inline]
    pub fn as_piece(&mut self) -> Option<Piece<'_, Writable>> {
        self.only_piece()
    }

    /// A sink over the same room, which leaves this one where it is.
    #[inline]
    pub fn reborrow(&mut self) -> Sink<'_> {
        self.duplicate()
    }

    /// As [`Sink::reborrow`], for one who has only a shared reference.
    ///
    /// # Safety
    /// No other thread uses the memory while the result is written to.
    #[inline]
    pub unsafe fn alias(&self) -> Sink<'_> {
        self.duplicate()
    }

    /// The same memory, to read back what has been received into it. A discarding sink gives an empty source.
    pub fn as_source(&self) -> Source<'_> {
        if self.discards { Source::new(&[]) } else { self.duplicate() }
    }

    /// Copies up to `count` bytes into the buffers. It gives zero at a bad address.
    ///
    /// # Safety
    /// `from` is readable for `count` bytes.
    #[inline]
    pub unsafe fn fill_from(&mut self, from: *const u8, count: usize) -> usize {
        if self.discards {
            return self.walk(count, |_, _, _| ());
        }
        // SAFETY: `at + len` is at most `count`, and the piece is lent to be written.
        self.copy_pieces(count, |piece, len, at| unsafe { fault::copy(from.add(at), piece, len) })
    }

    pub fn fill(&mut self, bytes: &[u8]) -> usize {
        // SAFETY: the slice is readable.
        unsafe { self.fill_from(bytes.as_ptr(), bytes.len()) }
    }

    pub fn receive_on(&mut self, socket: Fd, flags: i32) -> Result<usize> {
        /// The kernel never writes here, but memcheck wants an address.
        static NOWHERE: [AtomicU8; SMALL_DISCARD] = [const { AtomicU8::new(0) }; SMALL_DISCARD];
        let flags = if self.discards { flags | libc::MSG_TRUNC } else { flags };
        if self.discards && self.len <= SMALL_DISCARD {
            let mut nowhere = Sink { start: NOWHERE.as_ptr().cast_mut().cast(), discards: false, ..self.reborrow() };
            return nowhere.receive_on(socket, flags).inspect(|&count| self.advance(count));
        }
        self.transfer(socket, [libc::SYS_recvfrom, libc::SYS_recvmsg], flags)
    }
}
