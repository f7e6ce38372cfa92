//! The library's handler for SIGSEGV and SIGBUS. It stands in front of whatever action the kernel would have had.
//!
//! The kernel keeps that action's mask and flags, so the program's handler runs on the stack that it has asked for.

#![allow(unsafe_code, reason = "installs and runs signal handlers")]

use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize};

use libc::{SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGBUS, SIGSEGV, sigaction, siginfo_t, ucontext_t};

use super::routine;
use crate::sys::action::{self, Handler};
use crate::sys::{Result, lock, process, signal};

pub const SIGNALS: [i32; 2] = [SIGSEGV, SIGBUS];

pub(super) const UNARMED: u8 = 0;
pub(super) const ARMED: u8 = 1;
pub(super) const RETIRED: u8 = 2;

/// It changes under [`exclusively`], and guards no other memory.
static STATE: AtomicU8 = AtomicU8::new(UNARMED);
/// The handlers that [`catch`] stands in front of. A store (`Release`) pairs with the load in [`behind`].
static BEHIND: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

#[inline]
pub(super) fn state() -> u8 {
    STATE.load(Relaxed)
}

fn cell(signal: i32) -> &'static AtomicUsize {
    &BEHIND[usize::from(signal == SIGBUS)]
}

fn behind(signal: i32) -> Handler {
    Handler(cell(signal).load(Acquire))
}

fn is_ours(action: &sigaction) -> bool {
    action.sa_sigaction == catch as *const () as usize
}

/// A lock that signal handlers may take. Its word names the holder's process, so a forked child finds it free.
fn exclusively<T>(work: impl FnOnce() -> T) -> T {
    /// Taking it (`Acquire`) pairs with the `Release` below.
    static HOLDER: AtomicU32 = AtomicU32::new(0);
    let mask = signal::change_mask(libc::SIG_BLOCK, u64::MAX);
    let own = process::id() as u32;
    while HOLDER.swap(own, Acquire) == own {
        lock::wait(&HOLDER, own, None);
    }
    let outcome = work();
    HOLDER.store(0, Release);
    lock::wake(&HOLDER, 1);
    signal::change_mask(libc::SIG_SETMASK, mask);
    outcome
}

/// Gives the kernel [`catch`], in front of `action`. Returns the action that was in effect.
///
/// # Safety
/// As for [`action::exchange`].
unsafe fn install(signal: i32, action: &sigaction) -> Result<sigaction> {
    let before = Handler(cell(signal).swap(Handler::of(action).0, Release));
    // The kernel would reset the action for a bad buffer, and an ignored signal must not end a system call.
    let restart = if action.sa_sigaction == SIG_IGN { SA_RESTART } else { 0 };
    let sa_flags = action.sa_flags & !SA_RESETHAND | SA_SIGINFO | restart;
    let ours = sigaction { sa_sigaction: catch as *const () as usize, sa_flags, ..*action };
    // SAFETY: `catch` is a handler for both signals.
    let old = unsafe { action::exchange(signal, Some(&ours)) }?;
    Ok(if is_ours(&old) { before.restored_in(old) } else { old })
}

fn in_kernel(signal: i32) -> Option<sigaction> {
    // SAFETY: it sets nothing.
    unsafe { action::exchange(signal, None) }.ok()
}

fn step_in(signal: i32) {
    if let Some(action) = in_kernel(signal).filter(|action| !is_ours(action)) {
        // SAFETY: the kernel had this very handler.
        let _ = unsafe { install(signal, &action) };
    }
}

/// Returns whether the kernel had [`catch`].
fn step_out(signal: i32) -> bool {
    let action = in_kernel(signal).filter(is_ours).map(|ours| behind(signal).restored_in(ours));
    // SAFETY: `catch` would have called this very handler.
    action.is_some_and(|action| unsafe { action::exchange(signal, Some(&action)) }.is_ok())
}

/// Installs the handler. Call this before the library first copies payload.
#[inline]
pub fn arm() {
    #[cold]
    fn arm_once() {
        exclusively(|| {
            if state() == UNARMED {
                SIGNALS.into_iter().for_each(step_in);
                STATE.store(ARMED, Relaxed);
            }
        });
    }
    if state() == UNARMED {
        arm_once();
    }
}

/// Gives the kernel the program's actions back, for good. The library will copy no more payload.
pub fn retire() {
    if STATE.swap(RETIRED, Relaxed) == ARMED {
        exclusively(|| SIGNALS.map(step_out));
    }
}

