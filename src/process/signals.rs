//! Stands between the kernel and the program's signal handlers.
//!
//! A signal that arrives while its thread holds one of the library's locks is put off until the lock is free, so a
//! handler may use any socket, or jump away. And a call that spins in user space learns that a handler has run, so it
//! can give EINTR as the kernel would. The program reads back its own handlers and flags.

#![allow(unsafe_code, reason = "installs and runs signal handlers")]

use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use libc::{SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, sigaction, siginfo_t};

use crate::sys::thread::{self, Thread};
use crate::sys::{Errno, Result, eventfd, process, signal, syscall};
use crate::{next, setup};

const SIGNALS: usize = 65;

/// The program's handler in the low bits, and its flags in the top three, so that one load gives a matching pair.
/// A store (`Release`) pairs with the load in [`relay`].
static HANDLERS: [AtomicUsize; SIGNALS] = [const { AtomicUsize::new(0) }; SIGNALS];
/// The signals that siginterrupt has marked. It guards no other memory.
static INTERRUPTING: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
struct Handler(usize);

impl Handler {
    const FLAGS: [i32; 3] = [SA_SIGINFO, SA_RESTART, SA_RESETHAND];
    const FIRST_BIT: usize = 61;

    fn of(action: &sigaction) -> Self {
        let bit = |index: usize| usize::from(action.sa_flags & Self::FLAGS[index] != 0) << (Self::FIRST_BIT + index);
        Self(action.sa_sigaction | bit(0) | bit(1) | bit(2))
    }

    fn address(self) -> usize {
        self.0 & ((1 << Self::FIRST_BIT) - 1)
    }

    fn flags(self) -> i32 {
        (0..3)
            .filter(|index| self.0 >> (Self::FIRST_BIT + index) & 1 != 0)
            .fold(0, |all, index| all | Self::FLAGS[index])
    }
}

fn real(signal: i32, new: Option<&sigaction>, old: Option<&mut sigaction>) -> Result<usize> {
    // SAFETY: the type is sigaction's.
    let call = unsafe { next!(sigaction(i32, Option<&sigaction>, Option<&mut sigaction>) -> i32) };
    // SAFETY: both structures outlive the call.
    Errno::check(unsafe { call(signal, new, old) } as isize)
}

fn blank() -> sigaction {
    // SAFETY: all zeroes is the default action.
    unsafe { std::mem::zeroed() }
}

/// A fault of the running instruction cannot wait, and neither can abort.
fn can_wait(signal: i32, info: &siginfo_t) -> bool {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    signal != SIGABRT && !(matches!(signal, SIGSEGV | SIGBUS | SIGFPE | SIGILL | SIGTRAP | SIGSYS) && info.si_code > 0)
}

/// Makes the signal pending again, and keeps it blocked after this handler returns.
fn put_off(thread: &Thread, signal: i32, info: &siginfo_t, context: &mut libc::ucontext_t) {
    signal::change_mask(libc::SIG_BLOCK, signal::bit(signal));
    // SAFETY: the mask and the information are whole.
    unsafe {
        libc::sigaddset(&mut context.uc_sigmask, signal);
        let _ = syscall!(SYS_rt_tgsigqueueinfo, process::id(), thread::id(), signal, std::ptr::from_ref(info));
    }
    thread.defer(signal);
}

