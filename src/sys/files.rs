//! Reading the kernel's files and folders, without a descriptor that the program's calls could hit.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::{self, Mode, OFlags, RawDir};

use super::Result;
use super::fd::{Fd, TransientFd};
use super::private::PrivateFd;
use super::transient::are_turns_taken;

pub fn with_file<T>(path: &Path, flags: OFlags, work: impl FnOnce(Fd) -> Result<T>) -> Result<T> {
    with_descriptor(TransientFd::open(|| fs::openat(fs::CWD, path, flags | OFlags::CLOEXEC, Mode::empty()))?, work)
}

/// `work` may take long, so the descriptor first moves to the private range, if there is room.
pub(super) fn with_descriptor<T>(file: TransientFd, work: impl FnOnce(Fd) -> Result<T>) -> Result<T> {
    match are_turns_taken().then(|| PrivateFd::duplicate(file.get())) {
        Some(Ok(private)) => {
            drop(file);
            work(private.get())
        }
        _ => work(file.get()),
    }
}

/// A whole file. One that cannot be read is empty.
pub fn text(path: impl AsRef<Path>) -> String {
    let read = |file| {
        let mut bytes = Vec::with_capacity(4096);
        while rustix::io::read(file, spare_capacity(&mut bytes))? != 0 {
            bytes.reserve(4096);
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    with_file(path.as_ref(), OFlags::RDONLY, read).unwrap_or_default()
}

/// Reads from `offset` on, and gives the count.
pub fn read_at(path: &str, into: &mut [u8], offset: u64) -> Result<usize> {
    let file = TransientFd::open(|| fs::openat(fs::CWD, path, OFlags::CLOEXEC, Mode::empty()))?;
    Ok(rustix::io::pread(file.get(), into, offset)?)
}

/// The paths of a folder's first entries. One that cannot be read has none.
pub fn entries(folder: impl AsRef<Path>, most: usize) -> Vec<PathBuf> {
    let folder = folder.as_ref();
    let mut paths = Vec::new();
    let _ = with_file(folder, OFlags::DIRECTORY, |file| {
        let mut buffer = [MaybeUninit::uninit(); 2048];
        let mut entries = RawDir::new(file, &mut buffer);
        while paths.len() < most
            && let Some(entry) = entries.next().transpose()?
        {
            let name = entry.file_name().to_bytes();
            paths.extend((name != b"." && name != b"..").then(|| folder.join(OsStr::from_bytes(name))));
        }
        Ok(())
    });
    paths
}
