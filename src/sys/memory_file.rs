//! Files in memory, with no name in any folder.

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::process::Resource;

use super::fd::{Fd, TransientFd};
use super::memory::Mapping;
use super::private::PrivateFd;
use super::shortage::Shortage;
use super::{Errno, Result, process};

fn empty() -> Result<PrivateFd> {
    PrivateFd::open(|| fs::memfd_create(c"sidelane", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))
}

/// Makes `name` show in /proc/PID/maps for good, also in forked children.
pub fn show_in_maps(name: &str) -> Result<()> {
    let file = TransientFd::open(|| fs::memfd_create(name, MemfdFlags::CLOEXEC))?;
    Mapping::inaccessible(file.get()).map(std::mem::forget)
}

/// Growing a file past the limit would raise SIGXFSZ.
fn may_grow_to(len: u64) -> bool {
    len <= process::limit(Resource::Fsize)
}

/// A file whose size can never change, so that no holder can make another's access fault.
pub fn sealed(len: usize) -> Result<PrivateFd> {
    if Shortage::FileSize.note_if(!may_grow_to(len as u64)) {
        return Err(Errno(libc::EFBIG));
    }
    let file = empty()?;
    fs::ftruncate(file.get(), len as u64)?;
    fs::fcntl_add_seals(file.get(), SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// The size of a file of ordinary memory that cannot shrink, or `None` for any other descriptor.
pub fn sealed_size(file: Fd) -> Option<usize> {
    let is_sealed = fs::fcntl_get_seals(file).ok()?.contains(SealFlags::SHRINK);
    // A hole punched in a file of huge pages can fault on the next access.
    let is_ordinary = fs::fstatfs(file).ok()?.f_type == libc::TMPFS_MAGIC;
    (is_sealed && is_ordinary).then_some(fs::fstat(file).ok()?.st_size as usize)
}
