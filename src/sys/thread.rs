//! The calling thread: its critical sections, its signal handlers' traces, and its cancellation.

#![allow(unsafe_code, reason = "signal handlers reach the thread-local state")]

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence};

use super::number::Fd;
use super::signal;

/// What the library knows about one thread. Only that thread and its signal handlers touch it.
pub struct Thread {
    depth: Cell<u32>,
    /// Signals that arrived inside a section, and stay blocked until it ends. Bit 0 is signal 1.
    deferred: Cell<u64>,
    /// How many signal handlers have run.
    pub handlers: Cell<u32>,
    /// How many of those lacked `SA_RESTART`.
    pub interruptions: Cell<u32>,
    /// An eventfd for a handler to set, while the thread is on its way to sleep on it.
    sleep_event: Cell<Fd>,
    /// Null, or a word that tells other threads which call this one is blocked in. A handler takes it out of the call.
    pub call: Cell<*const AtomicU32>,
    /// Set during a vfork, whose child runs on this storage. It is the child's line to its parent, if it has one.
    pub vfork_line: Cell<Option<Fd>>,
    /// Set while a dependency must not get a socket.
    pub refuses_sockets: Cell<bool>,
    /// How many `TransientNumbers` it has.
    pub(super) transients: Cell<u32>,
    /// Whether it is in a call that has the program's turn.
    pub(super) has_turn: Cell<bool>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            depth: Cell::new(0),
            deferred: Cell::new(0),
            handlers: Cell::new(0),
            interruptions: Cell::new(0),
            sleep_event: Cell::new(Fd::NONE),
            call: Cell::new(std::ptr::null()),
            vfork_line: Cell::new(None),
            refuses_sockets: Cell::new(false),
            transients: Cell::new(0),
            has_turn: Cell::new(false),
        }
    };
}

impl Thread {
    #[inline]
    pub fn current() -> &'static Self {
        // SAFETY: the value has no destructor, so it lives as long as the thread, and `Thread` is not `Sync`.
        THREAD.with(|thread| unsafe { &*std::ptr::from_ref(thread) })
    }

    /// Whether the thread runs the library's own code, so that a hooked call comes from a dependency.
    #[inline]
    pub fn is_inside(&self) -> bool {
        self.depth.get() != 0
    }

    /// Notes that `signal` is blocked and pending, to be unblocked when the section ends.
    pub fn defer(&self, signal: i32) {
        self.deferred.set(self.deferred.get() | signal::bit(signal));
    }

    #[inline]
    pub fn set_sleep_event(&self, eventfd: Fd) {
        self.sleep_event.set(eventfd);
        compiler_fence(SeqCst);
    }

    /// A handler is about to run, and may never return. Gives the eventfd that ends the thread's next sleep, if any.
    pub fn interrupt(&self) -> Fd {
        // SAFETY: whoever sets the pointer clears it before the word is freed.
        if let Some(call) = unsafe { self.call.get().as_ref() } {
            call.store(0, Relaxed);
        }
        self.sleep_event.replace(Fd::NONE)
    }

    #[inline]
    pub fn has_deferred_signals(&self) -> bool {
        self.deferred.get() != 0
    }
}

/// While one exists, the program's signal handlers wait. Every lock is taken inside one.
pub struct Section(&'static Thread, PhantomData<*const ()>);

impl Section {
    #[inline]
    pub fn enter() -> Self {
        let thread = Thread::current();
        thread.depth.set(thread.depth.get() + 1);
        // The fences order the depth against this thread's own signal handlers.
        compiler_fence(SeqCst);
        Self(thread, PhantomData)
    }

    /// Takes back a section that was forgotten, as across a fork.
    pub fn resume() -> Self {
        Self(Thread::current(), PhantomData)
    }
}

impl Drop for Section {
    #[inline]
    fn drop(&mut self) {
        compiler_fence(SeqCst);
        let depth = self.0.depth.get() - 1;
        self.0.depth.set(depth);
        compiler_fence(SeqCst);
        if depth == 0 && self.0.has_deferred_signals() {
            signal::change_mask(libc::SIG_UNBLOCK, self.0.deferred.take());
        }
    }
}

pub fn id() -> i32 {
    rustix::thread::gettid().as_raw_pid()
}

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: i32, old: &mut i32) -> i32;
}

/// Gives the state that the thread had.
pub fn forbid_cancellation() -> i32 {
    const DISABLE: i32 = 1;
    let mut old = 0;
    pthread_setcancelstate(DISABLE, &mut old);
    old
}

/// Runs code that calls libc's cancellation points, and could not be unwound from there.
pub fn without_cancellation<T>(work: impl FnOnce() -> T) -> T {
    let mut old = forbid_cancellation();
    let result = work();
    pthread_setcancelstate(old, &mut old);
    result
}

/// Ends the thread here if it has been cancelled, as each of libc's blocking calls would.
#[inline]
pub fn cancellation_point() {
    unsafe extern "C-unwind" {
        safe fn pthread_testcancel();
    }
    pthread_testcancel()
}
