//! vfork. The calling thread stands still until the child has gone, so another serves the child meanwhile.
//!
//! Sockets without close-on-exec are given away before the call. The child shares the parent's memory, so it must
//! change no state of the library.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use zerocopy::IntoBytes;

use super::bare;
use super::fork::has_managed_connections;
use crate::connection::Handle;
use crate::connection::Way;
use crate::connection::vforked::EscapeRequest;
use crate::device::verbs::monitor::KeepReader;
use crate::socket::gifts::Gifts;
use crate::socket::{escape, quiesce};
use crate::sys::fd::Fd;
use crate::sys::own_thread::OwnThread;
use crate::sys::poll::{Events, PollEntry};
use crate::sys::private::{LimitKept, PrivateFd};
use crate::sys::thread::{Section, Thread};
use crate::sys::{Errno, Result, fd, net, poll};
use crate::wire::Reason;

struct Helper {
    thread: OwnThread,
    /// The child's end, and the thread's.
    line: [PrivateFd; 2],
    _reader: KeepReader,
}

thread_local! {
    /// Where the call returns to. The child overwrites the stack, so it cannot be kept there.
    static CALLER: Cell<usize> = const { Cell::new(0) };
    // Neither has a destructor, which would be registered through malloc.
    static LIMIT: Cell<Option<ManuallyDrop<LimitKept>>> = const { Cell::new(None) };
    static HELPER: Cell<Option<ManuallyDrop<Helper>>> = const { Cell::new(None) };
}

impl Helper {
    fn start(gifts: Gifts) -> Result<Self> {
        // The hooks would take the child for a bare task and pass its calls on, so it would never ask this thread.
        if bare::may_exist() {
            return Err(Errno(libc::EBUSY));
        }
        let _section = Section::enter();
        let [childs, own] = net::unix_pair()?;
        let line = [PrivateFd::duplicate(childs.get())?, PrivateFd::duplicate(own.get())?];
        let own = line[1].get();
        let thread = OwnThread::spawn(c"sidelane-vfork", move || serve(own, gifts))?;
        Ok(Self { thread, line, _reader: KeepReader::begin() })
    }

    fn stop(self) {
        let _section = Section::enter();
        // Closing would not do, since a child's child may have both ends.
        self.thread.join(|| _ = net::shutdown(self.line[1].get(), libc::SHUT_RDWR));
    }
}

fn serve(line: Fd, mut gifts: Gifts) {
    let mut request = EscapeRequest::default();
    loop {
        let _ = poll::wait(&mut [PollEntry::new(line, Events::IN)], None);
        match net::receive(line, request.as_mut_bytes()) {
            Err(Errno::AGAIN) => continue,
            Ok(len) if len == size_of::<EscapeRequest>() => {}
            _ => return,
        }
        let is_meant = |handle: &Handle| handle.lock().is_some_and(|it| fd::inode(it.io.fd()) == Some(request.inode));
        let handle = Handle::at(request.index as u32).filter(is_meant);
        handle.filter(|&handle| !gifts.has(handle)).inspect(|&handle| gifts.add(handle));
        let _ = net::send(line, &[0]);
    }
}

/// vfork is about to be called, and to return to `caller`. Returns whether it must return to [`finish`] instead.
pub fn prepare(caller: usize) -> bool {
    if !quiesce::is_at_work() || Thread::current().vfork_line.get().is_some() {
        return false;
    }
    let errno = Errno::last();
    let gifts = Gifts::of_inherited(Way::Spawn);
    let helper = has_managed_connections().then(|| Helper::start(gifts)).transpose().unwrap_or_else(|_| {
        escape::escape_open(Reason::NoResources);
        None
    });
    Thread::current().vfork_line.set(Some(helper.as_ref().map_or(Fd::NONE, |helper| helper.line[0].get())));
    HELPER.set(helper.map(ManuallyDrop::new));
    LIMIT.set(Some(ManuallyDrop::new(LimitKept::begin())));
    CALLER.set(caller);
    errno.set();
    true
}

/// vfork has returned, in the child or in the parent. Gives the address to go on at.
pub fn finish(is_child: bool) -> usize {
    let caller = CALLER.get();
    let errno = Errno::last();
    if !is_child {
        let helper = HELPER.take();
        Thread::current().vfork_line.set(None);
        if let Some(helper) = helper {
            ManuallyDrop::into_inner(helper).stop();
        }
        drop(LIMIT.take().map(ManuallyDrop::into_inner));
        errno.set();
    }
    caller
}
