//! The program's calls that are under way on a connection.
//!
//! The kernel looks a call's descriptors up once, and keeps their files open until the call returns. So does a record
//! here: for the socket, and for the pipe or file of a splice or sendfile. The record ends when the call returns or is
//! cancelled, and before a signal handler runs, as the kernel's call would. So a jump leaves nothing behind.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::Handle;
use crate::sys::fd::Fd;
use crate::sys::private::PrivateFd;
use crate::sys::thread::{Section, Thread};

thread_local! {
    /// The connection that has a record of this thread's call.
    static CURRENT: Cell<Option<Handle>> = const { Cell::new(None) };
}

/// How many calls use each number as their file. Higher numbers share the counts, which guard no other memory.
static USERS: [AtomicU32; 4096] = [const { AtomicU32::new(0) }; 4096];

fn users(fd: Fd) -> &'static AtomicU32 {
    &USERS[fd.index() % USERS.len()]
}

/// Whether a call may be using `fd` as its pipe or file.
#[inline]
pub fn may_use(fd: Fd) -> bool {
    users(fd).load(Relaxed) != 0
}

/// As [`may_use`], for any of `numbers`.
pub fn may_use_any(numbers: &RangeInclusive<i32>) -> bool {
    numbers.clone().take(USERS.len()).map(Fd).any(may_use)
}

/// A call's pipe or file. It goes by the program's own number for as long as it can: a copy costs system calls, and
/// closing one releases the process's record locks on the file.
struct File {
    fd: Fd,
    _copy: Option<PrivateFd>,
}

impl File {
    fn new(fd: Fd, copy: Option<PrivateFd>) -> Self {
        users(fd).fetch_add(1, Relaxed);
        Self { fd, _copy: copy }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        users(self.fd).fetch_sub(1, Relaxed);
    }
}

struct Call {
    thread: usize,
    file: Option<File>,
}

fn this_thread() -> usize {
    std::ptr::from_ref(Thread::current()).addr()
}

#[derive(Default)]
pub struct Calls(SmallVec<[Call; 1]>);

impl Calls {
    /// Makes a record of the calling thread's call, unless it has one.
    pub fn enter(&mut self, handle: Handle) {
        if self.own().is_none() {
            self.add(handle, None);
        }
    }

    fn add(&mut self, handle: Handle, file: Option<File>) {
        CURRENT.set(Some(handle));
        self.0.push(Call { thread: this_thread(), file });
    }

    fn own(&self) -> Option<&Call> {
        self.0.iter().find(|call| call.thread == this_thread())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Starts the record of a call between this socket and `file`. It lasts until [`leave`].
    pub fn enter_with(&mut self, handle: Handle, file: Fd) {
        self.add(handle, Some(File::new(file, None)));
    }

    /// The number of the calling thread's file, which holds while the connection is locked. It is [`Fd::NONE`] if the
    /// file could not be kept. Gives `None` once a signal handler has ended the record.
    pub fn own_file(&self) -> Option<Fd> {
        Some(self.own()?.file.as_ref()?.fd)
    }

    /// The program is about to close these numbers. Each call that uses one goes on with a copy. Returns whether there
    /// was one, whose thread must then be woken.
    pub fn keep_files(&mut self, closing: &RangeInclusive<i32>) -> bool {
        let files = self.0.iter_mut().filter_map(|call| call.file.as_mut());
        let mut has_moved = false;
        for file in files.filter(|file| closing.contains(&file.fd.0)) {
            let copy = PrivateFd::duplicate(file.fd).ok();
            *file = File::new(copy.as_ref().map_or(Fd::NONE, PrivateFd::get), copy);
            has_moved = true;
        }
        has_moved
    }
}

/// Ends the record of the thread's call, and closes what only that has kept open. The thread holds no lock.
pub fn leave() {
    let _section = Section::enter();
    if let Some(handle) = CURRENT.take() {
        handle.update(|connection| {
            connection.calls.0.retain(|call| call.thread != this_thread());
            connection.close_if_orphaned();
        });
    }
}
