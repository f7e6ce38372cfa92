//! The pipe that stands in for a socket in `splice`.

#![allow(unsafe_code, reason = "the spare pipe is kept with no lock")]

use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::AcqRel;

use rustix::pipe::{self, PipeFlags};

use crate::sys::fd::TransientFd;
use crate::sys::private::PrivateFd;
use crate::sys::thread::Section;
use crate::sys::transient::TransientNumbers;
use crate::sys::{Result, fd};

/// It blocks, and is empty between two steps.
pub(super) struct OwnPipe {
    pub ends: [PrivateFd; 2],
    pub capacity: usize,
}

/// Putting one there (`Release`) pairs with taking it.
static SPARE: AtomicPtr<OwnPipe> = AtomicPtr::new(null_mut());

impl OwnPipe {
    fn swap_spare(pipe: Option<Box<Self>>) -> Option<Box<Self>> {
        let spare = SPARE.swap(pipe.map_or(null_mut(), Box::into_raw), AcqRel);
        // SAFETY: the pointer is null or from `Box::into_raw`, and nobody else has it.
        (!spare.is_null()).then(|| unsafe { Box::from_raw(spare) })
    }

    fn make() -> Result<Box<Self>> {
        let _numbers = TransientNumbers::begin();
        let ends = <[_; 2]>::from(pipe::pipe_with(PipeFlags::CLOEXEC)?);
        let [reader, writer] = ends.map(|end| TransientFd::new(end, TransientNumbers::begin()));
        let ends = [PrivateFd::duplicate(reader.get())?, PrivateFd::duplicate(writer.get())?];
        Ok(Box::new(Self { ends, capacity: pipe::fcntl_getpipe_size(reader.get())? }))
    }

    /// Takes out the `count` bytes that it holds.
    pub fn empty<'a>(&self, buffer: &'a mut [MaybeUninit<u8>], count: usize) -> Result<&'a [u8]> {
        if count == 0 { Ok(&[]) } else { fd::read_fresh(self.ends[0].get(), &mut buffer[..count]) }
    }
}

/// Closes the pipe that waits for the next call, if there is one.
pub fn drop_spare_pipe() {
    let _section = Section::enter();
    OwnPipe::swap_spare(None);
}

/// Has a pipe for one call, and leaves it to the next. That of a call which has jumped away is never used again.
pub(super) struct Lease(pub Option<Box<OwnPipe>>);

impl Lease {
    pub fn take() -> Result<Self> {
        let _section = Section::enter();
        Ok(Self(Some(OwnPipe::swap_spare(None).map_or_else(OwnPipe::make, Ok)?)))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (_section, pipe) = (Section::enter(), self.0.take());
        drop(OwnPipe::swap_spare(pipe.filter(|pipe| rustix::io::ioctl_fionread(pipe.ends[0].get()) == Ok(0))));
    }
}
