//! The calling thread's signal mask, and signals to itself.

#![allow(unsafe_code, reason = "raw signal calls")]

use rustix::process::getpid;
use rustix::thread::gettid;

use super::syscall;

/// The signal's place in a mask.
pub fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// Changes the thread's signal mask, and returns the old one.
#[cold]
pub fn change_mask(how: i32, signals: u64) -> u64 {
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
        (signals != 0).then(|| Self(signals & !change_mask(libc::SIG_BLOCK, signals)))
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        if self.0 != 0 {
            change_mask(libc::SIG_UNBLOCK, self.0);
        }
    }
}

/// Sends `signal` to the calling thread once more, with the information that it came with.
pub fn queue(signal: i32, info: &libc::siginfo_t) {
    let process = getpid().as_raw_pid();
    let thread = gettid().as_raw_pid();
    // SAFETY: the information is whole.
    let _ = unsafe { syscall!(SYS_rt_tgsigqueueinfo, process, thread, signal, std::ptr::from_ref(info)) };
}

/// Whether this process has a thread with this id.
pub fn reaches_thread(id: i32) -> bool {
    // SAFETY: tgkill takes no pointer.
    unsafe { syscall!(SYS_tgkill, getpid().as_raw_pid(), id, 0) }.is_ok()
}

/// Sends `signal` to the calling thread.
pub fn raise(signal: i32) {
    // SAFETY: tgkill takes no pointer.
    let _ = unsafe { syscall!(SYS_tgkill, getpid().as_raw_pid(), gettid().as_raw_pid(), signal) };
}
