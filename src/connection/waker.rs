//! How one thread wakes another that sleeps in poll.

#![allow(unsafe_code, reason = "a pthread key owns the waker")]

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::null;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;
use std::sync::{Arc, Weak};

use once_cell::race::OnceBox;
use smallvec::SmallVec;

use crate::sys::eventfd::Wake;
use crate::sys::thread::{self, Section};

thread_local! {
    /// From `Arc::into_raw`. A pthread key frees it: a Rust destructor would be registered through malloc.
    static OWN: Cell<*const Wake> = const { Cell::new(null()) };
}

/// A thread that has asked for asynchronous cancellation can still be cancelled while it exits. This frame has nothing
/// to clean up, so the unwinder may pass it at any instruction.
extern "C-unwind" fn at_thread_exit(_: *mut c_void) {
    thread::forbid_cancellation();
    free_own();
}

#[inline(never)]
fn free_own() {
    let _section = Section::enter();
    let event = OWN.replace(null());
    // A signal handler must not find the pointer once it is freed.
    compiler_fence(SeqCst);
    if !event.is_null() {
        // SAFETY: the pointer came from `Arc::into_raw`, and is taken back once.
        drop(unsafe { Arc::from_raw(event) });
    }
}

fn make_own() -> Option<*const Wake> {
    unsafe extern "C" {
        safe fn pthread_key_create(key: &mut libc::pthread_key_t, destructor: extern "C-unwind" fn(*mut c_void))
        -> i32;
    }
    static KEY: OnceBox<Option<libc::pthread_key_t>> = OnceBox::new();
    let key = (*KEY.get_or_init(|| {
        let mut key = 0;
        Box::new((pthread_key_create(&mut key, at_thread_exit) == 0).then_some(key))
    }))?;
    free_own();
    let event = Arc::into_raw(Arc::new(Wake::new().ok()?));
    OWN.set(event);
    // SAFETY: the key exists.
    unsafe { libc::pthread_setspecific(key, event.cast()) };
    Some(event)
}

/// The calling thread's event. Use it only inside a section.
fn own() -> Option<ManuallyDrop<Arc<Wake>>> {
    // SAFETY: the pointer is null, or its count is held by this thread. A fork closes the descriptor.
    let is_usable = unsafe { OWN.get().as_ref() }.is_some_and(|own| !own.is_gone());
    let event = if is_usable { OWN.get() } else { make_own()? };
    // SAFETY: the pointer came from `Arc::into_raw`, this thread holds its count, and this copy never gives that up.
    Some(ManuallyDrop::new(unsafe { Arc::from_raw(event) }))
}

/// What wakes the calling thread, if it has been given a wake by [`Sleepers::add_current`].
pub fn wake() -> Option<Wake> {
    let _section = Section::enter();
    // SAFETY: the pointer is null, or its count is held by this thread.
    unsafe { OWN.get().as_ref() }.cloned()
}

/// Threads to wake at a connection's next change. Nobody takes itself off the list, so a thread that is cancelled or
/// jumps out of its sleep leaves nothing behind but one needless wake-up.
#[derive(Default)]
pub struct Sleepers {
    threads: SmallVec<[Weak<Wake>; 2]>,
}

impl Sleepers {
    /// Returns whether the calling thread can be woken.
    pub fn add_current(&mut self) -> bool {
        let Some(own) = own() else { return false };
        if !self.threads.iter().any(|known| known.as_ptr() == Arc::as_ptr(&own)) {
            self.threads.retain(|known| known.strong_count() != 0);
            self.threads.push(Arc::downgrade(&own));
        }
        true
    }

    pub fn is_empty(&self) -> bool {
        self.threads.is_empty()
    }

    /// Wakes all but the caller, who is awake and stays on the list.
    pub fn wake(&mut self) {
        self.wake_where(|sleeper| sleeper != OWN.get());
    }

    pub fn wake_caller(&mut self) {
        self.wake_where(|sleeper| sleeper == OWN.get());
    }

    fn wake_where(&mut self, is_meant: impl Fn(*const Wake) -> bool) {
        self.threads.retain(|sleeper| {
            let is_woken = is_meant(sleeper.as_ptr());
            if let Some(sleeper) = sleeper.upgrade().filter(|_| is_woken) {
                sleeper.set();
            }
            !is_woken
        });
    }
}
