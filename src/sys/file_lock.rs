//! Read locks on byte ranges of any open file, a socket too. None ever blocks, or refuses another read lock.

#![allow(unsafe_code, reason = "rustix locks only whole files")]

use std::ops::Range;

use super::fd::Fd;
use super::{Result, syscall};

/// How long a lock lasts, unless it is taken away.
#[derive(Clone, Copy)]
pub enum Term {
    /// Until this process closes any of its descriptors for the file. A forked child does not get it.
    Process,
    /// Until the last descriptor in any process is closed. Each of them can take it away.
    File,
}

fn call(fd: Fd, command: i32, kind: i32, range: Range<i64>) -> Result<libc::flock> {
    let l_start = range.start;
    let l_len = range.end - range.start;
    let mut lock = libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 };
    // SAFETY: the structure is writable.
    unsafe { syscall!(SYS_fcntl, fd.0, command, &raw mut lock) }.map(|_| lock)
}

pub fn set(fd: Fd, term: Term, range: Range<i64>, is_locked: bool) -> Result<()> {
    let command = match term {
        Term::Process => libc::F_SETLK,
        Term::File => libc::F_OFD_SETLK,
    };
    call(fd, command, if is_locked { libc::F_RDLCK } else { libc::F_UNLCK }, range).map(drop)
}

/// The whole of one lock that reaches into `range`. This process's own of [`Term::Process`] do not count.
pub fn find(fd: Fd, range: Range<i64>) -> Result<Option<Range<i64>>> {
    let lock = call(fd, libc::F_GETLK, libc::F_WRLCK, range)?;
    Ok((i32::from(lock.l_type) != libc::F_UNLCK).then(|| lock.l_start..lock.l_start + lock.l_len))
}
