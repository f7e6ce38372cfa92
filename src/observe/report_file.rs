//! The report file. It is opened for each line, so that it can be rotated, until the process loses the right to.

use std::ffi::CStr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;

use crate::sys::Result;
use crate::sys::fd::{self, Fd};
use crate::sys::private::PrivateFd;

/// The file as it was before the process gave up root.
static KEPT: OnceBox<PrivateFd> = OnceBox::new();
/// Whether the path may lead elsewhere now. It guards no other memory.
static HAS_NEW_ROOT: AtomicBool = AtomicBool::new(false);

/// The process is about to change its credentials, or its root.
pub fn keep_open(path: &CStr, changes_root: bool) {
    let _ = KEPT.get_or_try_init(|| PrivateFd::duplicate(fd::open_to_append(path)?.get()).map(Box::new));
    HAS_NEW_ROOT.fetch_or(changes_root, Relaxed);
}

/// Forked children need this descriptor too.
pub fn kept() -> Option<Fd> {
    KEPT.get().map(PrivateFd::get).filter(|fd| !fd.is_none())
}

pub fn append(path: &CStr, line: &str) -> Result<usize> {
    let write = |file| fd::write(file, line.as_bytes());
    let by_path = || write(fd::open_to_append(path)?.get());
    match kept() {
        Some(file) if HAS_NEW_ROOT.load(Relaxed) => write(file),
        Some(file) => by_path().or_else(|_| write(file)),
        None => by_path(),
    }
}
