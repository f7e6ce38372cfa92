//! Descriptors that any thread can make readable.

#![allow(unsafe_code, reason = "a signal handler takes over a sleeping thread's hold")]

use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{EventfdFlags, eventfd};

use super::Result;
use super::fd::{self, Fd, TransientFd};
use super::private::{Held, LooseFd, PrivateFd};
use super::thread::Section;

fn open() -> Result<TransientFd> {
    TransientFd::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))
}

/// What an interrupted sleep adds to the count. Any other cause adds one.
const INTERRUPTION: u64 = 1 << 32;

fn add(eventfd: Fd, count: u64) {
    let _ = fd::write(eventfd, &count.to_ne_bytes());
}

fn take(eventfd: Fd) -> u64 {
    let mut count = [0; 8];
    fd::read(eventfd, &mut count).map_or(0, |_| u64::from_ne_bytes(count))
}

/// Wakes one of the library's threads.
pub struct EventFd(PrivateFd);

impl EventFd {
    pub fn new() -> Result<Self> {
        PrivateFd::duplicate(open()?.get()).map(Self)
    }

    pub fn fd(&self) -> Fd {
        self.0.get()
    }

    pub fn set(&self) {
        add(self.fd(), 1);
    }

    pub fn clear(&self) {
        take(self.fd());
    }
}

/// Wakes the program's threads. Whoever closes or moves the descriptor wakes its sleepers first.
#[derive(Clone)]
pub struct Wake(LooseFd);

thread_local! {
    /// From [`Held::into_raw`], while the thread sleeps on a wake or is about to. Only its own signal handlers race for it.
    static SLEEP: AtomicPtr<()> = const { AtomicPtr::new(null_mut()) };
}

fn swap_sleep(held: Option<Held>) -> Option<Held> {
    let old = SLEEP.with(|sleep| sleep.swap(held.map_or(null_mut(), Held::into_raw), SeqCst));
    // SAFETY: the swap has taken the pointer out, so nobody else gets it.
    (!old.is_null()).then(|| unsafe { Held::from_raw(old) })
}

impl Wake {
    pub fn new() -> Result<Self> {
        LooseFd::event(open()?.get()).map(Self)
    }

    pub fn is_gone(&self) -> bool {
        self.0.is_gone()
    }

    pub fn with<T>(&self, call: impl FnOnce(Fd) -> T) -> T {
        self.0.with(call)
    }

    pub fn set(&self) {
        self.with(|fd| add(fd, 1));
    }

    /// Gives the number of sleeps on it that signal handlers have interrupted.
    pub fn clear(&self) -> u32 {
        (self.with(take) / INTERRUPTION) as u32
    }
}

/// Makes a call that sleeps until `wake` is set, at the latest. [`interrupt_sleep`] sets it too.
///
/// The call may poll the number that it is given, and must do nothing else with it.
pub fn sleep_on<T>(wake: Option<Wake>, sleep: impl FnOnce(Fd) -> T) -> T {
    /// Releases the held descriptor, also if the thread is cancelled.
    struct Sleep;
    impl Drop for Sleep {
        fn drop(&mut self) {
            let _section = Section::enter();
            swap_sleep(None);
        }
    }
    let Some(wake) = wake else { return sleep(Fd::NONE) };
    let section = Section::enter();
    let held = wake.0.hold();
    let fd = held.get();
    let _sleep = Sleep;
    // A handler that jumps out of the sleep must leave no reference behind.
    drop((swap_sleep(Some(held)), wake, section));
    sleep(fd)
}

/// A signal handler is about to run, and may never return. This ends the sleep that the thread was about to begin.
pub fn interrupt_sleep() {
    if let Some(held) = swap_sleep(None) {
        add(held.get(), INTERRUPTION);
    }
}
