//! A cursor over the buffers of one send or receive call.

use std::marker::PhantomData;
use std::os::fd::RawFd;

use libc::iovec;

use super::{Errno, Result, net, syscall};

/// The kernel moves at most this much in one call.
const MOST: usize = 0x7fff_f000;

/// The part of a call's buffers that is still to be sent or filled.
#[derive(Clone)]
pub struct Buffers<'a> {
    /// The rest of the current buffer. Its length is zero only when nothing remains.
    start: *mut u8,
    len: usize,
    later: &'a [iovec],
    remaining: usize,
    /// MSG_TRUNC: received bytes are counted, and not stored.
    discards: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Buffers<'a> {
    /// # Safety
    /// The memory stays readable for a send, or writable for a receive, during `'a`.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        let len = len.min(MOST);
        Self { start, len, later: &[], remaining: len, discards: false, borrow: PhantomData }
    }

    /// # Safety
    /// As for [`Buffers::from_raw`], for every part.
    pub unsafe fn from_parts(parts: &'a [iovec]) -> Result<Self> {
        let mut remaining = 0usize;
        for part in parts {
            isize::try_from(part.iov_len).map_err(|_| Errno::INVAL)?;
            remaining = (remaining + part.iov_len).min(MOST);
        }
        let mut buffers = Self { later: parts, remaining, ..Self::source(&[]) };
        buffers.next_part();
        Ok(buffers)
    }

    /// Bytes to send. The result must not be filled.
    pub fn source(bytes: &'a [u8]) -> Self {
        // SAFETY: the slice is readable.
        unsafe { Self::from_raw(bytes.as_ptr().cast_mut(), bytes.len()) }
    }

    pub fn sink(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the slice is writable.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// A sink that throws `len` bytes away.
    pub fn discard(len: usize) -> Self {
        // SAFETY: a discarding sink never touches its memory.
        Self { discards: true, ..unsafe { Self::from_raw(std::ptr::null_mut(), len) } }
    }

    #[inline]
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// The next contiguous piece of memory. A discarding sink has none.
    pub fn piece(&self) -> (*mut u8, usize) {
        (self.start, if self.discards { 0 } else { self.len })
    }

    /// All that remains, if it is one piece of real memory.
    #[inline]
    pub fn as_whole(&self) -> Option<*mut [u8]> {
        (self.len == self.remaining && !self.start.is_null())
            .then(|| std::ptr::slice_from_raw_parts_mut(self.start, self.len))
    }

    /// Whether a copy would go through a null pointer, for which the kernel gives EFAULT.
    #[inline]
    pub fn is_null(&self) -> bool {
        let in_later_part = || self.later.iter().any(|part| part.iov_base.is_null() && part.iov_len != 0);
        (self.start.is_null() && self.len != 0 && !self.discards) || in_later_part()
    }

    /// Whether the next piece is mapped memory. It takes a system call, so it is for large pieces.
    pub fn is_mapped(&self) -> bool {
        let (start, len) = self.piece();
        // SAFETY: getauxval only reads, and MS_ASYNC does nothing but look the range up.
        unsafe {
            let skew = start as usize % libc::getauxval(libc::AT_PAGESZ) as usize;
            syscall!(SYS_msync, start as usize - skew, len + skew, libc::MS_ASYNC) != Err(Errno::NOMEM)
        }
    }

    /// The bytes before the next piece of `large` bytes or more, not counting the present one.
    pub fn before_large_piece(&self, large: usize) -> Self {
        let count = self.later.iter().take_while(|part| part.iov_len < large).count();
        let later = &self.later[..count];
        let remaining = self.remaining.min(self.len + later.iter().map(|part| part.iov_len).sum::<usize>());
        Self { later, remaining, ..self.clone() }
    }

    fn next_part(&mut self) {
        while let (0, [part, later @ ..]) = (self.len, self.later) {
            (self.start, self.len, self.later) = (part.iov_base.cast(), part.iov_len.min(self.remaining), later);
        }
    }

    /// Passes over up to `count` bytes, and gives `visit` each piece with its offset.
    #[inline]
    pub fn walk(&mut self, count: usize, mut visit: impl FnMut(*mut u8, usize, usize)) -> usize {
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

    pub fn advance(&mut self, count: usize) {
        self.walk(count, |_, _, _| ());
    }

    /// Copies up to `count` bytes out of the buffers.
    ///
    /// # Safety
    /// `to` is writable for `count` bytes.
    #[inline]
    pub unsafe fn drain_to(&mut self, to: *mut u8, count: usize) -> usize {
        // SAFETY: the promises of the caller and of the constructor.
        self.walk(count, |piece, len, at| unsafe { std::ptr::copy_nonoverlapping(piece, to.add(at), len) })
    }

    /// Copies up to `count` bytes into the buffers.
    ///
    /// # Safety
    /// `from` is readable for `count` bytes.
    #[inline]
    pub unsafe fn fill_from(&mut self, from: *const u8, count: usize) -> usize {
        let stores = !self.discards;
        self.walk(count, |piece, len, at| {
            if stores {
                // SAFETY: the promises of the caller and of the constructor.
                unsafe { std::ptr::copy_nonoverlapping(from.add(at), piece, len) }
            }
        })
    }

    pub fn fill(&mut self, bytes: &[u8]) -> usize {
        // SAFETY: the slice is readable.
        unsafe { self.fill_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Appends up to `count` bytes to `to`.
    pub fn append_to(&mut self, to: &mut Vec<u8>, count: usize) -> usize {
        // SAFETY: the constructor's promise.
        self.walk(count, |piece, len, _| to.extend_from_slice(unsafe { std::slice::from_raw_parts(piece, len) }))
    }

    /// One non-blocking send on a kernel socket.
    pub fn send_on(&mut self, socket: RawFd, flags: i32) -> Result<usize> {
        self.transfer(socket, [libc::SYS_sendto, libc::SYS_sendmsg], flags | libc::MSG_NOSIGNAL)
    }

    /// One non-blocking receive on a kernel socket.
    pub fn receive_on(&mut self, socket: RawFd, flags: i32) -> Result<usize> {
        let flags = if self.discards { flags | libc::MSG_TRUNC } else { flags };
        self.transfer(socket, [libc::SYS_recvfrom, libc::SYS_recvmsg], flags)
    }

    fn transfer(&mut self, socket: RawFd, [single, vectored]: [libc::c_long; 2], flags: i32) -> Result<usize> {
        let (socket, flags) = (socket as usize, (flags | libc::MSG_DONTWAIT) as usize);
        let moved = if self.later.is_empty() {
            // SAFETY: the constructor's promise.
            unsafe { super::raw(single, [socket, self.start as usize, self.len, flags, 0, 0]) }
        } else {
            let first = iovec { iov_base: self.start.cast(), iov_len: self.len };
            let parts: smallvec::SmallVec<[iovec; 16]> =
                [first].into_iter().chain(self.later.iter().copied()).collect();
            let mut message = net::message(&parts);
            // SAFETY: as above, and the message outlives the call.
            unsafe { super::raw(vectored, [socket, &raw mut message as usize, flags, 0, 0, 0]) }
        }?;
        self.advance(moved);
        Ok(moved)
    }
}
