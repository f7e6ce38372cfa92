//! This process's identity and limits, and whether another is alive.

use rustix::process::{self, Pid, PidfdFlags, Resource};
use rustix::thread::CapabilitySet;

use super::fd::TransientFd;
use super::{files, poll};
use crate::sys::poll::Events;

#[inline(always)]
pub fn id() -> i32 {
    process::getpid().as_raw_pid()
}

pub fn effective_uid() -> u32 {
    process::geteuid().as_raw()
}

/// Whether the process has ended. A zombie has.
pub fn has_ended(id: i32) -> bool {
    let Some(id) = Pid::from_raw(id) else { return false };
    match TransientFd::open(|| process::pidfd_open(id, PidfdFlags::empty())) {
        Ok(handle) => !poll::now(handle.get(), Events::IN).is_empty(),
        Err(_) => process::test_kill_process(id) == Err(rustix::io::Errno::SRCH),
    }
}

/// Whether a signal has stopped the process, as far as this one can see.
pub fn is_stopped(id: i32) -> bool {
    files::text(format!("/proc/{id}/status")).contains("\nState:\tT")
}

/// The soft limit. Where there is none, it is the largest number.
pub fn limit(resource: Resource) -> u64 {
    process::getrlimit(resource).current.unwrap_or(u64::MAX)
}

pub fn descriptor_limit() -> u64 {
    limit(Resource::Nofile)
}

/// Whether the kernel ignores the limit on locked memory. CAP_IPC_LOCK counts only in the first user namespace.
pub fn may_lock_any_amount() -> bool {
    const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;
    rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && rustix::fs::stat("/proc/self/ns/user").is_ok_and(|namespace| namespace.st_ino == FIRST_USER_NAMESPACE)
}

pub fn parent() -> i32 {
    rustix::process::Pid::as_raw(rustix::process::getppid())
}
