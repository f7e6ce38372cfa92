//! The calling thread: its critical sections, which signal handlers have run on it, and its cancellation.

#![allow(unsafe_code, reason = "signal handlers reach the thread-local state")]

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use super::number::Fd;
use super::{signal, syscall};

/// What the library knows about one thread. Only that thread and its signal handlers touch it.
pub struct Thread {
    depth: Cell<u32>,
    /// Signals that arrived inside a section, and stay blocked until it ends. Bit 0 is signal 1.
    deferred: Cell<u64>,
    /// How many signal handlers have run.
    pub handlers: Cell<u32>,
    /// How many of those lacked `SA_RESTART`.
    pub interruptions: Cell<u32>,
    /// The handler that runs, or that has been left by a jump.
    handler: Cell<Option<Handler>>,
    /// Set during a vfork, whose child runs on this storage. It is the child's socket to its parent's helper thread, if
    /// it has one.
    pub vfork_line: Cell<Option<Fd>>,
    /// Set while a dependency must not get a socket.
    pub refuses_sockets: Cell<bool>,
    /// Whether the library has started it.
    pub is_own: Cell<bool>,
    /// How many `TransientNumbers` it has.
    pub(super) transients: Cell<u32>,
}

#[derive(Clone, Copy)]
struct Handler {
    /// The signal, if it is blocked while its handler runs.
    blocked: u64,
    /// An address on the stack, above the handler's frames.
    frame: usize,
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            depth: Cell::new(0),
            deferred: Cell::new(0),
            handlers: Cell::new(0),
            interruptions: Cell::new(0),
            handler: Cell::new(None),
            vfork_line: Cell::new(None),
            refuses_sockets: Cell::new(false),
            is_own: Cell::new(false),
            transients: Cell::new(0),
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

    /// Runs one of the program's signal handlers. `blocked` is its signal's bit, unless it has SA_NODEFER.
    pub fn run_handler(&self, blocked: u64, handler: impl FnOnce()) {
        let outer = self.handler.replace(Some(Handler { blocked, frame: (&raw const blocked).addr() }));
        handler();
        self.handler.set(outer);
    }

    /// Whether the thread may have been interrupted inside `malloc`. A handler that has jumped away is over once its
    /// frames are gone, or its signal is unblocked.
    pub fn is_in_handler(&self) -> bool {
        const DEEPEST_HANDLER: usize = 1 << 20;
        let runs = |Handler { blocked, frame }| {
            frame.wrapping_sub((&raw const blocked).addr()) < DEEPEST_HANDLER
                && signal::change_mask(libc::SIG_BLOCK, 0) & blocked == blocked
        };
        self.handler.set(self.handler.get().filter(|&handler| runs(handler)));
        self.handler.get().is_some()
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

/// The NUMA node on which the calling thread runs now.
pub fn numa_node() -> Option<u32> {
    let mut node = 0u32;
    // SAFETY: getcpu writes one number, and takes null for the other two arguments.
    unsafe { syscall!(SYS_getcpu, 0, &raw mut node, 0) }.ok().map(|_| node)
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
