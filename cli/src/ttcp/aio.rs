//! Several buffers in flight at once, by Linux AIO.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use sidelane_core::sys::aio::{Completion, PREAD, PWRITE};

use super::buffer::Buffer;

/// A ring of buffers whose requests complete in the order of their submission.
pub struct Pipeline {
    context: usize,
    slots: Vec<Slot>,
    next: usize,
}

struct Slot {
    buffer: Buffer,
    request: libc::iocb,
    is_busy: bool,
    result: Option<i64>,
}

fn check(returned: libc::c_long) -> io::Result<usize> {
    usize::try_from(returned).map_err(|_| io::Error::last_os_error())
}

impl Pipeline {
    pub fn new(buffers: Vec<Buffer>) -> Result<Self> {
        let mut context = 0usize;
        // SAFETY: `context` is writable.
        check(unsafe { libc::syscall(libc::SYS_io_setup, buffers.len(), &raw mut context) })
            .context("cannot set up AIO")?;
        // SAFETY: all zeroes is a valid `iocb`.
        let slot = |buffer| Slot { buffer, request: unsafe { std::mem::zeroed() }, is_busy: false, result: None };
        Ok(Self { context, slots: buffers.into_iter().map(slot).collect(), next: 0 })
    }

    fn submit(&mut self, stream: &TcpStream, opcode: u16) -> Result<()> {
        let slot = &mut self.slots[self.next];
        let request = &mut slot.request;
        let bytes = slot.buffer.bytes();
        request.aio_data = self.next as u64;
        request.aio_lio_opcode = opcode;
        request.aio_fildes = stream.as_raw_fd() as u32;
        request.aio_buf = bytes.as_mut_ptr() as u64;
        request.aio_nbytes = bytes.len() as u64;
        // SAFETY: the buffer is left alone until its completion, or until `drop` has ended the context.
        check(unsafe { libc::syscall(libc::SYS_io_submit, self.context, 1, [&raw mut *request].as_ptr()) })?;
        slot.is_busy = true;
        self.next = (self.next + 1) % self.slots.len();
        Ok(())
    }

    /// Waits for the oldest buffer, and gives the bytes that its request moved, if it had one.
    fn reclaim(&mut self) -> Result<Option<usize>> {
        while self.slots[self.next].is_busy && self.slots[self.next].result.is_none() {
            let mut event = Completion { data: 0, request: 0, result: 0, result2: 0 };
            // SAFETY: there is room for one event.
            match check(unsafe { libc::syscall(libc::SYS_io_getevents, self.context, 1, 1, &raw mut event, 0usize) }) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                count => self.slots[event.data as usize].result = count.map(|_| Some(event.result))?,
            }
        }
        let slot = &mut self.slots[self.next];
        slot.is_busy = false;
        let count = |result: i64| usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result as i32));
        Ok(slot.result.take().map(count).transpose()?)
    }

    /// Sends `count` buffers. `prepare` gets each buffer and how many remain after it. `sent` gets each length.
    pub fn send(
        &mut self,
        stream: &TcpStream,
        count: u64,
        mut prepare: impl FnMut(&mut Buffer, u64) -> Result<()>,
        mut sent: impl FnMut(usize),
    ) -> Result<()> {
        for turn in 0..count + self.slots.len() as u64 {
            if let Some(length) = self.reclaim().context("cannot send")? {
                ensure!(length == self.slots[self.next].buffer.bytes().len(), "the connection ended within a buffer");
                sent(length);
            }
            if turn < count {
                prepare(&mut self.slots[self.next].buffer, count - 1 - turn)?;
                self.submit(stream, PWRITE).context("cannot send")?;
            } else {
                self.next = (self.next + 1) % self.slots.len();
            }
        }
        Ok(())
    }

    /// Hands what arrives to `consume`, until the stream ends.
    pub fn receive(&mut self, stream: &TcpStream, mut consume: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        loop {
            let length = self.reclaim().context("cannot read")?;
            let buffer = &mut self.slots[self.next].buffer;
            match length {
                Some(0) => return Ok(()),
                Some(length) => consume(&buffer.bytes()[..length]).and_then(|()| buffer.renew())?,
                None => {}
            }
            self.submit(stream, PREAD).context("cannot read")?;
        }
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // SAFETY: `self` owns the context. io_destroy ends its requests before their buffers are freed.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.context) };
    }
}
