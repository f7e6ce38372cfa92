//! Fork, exec, exit, signal handlers, and changes of credentials.

pub mod bare;
pub mod cancel;
pub mod clone;
pub mod fork;
pub mod plugins;
pub mod signals;
pub mod spawn;
mod start;
pub mod vfork;

use std::ffi::c_void;

pub use start::{INSTANCE, before_fork_handlers, init, register_exit_handlers};

use crate::device::verbs;
use crate::observe::report_file;
use crate::socket::quiesce;
use crate::sys::thread::{Section, Thread};
use crate::sys::{next, process, thread};
use crate::{service, setup, socket};

/// pthread_exit is about to end the calling thread.
pub fn note_thread_exit() {
    if !setup::stands_aside() && thread::id() == process::id() {
        service::note_main_exit();
    }
}

/// The program is about to start a thread. Looks up every symbol first, and returns `create`. That is skipped for the
/// library's own threads, which start under its locks, where the loader's lock must not be taken.
pub fn before_thread(create: *mut c_void) -> *mut c_void {
    if !Thread::current().is_inside() {
        next::look_up_all();
        fork::note_threads();
    }
    create
}

/// Makes a call that may set RLIMIT_NPROC to `most`. A server such as haproxy forbids itself all new threads by that.
pub fn limit_threads<T>(most: Option<u64>, call: impl FnOnce() -> T) -> T {
    if most.is_some_and(|most| most <= 1) {
        thread::without_cancellation(service::start_threads);
    }
    call()
}

/// Makes a call that restricts system calls. From then on the library makes none that the program would not.
pub fn confined<T>(call: impl FnOnce() -> T) -> T {
    socket::withdraw();
    call()
}

/// Makes a call after which the process may see other files. Whatever the library may need is loaded first.
pub fn change_root<T>(call: impl FnOnce() -> T) -> T {
    if !setup::stands_aside() && !Thread::current().is_inside() {
        let _section = Section::enter();
        thread::without_cancellation(|| {
            next::look_up_all();
            verbs::before_new_root();
            keep_report(true);
        });
    }
    call()
}

/// Makes a call that changes the process's user, groups or capabilities, or takes it to a new namespace.
pub fn change_credentials<T>(call: impl FnOnce() -> T) -> T {
    if !setup::stands_aside() && !Thread::current().is_inside() && process::effective_uid() == 0 {
        let _section = Section::enter();
        thread::without_cancellation(|| keep_report(false));
    }
    quiesce::during(call)
}

/// The process may be about to lose the right, or the way, to open its report.
fn keep_report(changes_root: bool) {
    if let Some(path) = setup::variable("SIDELANE_REPORT").and_then(|_| setup::get().report.as_ref()) {
        report_file::keep_open(path, changes_root);
    }
}

/// setns.
pub fn enter_namespace<T>(kind: i32, call: impl FnOnce() -> T) -> T {
    let may_be_mounts = kind == 0 || kind & libc::CLONE_NEWNS != 0;
    quiesce::during(|| if may_be_mounts { change_root(call) } else { call() })
}

/// prctl.
pub fn control<T>(option: i32, mode: usize, filter: usize, call: impl FnOnce() -> T) -> T {
    use libc::{PR_CAP_AMBIENT, PR_CAPBSET_DROP, PR_SET_KEEPCAPS, PR_SET_SECCOMP, PR_SET_SECUREBITS};
    match option {
        // With no filter, it only probes for the feature.
        PR_SET_SECCOMP if mode == libc::SECCOMP_MODE_STRICT as usize || filter != 0 => confined(call),
        // Each of these gives the calling thread new credentials, and leaves other threads with the old.
        PR_SET_KEEPCAPS | PR_CAPBSET_DROP | PR_SET_SECUREBITS | PR_CAP_AMBIENT => quiesce::during(call),
        _ => call(),
    }
}
