//! Finds code that can reach a socket by system call instructions of its own, which no hook sees.
//!
//! docs/raw-calls.md describes the scan and its limits.

#[cfg(any(target_arch = "aarch64", test))]
mod aarch64;
mod flow;
mod harmless;
mod image;
mod sites;
#[cfg(test)]
mod tests;
mod unwind;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

#[cfg(target_arch = "aarch64")]
use aarch64::AArch64 as Native;
use image::Image;
use once_cell::race::OnceBox;
use once_cell::unsync::Lazy;
#[cfg(target_arch = "x86_64")]
use x86::X86 as Native;

use crate::sys::loader::{self, Object};
use crate::sys::lock::{Lock, Rank};
use crate::sys::maps::Area;
use crate::sys::process;
use crate::sys::thread::Section;

pub(crate) struct Progress {
    /// How many objects the loader had ever loaded at the last scan.
    loads: u64,
    /// The process that made it, which may be an ancestor.
    pid: i32,
}

/// A fork holds it, since the child would inherit the loader's lock from a scan.
pub(crate) static PROGRESS: Lock<Progress> = Lock::new(Rank::Scan, Progress { loads: 0, pid: 0 });
static CULPRIT: OnceBox<PathBuf> = OnceBox::new();
// A scan stores these before it reads the loader's list, and a dlopen accesses them after it has changed that list. By
// `SeqCst`, at least one sees the other.
static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static IS_CURRENT: AtomicBool = AtomicBool::new(false);

/// The first file that was found to have raw calls. It counts for good, even if it is unloaded.
pub fn culprit() -> Option<&'static Path> {
    CULPRIT.get().map(PathBuf::as_path)
}

/// Code is about to be loaded, or has just been. Returns whether an earlier scan may have allowed a lane.
pub fn note_load() -> bool {
    IS_CURRENT.store(false, SeqCst);
    HAS_BEGUN.load(SeqCst)
}

/// Whether the code has been scanned, and has no such calls.
pub fn has_found_none() -> bool {
    HAS_BEGUN.load(SeqCst) && culprit().is_none()
}

/// A forked child goes by its parent's last scan, until it loads code itself.
pub fn inherit_verdict() {
    IS_CURRENT.store(HAS_BEGUN.load(SeqCst), SeqCst);
}

/// Scans what has been loaded since the last call, and gives the [`culprit`]. `twin` is a second copy of this library.
pub fn scan(twin: Option<Object>) -> Option<&'static Path> {
    if culprit().is_none() {
        let _section = Section::enter();
        let mut progress = PROGRESS.lock();
        HAS_BEGUN.store(true, SeqCst);
        // A child may have inherited the loader's lock from another thread, so it does not ask without need.
        if IS_CURRENT.swap(true, SeqCst) && progress.pid != process::id() {
            return culprit();
        }
        let areas = Lazy::new(Area::all);
        let mut buffer = Vec::new();
        progress.pid = process::id();
        progress.loads = loader::each_since(progress.loads, |object| {
            let is_exempt = object.is_this_library() || Some(object) == twin || harmless::is_library(object.name());
            let is_risky = |image: &Image| has_risky_site(image, &mut buffer);
            if culprit().is_none() && !is_exempt && image::of_object(object, || &areas, is_risky) {
                let _ = CULPRIT.set(Box::new(image::shown_path(object)));
            }
        });
    }
    culprit()
}

/// Scans a file that is about to be loaded, and gives the [`culprit`].
pub fn scan_file(name: &CStr) -> Option<&'static Path> {
    let _section = Section::enter();
    let path = Path::new(OsStr::from_bytes(name.to_bytes()));
    let is_risky = |image: &Image| Some(has_risky_site(image, &mut Vec::new()));
    if culprit().is_none() && !harmless::is_library(name) && image::of_file(path, is_risky) == Some(true) {
        let _ = CULPRIT.set(Box::new(path.to_owned()));
    }
    culprit()
}

/// Code that cannot be read may do anything.
fn has_risky_site(image: &Image, buffer: &mut Vec<u8>) -> bool {
    sites::any::<Native>(image, buffer, |number| !number.is_some_and(harmless::is_call)).unwrap_or(true)
}
