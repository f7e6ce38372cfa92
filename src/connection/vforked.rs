//! What a child of vfork does with its parent's connections.
//!
//! It has the parent's memory, but descriptors of its own, so the table is not its table. It follows no socket. Before
//! it uses or copies one of the parent's, it has the parent take that off its lane.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Handle;
use crate::setup;
use crate::sys::fd::Fd;
use crate::sys::poll::{self, Events, PollEntry};
use crate::sys::thread::Thread;
use crate::sys::{Errno, fd, net};

/// The answer is one byte.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct EscapeRequest {
    /// [`Handle::index`].
    pub index: u64,
    /// That of the child's descriptor, whose number may stand for something else by now.
    pub inode: u64,
}

#[inline]
pub fn is_child() -> bool {
    Thread::current().vfork_line.get().is_some() && setup::stands_aside()
}

#[cold]
pub(super) fn request_escape(handle: Handle, fd: Fd) {
    let Some(line) = Thread::current().vfork_line.get().filter(|_| handle.is_managed()) else { return };
    let Some(inode) = fd::inode(fd) else { return };
    if net::send(line, EscapeRequest { index: handle.index().into(), inode }.as_bytes()).is_ok() {
        while poll::wait(&mut [PollEntry::new(line, Events::IN)], None) == Err(Errno::INTR) {}
        let _ = net::receive(line, &mut [0]);
    }
}
