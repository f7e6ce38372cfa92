//! The pipe through which one step of `splice` reaches the program's.
//!
//! Only a splice between two pipes can be told not to wait, whatever their mode and on every kernel.

use std::mem::MaybeUninit;

use rustix::pipe::{self, PipeFlags, SpliceFlags};

use super::spares::Spares;
use crate::sys::fd::{Fd, TransientFd};
use crate::sys::private::PrivateFd;
use crate::sys::thread::Section;
use crate::sys::transient::TransientNumbers;
use crate::sys::{Result, fd};

/// It is empty between two steps.
pub(super) struct OwnPipe {
    reader: PrivateFd,
    writer: PrivateFd,
}

/// What a pipe holds by default.
pub(super) const CAPACITY: usize = 64 << 10;

static SPARES: Spares<OwnPipe, 4> = Spares::new();

impl OwnPipe {
    /// Lends `step` a pipe, or gives `None` if there is no descriptor for one. Call it with a connection locked, so that
    /// no fork comes in between.
    pub fn with<T>(step: impl FnOnce(&Self) -> T) -> Option<T> {
        let pipe = SPARES.take().or_else(|| Self::make().ok())?;
        let outcome = step(&pipe);
        SPARES.put(pipe);
        Some(outcome)
    }

    fn make() -> Result<Box<Self>> {
        let _numbers = TransientNumbers::begin();
        let ends = <[_; 2]>::from(pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?);
        let [reader, writer] = ends.map(|end| TransientFd::new(end, TransientNumbers::begin()));
        Ok(Box::new(Self { reader: PrivateFd::duplicate(reader.get())?, writer: PrivateFd::duplicate(writer.get())? }))
    }

    pub fn reader(&self) -> Fd {
        self.reader.get()
    }

    pub fn writer(&self) -> Fd {
        self.writer.get()
    }

    /// Takes up to `len` bytes from `source` without waiting.
    pub fn take_from(&self, source: Fd, len: usize) -> Result<usize> {
        Ok(pipe::splice(source, None, self.writer(), None, len, SpliceFlags::NONBLOCK)?)
    }

    /// Gives `target` as much as it takes without waiting, of the bytes that are `held`. The rest goes to `scratch`.
    pub fn pass_to(&self, target: Fd, held: usize, scratch: &mut [MaybeUninit<u8>]) -> Result<usize> {
        let moved = pipe::splice(self.reader(), None, target, None, held, SpliceFlags::NONBLOCK);
        fd::fill_fresh(self.reader(), &mut scratch[..held - moved.unwrap_or(0)])?;
        Ok(moved?)
    }
}

/// Closes the pipes that wait for the next step.
pub fn drop_spare_pipe() {
    let _section = Section::enter();
    while SPARES.take().is_some() {}
}
