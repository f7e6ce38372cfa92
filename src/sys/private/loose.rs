//! Descriptors that outlast every lane, and so may have to be taken from their owners.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Kind, OPEN, Shared, all_loose};
use crate::durations;
use crate::sys::fd::{self, Fd};
use crate::sys::thread::Section;
use crate::sys::transient::TransientNumbers;
use crate::sys::{Result, clock};

/// In the count of users: the number is about to change, so nobody may begin to hold it.
const CHANGING: u32 = 1 << 31;

#[derive(Clone)]
pub struct LooseFd(Arc<Shared>);

/// Keeps the number as it is. Its holder must not block, unless on an event.
pub struct Held(Arc<Shared>);

impl LooseFd {
    /// For one whose owner opens another if it finds this one gone.
    pub fn replaceable(fd: Fd) -> Result<Self> {
        Shared::duplicate(fd, Kind::Replaceable).map(Self)
    }

    /// As [`LooseFd::replaceable`], for an eventfd on which threads sleep.
    pub fn event(fd: Fd) -> Result<Self> {
        Shared::duplicate(fd, Kind::Event).map(Self)
    }

    /// For one that could not be opened again. Forked children keep it.
    pub fn heirloom(fd: Fd) -> Result<Self> {
        Shared::duplicate(fd, Kind::Heirloom).map(Self)
    }

    pub fn is_gone(&self) -> bool {
        self.0.get().is_none()
    }

    /// Taking it (`Acquire`) pairs with the end of a change.
    pub fn hold(&self) -> Held {
        let join = |users: u32| (users & CHANGING == 0).then_some(users + 1);
        while self.0.users.fetch_update(Acquire, Relaxed, join).is_err() {
            clock::sleep(durations::THREAD_PAUSE);
        }
        Held(self.0.clone())
    }

    /// Makes a call that does not block. It gets [`Fd::NONE`] if the descriptor is gone.
    pub fn with<T>(&self, call: impl FnOnce(Fd) -> T) -> T {
        let _section = Section::enter();
        call(self.hold().get())
    }

    /// Gives the descriptor to the program.
    pub fn disown(&self) -> Fd {
        self.0.disown()
    }
}

impl Held {
    pub fn get(&self) -> Fd {
        self.0.get()
    }

    /// One word, which a signal handler can take over in one step.
    pub(in crate::sys) fn into_raw(self) -> *mut () {
        Arc::as_ptr(&std::mem::ManuallyDrop::new(self).0).cast_mut().cast()
    }

    /// # Safety
    /// `raw` is from [`Held::into_raw`], and is taken back once.
    #[allow(unsafe_code, reason = "takes a reference back from a pointer")]
    pub(in crate::sys) unsafe fn from_raw(raw: *mut ()) -> Self {
        // SAFETY: `into_raw` has left its reference behind.
        Self(unsafe { Arc::from_raw(raw.cast_const().cast()) })
    }
}

/// Letting go (`Release`) pairs with the wait in [`change`].
impl Drop for Held {
    fn drop(&mut self) {
        // A fork has set the count to zero.
        let _ = self.0.users.fetch_update(Release, Relaxed, |users| (users & !CHANGING != 0).then(|| users - 1));
    }
}

/// Makes a change of the number while nobody holds it.
fn change(shared: &Shared, work: impl FnOnce()) {
    while shared.users.fetch_or(CHANGING, Acquire) & CHANGING != 0 {
        clock::sleep(durations::THREAD_PAUSE);
    }
    while shared.users.load(Acquire) != CHANGING {
        if shared.kind == Kind::Event {
            let _ = fd::write(shared.get(), &1u64.to_ne_bytes());
        }
        clock::sleep(durations::THREAD_PAUSE);
    }
    work();
    shared.users.store(0, Release);
}

/// Closes the loose descriptors that their owners can replace, or with `even_heirlooms` all.
pub fn close_loose(even_heirlooms: bool) {
    let _section = Section::enter();
    for shared in all_loose().iter().filter(|it| even_heirlooms || it.kind != Kind::Heirloom) {
        change(shared, || OPEN.lock().close(shared));
    }
}

/// Frees the number `fd`, if a loose descriptor has it. One that can be replaced is closed.
pub fn move_loose(fd: Fd) {
    let _section = Section::enter();
    let Some(shared) = all_loose().into_iter().find(|it| it.get() == fd) else { return };
    change(&shared, || {
        let _numbers = TransientNumbers::begin();
        let mut registry = OPEN.lock();
        let copy = (shared.kind == Kind::Heirloom).then(|| registry.copy_up(shared.get().0).ok()).flatten();
        registry.close(&shared);
        if let Some(copy) = copy {
            registry.insert(copy, &shared);
        }
    });
}
