//! Stands between the kernel and the program's signal handlers.
//!
//! A signal that arrives while its thread holds one of the library's locks is put off until the lock is free, so a
//! handler may use any socket, or jump away. And a call that spins in user space learns that a handler has run, so it
//! can give EINTR as the kernel would. The program reads back its own handlers and flags.

#![allow(unsafe_code, reason = "installs and runs signal handlers")]

use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use libc::{SA_NODEFER, SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, sigaction, siginfo_t};

use crate::connection::calls;
use crate::setup;
use crate::sys::action::{self, Handler};
use crate::sys::thread::Thread;
use crate::sys::{Errno, Result, eventfd, fault, signal};

const SIGNALS: usize = 65;

/// The program's [`Handler`]s. A store (`Release`) pairs with the load in [`relay`].
static HANDLERS: [AtomicUsize; SIGNALS] = [const { AtomicUsize::new(0) }; SIGNALS];
/// The signals that siginterrupt has marked. It guards no other memory.
static INTERRUPTING: AtomicU64 = AtomicU64::new(0);

/// Sets the action that the kernel has, or would have without the library's handler for bad buffers.
///
/// # Safety
/// As for [`action::exchange`].
unsafe fn real(signal: i32, new: Option<&sigaction>) -> Result<sigaction> {
    // SAFETY: the action is passed on unchanged, and the caller ensures that its handler may run on this signal.
    unsafe {
        if fault::SIGNALS.contains(&signal) && !setup::stands_aside() {
            fault::exchange_action(signal, new)
        } else {
            action::exchange(signal, new).map(|old| fault::reveal_action(signal, old))
        }
    }
}

/// A fault of the running instruction cannot wait, and neither can abort.
fn can_wait(signal: i32, info: &siginfo_t) -> bool {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    signal != SIGABRT && !(matches!(signal, SIGSEGV | SIGBUS | SIGFPE | SIGILL | SIGTRAP | SIGSYS) && info.si_code > 0)
}

/// Makes the signal pending again, and keeps it blocked after this handler returns.
fn put_off(thread: &Thread, signal: i32, info: &siginfo_t, context: &mut libc::ucontext_t) {
    signal::change_mask(libc::SIG_BLOCK, signal::bit(signal));
    // SAFETY: the mask is whole.
    unsafe { libc::sigaddset(&mut context.uc_sigmask, signal) };
    signal::queue(signal, info);
    thread.defer(signal);
}

/// The handler that the kernel has. The program's may throw, or cancel its thread.
unsafe extern "C-unwind" fn relay(signal: i32, info: *mut siginfo_t, context: *mut c_void) {
    let thread = Thread::current();
    let handler = Handler(HANDLERS[signal as usize].load(Acquire));
    eventfd::interrupt_sleep();
    // SAFETY: the kernel passes both, for SA_SIGINFO.
    if thread.is_inside() && can_wait(signal, unsafe { &*info }) {
        // SAFETY: the kernel passes a valid `siginfo_t` and `ucontext_t` for SA_SIGINFO, and only this handler uses
        // them.
        unsafe { put_off(thread, signal, &*info, &mut *context.cast()) };
    } else {
        if !thread.is_inside() {
            let errno = Errno::last();
            calls::leave();
            errno.set();
        }
        if handler.flags() & SA_RESETHAND != 0 {
            // SAFETY: the default action has no handler.
            let _ = unsafe { real(signal, Some(&action::default())) };
        }
        thread.handlers.set(thread.handlers.get().wrapping_add(1));
        thread.interruptions.set(thread.interruptions.get().wrapping_add((handler.flags() & SA_RESTART == 0).into()));
        // SAFETY: the program gave this function for this signal.
        let run = || unsafe { handler.call(signal, info, context) };
        thread.run_handler(if handler.flags() & SA_NODEFER == 0 { signal::bit(signal) } else { 0 }, run);
    }
}

/// sigaction. Gives the action that the program had set before.
///
/// # Safety
/// The new handler is `SIG_DFL`, `SIG_IGN` or a function that may run on this signal.
pub unsafe fn set_action(signal: i32, new: Option<sigaction>) -> Result<sigaction> {
    let cell = HANDLERS.get(signal as usize).ok_or(Errno::INVAL)?;
    let relay = relay as *const () as usize;
    let mut before = Handler(cell.load(Relaxed));
    let mut given = new;
    // A vfork child has its own actions, but the table is its parent's.
    let is_handler = |new: &&mut sigaction| ![SIG_DFL, SIG_IGN, relay].contains(&new.sa_sigaction);
    if let Some(new) = given.as_mut().filter(is_handler).filter(|_| !setup::stands_aside()) {
        before = Handler(cell.swap(Handler::of(new).0, Release));
        // The kernel would reset the action for a signal that is only put off.
        new.sa_sigaction = relay;
        new.sa_flags = new.sa_flags & !SA_RESETHAND | SA_SIGINFO;
    }
    // SAFETY: the handler is the caller's, or `relay`, which calls that.
    let old = unsafe { real(signal, given.as_ref()) }?;
    Ok(if old.sa_sigaction == relay { before.restored_in(old) } else { old })
}

/// The action that the program has set.
fn get_action(signal: i32) -> Result<sigaction> {
    // SAFETY: it sets nothing.
    unsafe { set_action(signal, None) }
}

/// The two meanings of `signal`.
#[derive(Clone, Copy)]
pub enum Flavour {
    Bsd,
    SystemV,
}

/// signal. Gives the old handler.
///
/// # Safety
/// As for [`set_action`].
pub unsafe fn set_handler(signal: i32, handler: usize, flavour: Flavour) -> Result<usize> {
    if handler == libc::SIG_ERR || !(1..SIGNALS as i32).contains(&signal) {
        return Err(Errno::INVAL);
    }
    let mut action = sigaction { sa_sigaction: handler, ..action::default() };
    match flavour {
        Flavour::Bsd => {
            // SAFETY: the mask is writable.
            unsafe { libc::sigaddset(&mut action.sa_mask, signal) };
            action.sa_flags = if INTERRUPTING.load(Relaxed) & signal::bit(signal) == 0 { SA_RESTART } else { 0 };
        }
        Flavour::SystemV => action.sa_flags = SA_RESETHAND | SA_NODEFER,
    }
    // SAFETY: the caller ensures that the handler may run on this signal.
    unsafe { set_action(signal, Some(action)) }.map(|old| old.sa_sigaction)
}

/// siginterrupt.
pub fn set_interrupting(signal: i32, interrupts: bool) -> Result<usize> {
    let mut action = get_action(signal)?;
    if interrupts {
        INTERRUPTING.fetch_or(signal::bit(signal), Relaxed);
        action.sa_flags &= !SA_RESTART;
    } else {
        INTERRUPTING.fetch_and(!signal::bit(signal), Relaxed);
        action.sa_flags |= SA_RESTART;
    }
    // SAFETY: the signal has this handler already.
    unsafe { set_action(signal, Some(action)) }.map(|_| 0)
}

/// sigset, whose `real` installs handlers behind the library's back.
pub fn set_disposition(signal: i32, real: impl FnOnce() -> usize) -> usize {
    let before = get_action(signal);
    let old = real();
    if let Ok(now) = get_action(signal) {
        // SAFETY: the signal has this handler already.
        let _ = unsafe { set_action(signal, Some(now)) };
    }
    const SIG_HOLD: usize = 2;
    before.ok().filter(|_| ![libc::SIG_ERR, SIG_HOLD].contains(&old)).map_or(old, |before| before.sa_sigaction)
}
