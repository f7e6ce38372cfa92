//! The mark of a drained process: its soft RLIMIT_LOCKS is one below the hard limit.
//!
//! Linux has ignored that limit since 2.4.25. The mark needs no thread or descriptor in the process, so one that is idle
//! or stopped can get it too. Only the owner and root can set it, and it passes to children and over an exec.

#![allow(unsafe_code, reason = "rustix cannot read another process's limit without setting it")]

use libc::{RLIMIT_LOCKS, rlimit64};

use super::{Errno, Result, syscall};

/// Stands for the calling process.
pub const OWN: i32 = 0;

/// Fails with ERANGE if the hard limit leaves no room for the mark.
fn limit_of(process: i32) -> Result<rlimit64> {
    let mut limit = rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is writable.
    unsafe { syscall!(SYS_prlimit64, process, RLIMIT_LOCKS, 0, &raw mut limit) }?;
    if limit.rlim_max == 0 { Err(Errno(libc::ERANGE)) } else { Ok(limit) }
}

pub fn is_on(process: i32) -> Result<bool> {
    limit_of(process).map(|limit| limit.rlim_cur == limit.rlim_max - 1)
}

pub fn set(process: i32, is_wanted: bool) -> Result<()> {
    if is_on(process)? == is_wanted {
        return Ok(());
    }
    let rlim_max = limit_of(process)?.rlim_max;
    let limit = rlimit64 { rlim_cur: rlim_max - u64::from(is_wanted), rlim_max };
    // SAFETY: `limit` is readable.
    unsafe { syscall!(SYS_prlimit64, process, RLIMIT_LOCKS, &raw const limit, 0) }.map(drop)
}
