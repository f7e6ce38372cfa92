//! The calling thread and process: critical sections, signal masks, identity.

use std::cell::Cell;
use std::ffi::c_void;
use std::io::Read;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence};

use super::loan::Loan;
use super::{Errno, fd, poll, syscall};

/// What the library knows about one thread. Only that thread and its signal handlers touch it.
pub struct Thread {
    depth: Cell<u32>,
    /// Signals that arrived inside a section, and stay blocked until it ends. Bit 0 is signal 1.
    deferred: Cell<u64>,
    /// How many signal handlers have run.
    pub handlers: Cell<u32>,
    /// How many of those lacked `SA_RESTART`.
    pub interruptions: Cell<u32>,
    /// An eventfd for a handler to set, while the thread is on its way to sleep on it. Otherwise -1.
    alarm: Cell<i32>,
    /// Null, or a word that tells other threads which call this one is blocked in. A handler takes it out of the call.
    pub call: Cell<*const AtomicU32>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread { depth: Cell::new(0), deferred: Cell::new(0), handlers: Cell::new(0), interruptions: Cell::new(0), alarm: Cell::new(-1), call: Cell::new(std::ptr::null()) }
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
        self.deferred.set(self.deferred.get() | signal_bit(signal));
    }

    #[inline]
    pub fn set_alarm(&self, eventfd: i32) {
        self.alarm.set(eventfd);
        compiler_fence(SeqCst);
    }

    /// A handler is about to run, and may never return. Gives the alarm, for [`Thread::sound`].
    pub fn interrupt(&self) -> i32 {
        // SAFETY: whoever sets the pointer clears it before the word is freed.
        if let Some(call) = unsafe { self.call.get().as_ref() } {
            call.store(0, Relaxed);
        }
        self.alarm.replace(-1)
    }

    /// Ends the sleep that the thread was about to begin when a handler ran.
    pub fn sound(&self, alarm: i32) {
        if alarm >= 0 {
            let _ = fd::write(alarm, &1u64.to_ne_bytes());
        }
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
            change_signal_mask(libc::SIG_UNBLOCK, self.0.deferred.take());
        }
    }
}

pub fn signal_bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// Changes the thread's signal mask, and returns the old one.
#[cold]
pub fn change_signal_mask(how: i32, signals: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: both sets are the kernel's eight bytes.
    let _ = unsafe { syscall!(SYS_rt_sigprocmask, how, &raw const signals, &raw mut old, 8) };
    old
}

/// Signals that the thread would take, and that are blocked for as long as this exists.
pub struct BlockedSignals(u64);

impl BlockedSignals {
    /// Gives `None` for an empty set.
    pub fn of(set: &libc::sigset_t) -> Option<Self> {
        // SAFETY: the set is longer, and starts with the kernel's eight bytes.
        let signals = unsafe { std::ptr::from_ref(set).cast::<u64>().read() };
        (signals != 0).then(|| Self(signals & !change_signal_mask(libc::SIG_BLOCK, signals)))
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        if self.0 != 0 {
            change_signal_mask(libc::SIG_UNBLOCK, self.0);
        }
    }
}

pub fn pid() -> i32 {
    // SAFETY: no arguments.
    unsafe { syscall!(SYS_getpid) }.unwrap_or(0) as i32
}

pub fn tid() -> i32 {
    // SAFETY: no arguments.
    unsafe { syscall!(SYS_gettid) }.unwrap_or(0) as i32
}

pub fn effective_uid() -> u32 {
    // SAFETY: no arguments.
    unsafe { syscall!(SYS_geteuid) }.unwrap_or(0) as u32
}

/// Sends `signal` to the calling thread.
pub fn raise(signal: i32) {
    // SAFETY: no pointers.
    let _ = unsafe { syscall!(SYS_tgkill, pid(), tid(), signal) };
}

pub fn yield_now() {
    // SAFETY: no arguments.
    let _ = unsafe { syscall!(SYS_sched_yield) };
}

/// Whether the process has ended. A zombie has.
pub fn has_ended(process: i32) -> bool {
    let _loan = Loan::begin();
    // SAFETY: no pointers.
    match unsafe { syscall!(SYS_pidfd_open, process, 0) } {
        Ok(handle) => {
            let ended = poll::now(handle as i32, libc::POLLIN) != 0;
            fd::close(handle as i32);
            ended
        }
        // SAFETY: no pointers; signal 0 only tests for existence.
        Err(_) => (unsafe { syscall!(SYS_kill, process, 0) }) == Err(Errno(libc::ESRCH)),
    }
}