/// As [`action::exchange`], for one of [`SIGNALS`]. The library's handler stays in front, and out of sight.
///
/// # Safety
/// As for [`action::exchange`].
pub unsafe fn exchange_action(signal: i32, new: Option<&sigaction>) -> Result<sigaction> {
    exclusively(|| match new.filter(|new| state() == ARMED && !is_ours(new)) {
        // SAFETY: the caller ensures that the handler may run on this signal, and `catch` only calls it.
        Some(new) => unsafe { install(signal, new) },
        // SAFETY: the action is passed on unchanged, and the caller ensures that its handler may run on this signal.
        None => unsafe { action::exchange(signal, new) }.map(|old| reveal_action(signal, old)),
    })
}

/// What the kernel would have had in place of `action`, without the library's handler.
pub fn reveal_action(signal: i32, action: sigaction) -> sigaction {
    if is_ours(&action) { behind(signal).restored_in(action) } else { action }
}

fn is_ignored(signal: i32) -> bool {
    state() == ARMED && behind(signal).address() == SIG_IGN
}

/// Whether [`with_ignored_signals`] has anything to do.
pub fn hides_ignored_signal() -> bool {
    SIGNALS.into_iter().any(is_ignored)
}

/// Makes a call that starts another program. That inherits SIG_IGN, but would get SIG_DFL in place of a handler.
pub fn with_ignored_signals<T>(call: impl FnOnce() -> T) -> T {
    let lifted = SIGNALS.map(|signal| (is_ignored(signal) && exclusively(|| step_out(signal))).then_some(signal));
    let outcome = call();
    lifted.into_iter().flatten().for_each(|signal| exclusively(|| step_in(signal)));
    outcome
}

/// While one exists, a fault reaches the handler also in a thread that blocks it. It costs a system call.
pub struct Unblocked(u64);

impl Unblocked {
    pub fn begin() -> Self {
        let both = signal::bit(SIGSEGV) | signal::bit(SIGBUS);
        Self(both & signal::change_mask(libc::SIG_UNBLOCK, both))
    }
}

impl Drop for Unblocked {
    fn drop(&mut self) {
        if self.0 != 0 {
            signal::change_mask(libc::SIG_BLOCK, self.0);
        }
    }
}

/// Whether the kernel has forced the signal on the thread, so that it cannot be ignored.
fn is_fault(signal: i32, info: &siginfo_t) -> bool {
    info.si_code > 0 && (signal, info.si_code) != (SIGBUS, libc::BUS_MCEERR_AO)
}

/// Whether the interrupted instruction will fault in the same way when it runs again.
fn will_repeat(info: &siginfo_t, context: &ucontext_t) -> bool {
    #[cfg(target_arch = "x86_64")]
    let faulted_at = context.uc_mcontext.gregs[libc::REG_CR2 as usize] as usize;
    #[cfg(target_arch = "aarch64")]
    let faulted_at = context.uc_mcontext.fault_address as usize;
    // SAFETY: any bytes make an address.
    (1..libc::SI_KERNEL).contains(&info.si_code) && unsafe { info.si_addr() }.addr() == faulted_at
}

/// Lets the kernel end the process when the handler returns, with the same information and the same registers.
fn take_default_action(signal: i32, info: &siginfo_t, context: &ucontext_t) {
    // SAFETY: the default action has no handler.
    let _ = unsafe { action::exchange(signal, Some(&action::default())) };
    // A second fault is the better way, since the kernel also logs that.
    if !will_repeat(info, context) {
        signal::change_mask(libc::SIG_BLOCK, signal::bit(signal));
        signal::queue(signal, info);
    }
}

/// The handler that the kernel has. The program's may throw, or cancel its thread.
unsafe extern "C-unwind" fn catch(signal: i32, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both, for SA_SIGINFO.
    let (details, registers) = unsafe { (&*info, &mut *context.cast()) };
    let is_fault = is_fault(signal, details);
    let handler = behind(signal);
    match handler.address() {
        _ if is_fault && routine::recover(registers) => {}
        SIG_IGN if !is_fault => {}
        // The first process of a pid namespace gets no default action for a signal that was sent, and is no fault.
        SIG_DFL if !is_fault && process::id() == 1 => {}
        SIG_DFL | SIG_IGN => take_default_action(signal, details, registers),
        _ => {
            if handler.flags() & SA_RESETHAND != 0 {
                cell(signal).store(SIG_DFL, Release);
            }
            // SAFETY: the kernel would have called it with these arguments.
            unsafe { handler.call(signal, info, context) }
        }
    }
}
