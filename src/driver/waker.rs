//! How one thread wakes another that sleeps in poll.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::ptr::null;
use std::sync::{Arc, Weak};

use once_cell::race::OnceBox;
use smallvec::SmallVec;

use crate::sys::poll::Event;
use crate::sys::task::Section;

thread_local! {
    /// From `Arc::into_raw`. A pthread key frees it: a Rust destructor would be registered through malloc.
    static OWN: Cell<*const Event> = const { Cell::new(null()) };
}

extern "C" fn free_own(_: *mut c_void) {
    let _section = Section::enter();
    let event = OWN.replace(null());
    if !event.is_null() {
        // SAFETY: the pointer came from `Arc::into_raw`, and is taken back once.
        drop(unsafe { Arc::from_raw(event) });
    }
}

fn make_own() -> Option<*const Event> {
    static KEY: OnceBox<Option<libc::pthread_key_t>> = OnceBox::new();
    let key = (*KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: `key` is writable.
        Box::new((unsafe { libc::pthread_key_create(&mut key, Some(free_own)) } == 0).then_some(key))
    }))?;
    free_own(std::ptr::null_mut());
    let event = Arc::into_raw(Arc::new(Event::new().ok()?));
    OWN.set(event);
    // SAFETY: the key exists.
    unsafe { libc::pthread_setspecific(key, event.cast()) };
    Some(event)
}

/// The calling thread's event. Use it only inside a section.
fn own() -> Option<ManuallyDrop<Arc<Event>>> {
    // SAFETY: the pointer is null, or its count is held by this thread. A fork closes the descriptor.
    let is_usable = unsafe { OWN.get().as_ref() }.is_some_and(|event| event.fd() >= 0);
    let event = if is_usable { OWN.get() } else { make_own()? };
    // SAFETY: as above, and the count is never given up through this copy.
    Some(ManuallyDrop::new(unsafe { Arc::from_raw(event) }))
}

/// The descriptor that wakes the calling thread, if there is one to spare.
pub fn fd() -> Option<RawFd> {
    let _section = Section::enter();
    own().map(|event| event.fd())
}

pub fn clear() {
    let _section = Section::enter();
    if let Some(event) = own() {
        event.clear();
    }
}

/// Threads to wake at a connection's next change. Nobody takes itself off the list, so a thread that is cancelled or
/// jumps out of its sleep leaves nothing behind but one needless wake-up.
#[derive(Default)]
pub struct Sleepers(SmallVec<[Weak<Event>; 2]>);

impl Sleepers {
    pub fn add_current(&mut self) {
        let Some(event) = own() else { return };
        if !self.0.iter().any(|known| known.as_ptr() == Arc::as_ptr(&event)) {
            self.0.retain(|known| known.strong_count() != 0);
            self.0.push(Arc::downgrade(&event));
        }
    }

    /// Wakes all but the caller, who is awake.
    pub fn wake(&mut self) {
        for sleeper in self.0.drain(..).filter(|sleeper| sleeper.as_ptr() != OWN.get()) {
            if let Some(event) = sleeper.upgrade() {
                event.set();
            }
        }
    }
}