/// How many threads the kernel counts in this process, if /proc is there to say.
pub fn thread_count() -> Option<u64> {
    use std::os::unix::fs::MetadataExt;
    std::fs::metadata("/proc/self/task").ok()?.nlink().checked_sub(2)
}

/// Runs code that calls libc's cancellation points, and could not be unwound from there.
pub fn without_cancellation<T>(work: impl FnOnce() -> T) -> T {
    const DISABLE: i32 = 1;
    unsafe extern "C" {
        fn pthread_setcancelstate(state: i32, old: *mut i32) -> i32;
    }
    let mut old = 0;
    // SAFETY: `old` is writable.
    unsafe { pthread_setcancelstate(DISABLE, &mut old) };
    let result = work();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(old, &mut old) };
    result
}

/// How many threads the library has. It guards no other memory.
static OWN_THREADS: AtomicU32 = AtomicU32::new(0);

/// How many of the threads that the kernel counts are the program's.
pub fn program_threads() -> Option<u64> {
    thread_count()?.checked_sub(OWN_THREADS.load(Relaxed).into())
}

/// A forked child has none of the library's threads.
pub fn forget_threads() {
    OWN_THREADS.store(0, Relaxed);
}

/// Starts a thread of the library's own, which takes none of the program's signals.
///
/// # Safety
/// `main` may use `argument` on another thread.
pub unsafe fn spawn(
    main: extern "C" fn(*mut c_void) -> *mut c_void,
    argument: *mut c_void,
) -> super::Result<libc::pthread_t> {
    // The thread inherits the mask. glibc needs two signals, to cancel and to change every thread's credentials.
    let (mask, mut thread) = (change_signal_mask(libc::SIG_BLOCK, !(signal_bit(32) | signal_bit(33))), 0);
    // SAFETY: `thread` is writable, and the caller vouches for the argument.
    let error = unsafe { libc::pthread_create(&mut thread, std::ptr::null(), main, argument) };
    change_signal_mask(libc::SIG_SETMASK, mask);
    OWN_THREADS.fetch_add((error == 0).into(), Relaxed);
    if error == 0 { Ok(thread) } else { Err(Errno(error)) }
}

/// Waits for the end of a thread from [`spawn`], once. The kernel goes on counting it for a moment after the join,
/// which unshare would mind.
pub fn join(thread: libc::pthread_t, stop: impl FnOnce()) {
    let before = thread_count();
    stop();
    // SAFETY: the thread is joinable, and only this caller has its handle.
    without_cancellation(|| unsafe { libc::pthread_join(thread, std::ptr::null_mut()) });
    OWN_THREADS.fetch_sub(1, Relaxed);
    let patience = super::clock::Instant::now() + std::time::Duration::from_millis(100);
    while matches!(before, Some(..=3)) && thread_count() == before && !patience.remaining().is_zero() {
        yield_now();
    }
}

pub fn name_thread(name: &std::ffi::CStr) {
    // SAFETY: the name ends in a NUL.
    let _ = unsafe { syscall!(SYS_prctl, libc::PR_SET_NAME, name.as_ptr()) };
}

/// Ends the thread here if it has been cancelled, as each of libc's blocking calls would.
#[inline]
pub fn cancellation_point() {
    unsafe extern "C-unwind" {
        fn pthread_testcancel();
    }
    // SAFETY: no arguments.
    unsafe { pthread_testcancel() }
}

/// Bytes from the kernel's random number generator.
pub fn random<const N: usize>() -> Option<[u8; N]> {
    let mut bytes = [0; N];
    // SAFETY: `bytes` is writable for N bytes.
    let mut fill = || unsafe { syscall!(SYS_getrandom, bytes.as_mut_ptr(), N, libc::GRND_NONBLOCK) } == Ok(N);
    // Soon after boot, a read of this device makes the kernel gather entropy, and unlike getrandom never waits for ever.
    let stir = || without_cancellation(|| std::fs::File::open("/dev/urandom")?.read(&mut [0])).is_ok();
    (fill() || (stir() && fill())).then_some(bytes)
}

pub fn limit(resource: u32) -> libc::rlimit {
    swap_limit(resource, None).unwrap_or(libc::rlimit { rlim_cur: 0, rlim_max: 0 })
}

/// Sets a limit, if one is given, and returns the old one.
pub fn swap_limit(resource: u32, new: Option<libc::rlimit>) -> super::Result<libc::rlimit> {
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    let new = new.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: `new` is null or readable, and `old` is writable.
    unsafe { syscall!(SYS_prlimit64, 0, resource, new, &raw mut old) }.map(|_| old)
}