/// The handler that the kernel has. The program's may throw, or cancel its thread.
unsafe extern "C-unwind" fn relay(signal: i32, info: *mut siginfo_t, context: *mut c_void) {
    let (thread, handler) = (Thread::current(), Handler(HANDLERS[signal as usize].load(Acquire)));
    let sleep_event = thread.interrupt();
    // SAFETY: the kernel passes both, for SA_SIGINFO.
    if thread.is_inside() && can_wait(signal, unsafe { &*info }) {
        // SAFETY: as above.
        unsafe { put_off(thread, signal, &*info, &mut *context.cast()) };
    } else {
        if handler.flags() & SA_RESETHAND != 0 {
            let errno = Errno::last();
            let _ = real(signal, Some(&blank()), None);
            errno.set();
        }
        thread.handlers.set(thread.handlers.get().wrapping_add(1));
        thread.interruptions.set(thread.interruptions.get().wrapping_add((handler.flags() & SA_RESTART == 0).into()));
        type Function = unsafe extern "C-unwind" fn(i32, *mut siginfo_t, *mut c_void);
        // SAFETY: the program gave this function for this signal. One that takes fewer arguments ignores the rest.
        unsafe { std::mem::transmute::<usize, Function>(handler.address())(signal, info, context) };
    }
    // This ends the sleep that the thread was about to begin.
    if !sleep_event.is_none() {
        eventfd::set(sleep_event);
    }
}

/// sigaction. Gives the action that the program had set before.
pub fn set_action(signal: i32, new: Option<sigaction>) -> Result<sigaction> {
    let cell = HANDLERS.get(signal as usize).ok_or(Errno::INVAL)?;
    let relay = relay as *const () as usize;
    let (mut old, mut before, mut given) = (blank(), Handler(cell.load(Relaxed)), new);
    // A vfork child has its own actions, but the table is its parent's.
    let is_handler = |new: &&mut sigaction| ![SIG_DFL, SIG_IGN, relay].contains(&new.sa_sigaction);
    if let Some(new) = given.as_mut().filter(is_handler).filter(|_| !setup::stands_aside()) {
        before = Handler(cell.swap(Handler::of(new).0, Release));
        // The kernel would reset the action for a signal that is only put off.
        new.sa_sigaction = relay;
        new.sa_flags = new.sa_flags & !SA_RESETHAND | SA_SIGINFO;
    }
    real(signal, given.as_ref(), Some(&mut old))?;
    if old.sa_sigaction == relay {
        old.sa_sigaction = before.address();
        old.sa_flags = old.sa_flags & !(SA_SIGINFO | SA_RESTART) | before.flags();
    }
    Ok(old)
}

/// The two meanings of `signal`.
#[derive(Clone, Copy)]
pub enum Flavour {
    Bsd,
    SystemV,
}

/// signal. Gives the old handler.
pub fn set_handler(signal: i32, handler: usize, flavour: Flavour) -> Result<usize> {
    if handler == libc::SIG_ERR || !(1..SIGNALS as i32).contains(&signal) {
        return Err(Errno::INVAL);
    }
    let mut action = sigaction { sa_sigaction: handler, ..blank() };
    match flavour {
        Flavour::Bsd => {
            // SAFETY: the mask is writable.
            unsafe { libc::sigaddset(&mut action.sa_mask, signal) };
            action.sa_flags = if INTERRUPTING.load(Relaxed) & signal::bit(signal) == 0 { SA_RESTART } else { 0 };
        }
        Flavour::SystemV => action.sa_flags = SA_RESETHAND | libc::SA_NODEFER,
    }
    set_action(signal, Some(action)).map(|old| old.sa_sigaction)
}

/// siginterrupt.
pub fn set_interrupting(signal: i32, interrupts: bool) -> Result<usize> {
    let mut action = set_action(signal, None)?;
    if interrupts {
        INTERRUPTING.fetch_or(signal::bit(signal), Relaxed);
        action.sa_flags &= !SA_RESTART;
    } else {
        INTERRUPTING.fetch_and(!signal::bit(signal), Relaxed);
        action.sa_flags |= SA_RESTART;
    }
    set_action(signal, Some(action)).map(|_| 0)
}

/// sigset, whose `real` installs handlers behind the library's back.
pub fn set_disposition(signal: i32, real: impl FnOnce() -> usize) -> usize {
    let before = set_action(signal, None);
    let old = real();
    if let Ok(now) = set_action(signal, None) {
        let _ = set_action(signal, Some(now));
    }
    before.ok().filter(|_| old == relay as *const () as usize).map_or(old, |before| before.sa_sigaction)
}
