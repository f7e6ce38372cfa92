//! What each call on a descriptor means.
//!
//! A function that takes `real` calls it where the kernel alone gives the right answer. It is the hooked libc function
//! with the program's own arguments.

pub mod aio;
mod backlog;
mod blocking;
mod bounce;
mod closing;
mod control;
mod descriptors;
pub mod escape;
mod exit;
pub mod family;
mod file_call;
pub mod gifts;
mod inheritance;
mod messages;
mod opening;
mod options;
mod own_pipe;
pub mod quiesce;
mod receive;
mod send;
mod sendfile;
mod spares;
mod splice;
pub mod uring;

pub use backlog::finish_shutdowns;
pub use closing::{close, close_from, close_range, close_stream, withdraw};
pub use control::{epoll_control, fcntl, ioctl};
pub use descriptors::{concerns_dup, dup, dup_onto, evict, note_unhooked, open, open_once, with_room};
pub use exit::close_at_exit;
pub use file_call::{is_in_call, keep_for_calls, keep_range_for_calls};
pub use inheritance::inherit;
pub use messages::{
    check_name, message_flags, receive_message, receive_messages, send_message, send_messages, serves_flags, vectored,
};
pub use opening::{accept, bind, connect, epoll_create, listen, socket};
pub use options::{get_option, set_option};
pub use own_pipe::drop_spare_pipe;
pub use receive::{receive, receive_from};
pub use send::{send, shutdown};
pub use sendfile::sendfile;
pub use splice::splice;

use crate::connection::table;
use crate::sys::fd::Fd;
use crate::sys::thread::Thread;
use crate::sys::{Errno, Result, private};

/// The hooked function.
pub trait Real: FnMut() -> Result<usize> {}

impl<F: FnMut() -> Result<usize>> Real for F {}

/// Whether a call on `fd` needs the library at all.
#[inline]
pub fn concerns(fd: Fd) -> bool {
    table::is_tracked(fd) || private::may_be_private(fd)
}

/// Answers a call on one of the library's own descriptors, which the program must find closed.
///
/// The verbs libraries do use them. Their call is made directly, as cancellation could not unwind through them.
///
/// # Safety
/// The arguments are valid for that system call, and the first is the descriptor.
#[inline]
#[allow(unsafe_code, reason = "passes the caller's arguments to the kernel")]
pub unsafe fn on_private(call: libc::c_long, [fd, second, third]: [usize; 3]) -> Option<Result<usize>> {
    private::is_private(Fd::returned(fd)).then(|| match Thread::current().is_inside() {
        // SAFETY: the arguments go unchanged to the system call for which they are valid.
        true => unsafe { crate::sys::raw(call, [fd, second, third, 0, 0, 0]) },
        false => Err(Errno::BADF),
    })
}
