//! The library's own threads. They take none of the program's signals, and never leave their section.

#![allow(unsafe_code, reason = "starts threads without the program's malloc")]

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::fs::MetadataExt;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::shortage::Shortage;
use super::thread::{self, Section, Thread, without_cancellation};
use super::{Errno, Result, clock, memory, signal, transient};
use crate::durations;
use crate::next;

/// More than these threads touch of their stacks.
const STACK_IN_USE: usize = 128 << 10;

/// How many exist. It guards no other memory.
static COUNT: AtomicU32 = AtomicU32::new(0);

pub struct OwnThread(libc::pthread_t);

impl OwnThread {
    pub fn spawn<F: FnOnce() + Send + 'static>(name: &'static CStr, work: F) -> Result<Self> {
        extern "C" fn main<F: FnOnce()>(start: *mut c_void) -> *mut c_void {
            let _section = Section::enter();
            Thread::current().is_own.set(true);
            // SAFETY: `spawn` gave this thread the box.
            let (name, work) = *unsafe { Box::from_raw(start.cast::<(&CStr, F)>()) };
            let _ = rustix::thread::set_name(name);
            // Before Linux 6.7, a stack may get huge pages too.
            let frame = (&raw const name).addr();
            memory::keep_pages_small(frame - STACK_IN_USE..frame);
            work();
            std::ptr::without_provenance_mut(thread::id() as usize)
        }
        // pthread_create calls the program's allocator, which the signal may have interrupted.
        if Shortage::Threads.note_if(Thread::current().is_in_handler()) {
            return Err(Errno::AGAIN);
        }
        transient::set_turn_taking(true);
        let start = Box::into_raw(Box::new((name, work)));
        let mut thread = 0;
        // The thread inherits the mask. glibc needs two signals, to cancel and to change every thread's credentials.
        let mask = signal::change_mask(libc::SIG_BLOCK, !(signal::bit(32) | signal::bit(33)));
        // SAFETY: `thread` is writable, and `main` takes the box over.
        let error =
            with_small_stack(|stack| unsafe { libc::pthread_create(&mut thread, stack, main::<F>, start.cast()) });
        signal::change_mask(libc::SIG_SETMASK, mask);
        if Shortage::Threads.note_if(error != 0) {
            // SAFETY: there is no thread to take it.
            drop(unsafe { Box::from_raw(start) });
            return Err(Errno(error));
        }
        COUNT.fetch_add(1, Relaxed);
        Ok(Self(thread))
    }

    /// Calls `stop`, and waits until the thread has left the process.
    pub fn join(self, stop: impl FnOnce()) {
        // It is uncounted first. If the count outlasted the thread, `program_threads` would be one too low.
        COUNT.fetch_sub(1, Relaxed);
        stop();
        let mut id = null_mut();
        // SAFETY: the thread is joinable, and only this value has its handle.
        without_cancellation(|| unsafe { libc::pthread_join(self.0, &mut id) });
        await_removal(id.addr() as i32);
    }
}

/// The kernel goes on counting a thread for a moment after the join, and unshare or setns would then fail.
fn await_removal(id: i32) {
    const YIELDS: u32 = 16;
    for tries in (0..).take_while(|_| signal::reaches_thread(id)) {
        if tries < YIELDS {
            rustix::thread::sched_yield();
        } else {
            clock::sleep(durations::THREAD_PAUSE);
        }
    }
    // The id goes just before the thread's place in the process. Both happen under a lock that a change of mask takes.
    let mask = signal::change_mask(libc::SIG_BLOCK, !0);
    signal::change_mask(libc::SIG_SETMASK, mask);
}

/// The default stack has megabytes, which count against a program that locks or limits its memory.
fn with_small_stack<T>(create: impl FnOnce(&libc::pthread_attr_t) -> T) -> T {
    let mut attributes = MaybeUninit::uninit();
    // SAFETY: the attributes are initialised before any other use, and the type is that of glibc's function.
    unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        let attributes = attributes.assume_init_mut();
        // glibc takes the process's thread-local storage out of each stack.
        let least = next!(__pthread_get_minstack(&libc::pthread_attr_t) -> isize)(attributes);
        if least > 0 {
            libc::pthread_attr_setstacksize(attributes, least as usize + 2 * STACK_IN_USE);
        }
        let created = create(attributes);
        libc::pthread_attr_destroy(attributes);
        created
    }
}

/// How many threads the kernel counts in this process, if /proc is there to say.
fn all_threads() -> Option<u64> {
    std::fs::metadata("/proc/self/task").ok()?.nlink().checked_sub(2)
}

/// How many of the threads that the kernel counts are the program's.
pub fn program_threads() -> Option<u64> {
    all_threads()?.checked_sub(COUNT.load(Relaxed).into())
}

/// A forked child has none of the library's threads.
pub fn forget_all() {
    COUNT.store(0, Relaxed);
}

/// Starts a thread that calls `exit(0)`, as glibc does when the last thread ends. Returns whether that has worked.
pub fn exit_on_new_thread() -> bool {
    extern "C" fn last(_: *mut c_void) -> *mut c_void {
        std::process::exit(0)
    }
    // SAFETY: the handle is writable, and the function takes no argument.
    unsafe { libc::pthread_create(&mut 0, null(), last, null_mut()) == 0 }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_thread_that_has_been_joined_has_left_the_process() {
        for _ in 0..1000 {
            let (tell, hear) = mpsc::channel();
            OwnThread::spawn(c"test", move || tell.send(thread::id()).unwrap()).unwrap().join(|| ());
            assert!(!std::fs::exists(format!("/proc/self/task/{}", hear.recv().unwrap())).unwrap());
        }
    }
}
