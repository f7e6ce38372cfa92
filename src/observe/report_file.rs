//! The report file. It is opened for each line, so that it can be rotated. A process that can no longer open it
//! uses a descriptor that it has kept.

use std::ffi::CStr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;

use crate::sys::Result;
use crate::sys::fd;
use crate::sys::private::LooseFd;

/// The file, opened before the process changed its credentials or its root.
static KEPT: OnceBox<LooseFd> = OnceBox::new();
/// Whether the process has changed its root, so that the path may name another file. It guards no other memory.
static HAS_NEW_ROOT: AtomicBool = AtomicBool::new(false);

/// The process is about to change its credentials, or its root.
pub fn keep_open(path: &CStr, changes_root: bool) {
    let _ = KEPT.get_or_try_init(|| LooseFd::heirloom(fd::open_to_append(path)?.get()).map(Box::new));
    HAS_NEW_ROOT.fetch_or(changes_root, Relaxed);
}

pub fn append(path: &CStr, line: &str) -> Result<usize> {
    let write = |file| fd::write(file, line.as_bytes());
    let by_path = || write(fd::open_to_append(path)?.get());
    match KEPT.get().filter(|file| !file.is_gone()) {
        Some(file) if HAS_NEW_ROOT.load(Relaxed) => file.with(write),
        Some(file) => by_path().or_else(|_| file.with(write)),
        None => by_path(),
    }
}
