//! Gets the library out of the program's way: no lane, no thread, and if need be no descriptor.

use std::os::fd::RawFd;
use std::time::Duration;

use super::{closing, escape};
use crate::driver::{self, Handle, Stage, service, setup, share, table};
use crate::observe::log::{self, Level};
use crate::sys::thread::{Section, Thread};
use crate::sys::{poll, private};
use crate::wire::Reason;

/// While one exists, no connection has a lane and the background thread is gone.
pub struct Quiet(bool);

pub(super) fn is_at_work() -> bool {
    !(Thread::current().is_inside() || driver::is_unused() || setup::is_stray_child())
}

impl Quiet {
    /// With a `lasting` reason, the connections that exist now stay on TCP for good.
    pub fn begin(lasting: Option<Reason>) -> Self {
        if !is_at_work() {
            return Self(false);
        }
        service::refuse_lanes();
        let (handles, reason) = (driver::all(), lasting.unwrap_or(Reason::Quiesced));
        // All start together, so that the waits overlap.
        for mut held in handles.iter().copied().filter_map(Handle::lock).filter(|held| held.is_open() && held.is_ours())
        {
            let connection = &mut *held;
            connection.stream.hand_back(&mut connection.tcp, reason);
        }
        for &handle in &handles {
            let Some(held) = handle.lock() else { continue };
            if held.stage == Stage::Closed {
                closing::settle(held, None);
            } else if held.is_open() && lasting.is_some() {
                drop(held);
                escape::pin_handle(handle, reason);
            } else if held.is_open() && held.is_ours() {
                drop(held);
                if let Some((mut held, handover)) = escape::release(handle, reason) {
                    held.stream.unpack(handover);
                }
            }
        }
        service::stop();
        crate::transport::tidy();
        Self(true)
    }
}

impl Drop for Quiet {
    fn drop(&mut self) {
        if self.0 && service::resume() {
            driver::all().into_iter().filter_map(Handle::lock).for_each(|mut held| held.forget_service());
        }
    }
}

/// A thread in poll looks at its waker by number, so it must be awake before that number changes its meaning.
fn let_sleepers_wake() {
    const GRACE: Duration = Duration::from_millis(10);
    driver::all().into_iter().filter_map(Handle::lock).for_each(|mut held| held.sleepers.wake());
    let _ = poll::wait(&mut [], Some(GRACE));
}

/// Frees the number of one of the library's descriptors, and keeps it free as long as the result lives.
pub(super) fn vacate(fd: RawFd) -> Quiet {
    let quiet = Quiet::begin(None);
    let _section = Section::enter();
    private::vacate(fd, let_sleepers_wake);
    quiet
}

/// Leaves every socket to the kernel, and follows none again. The program is about to restrict its system calls.
pub fn withdraw() {
    if Thread::current().is_inside() || setup::is_stray_child() {
        return;
    }
    escape::escape_all(Reason::Seccomp);
    let _quiet = Quiet::begin(None);
    if !driver::is_unused() {
        log::write(Level::Connection, format_args!("all connections stay on TCP: {}", Reason::Seccomp.name()));
    }
    table::within(0, RawFd::MAX).for_each(closing::forget);
    setup::note_confinement();
}

/// The program has run out of descriptors. Gives up ours, and returns whether that has made room.
#[cold]
pub(super) fn shed_descriptors() -> bool {
    if !share::crowds_program() {
        return false;
    }
    private::note_crowding();
    let _quiet = Quiet::begin(Some(Reason::NoResources));
    let_sleepers_wake();
    share::close_private_descriptors();
    true
}

/// Prepares for an exec, which closes or passes on every socket. Dropping the result undoes what can be undone.
pub fn before_exec() -> impl Sized {
    struct Exec(#[expect(dead_code, reason = "held for its drop")] Quiet, Vec<Handle>);
    impl Drop for Exec {
        fn drop(&mut self) {
            self.1.iter().copied().filter_map(Handle::lock).for_each(|mut held| held.add_holder());
        }
    }
    if !is_at_work() {
        return Exec(Quiet(false), Vec::new());
    }
    escape::escape_inherited();
    let quiet = Quiet::begin(None);
    let mut handles = driver::all();
    handles.retain(|handle| {
        let Some(mut held) = handle.lock().filter(|held| held.stage == Stage::Connected) else { return false };
        held.established &= held.drop_holder();
        held.report();
        true
    });
    Exec(quiet, handles)
}
