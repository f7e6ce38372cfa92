//! Which other processes have a socket, as far as /proc shows it.

use std::fs;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::clock::Instant;
use super::transient::TransientNumbers;
use super::{process, thread};

/// Whether this process may see that one's descriptors.
pub fn can_inspect(id: i32) -> bool {
    let _numbers = TransientNumbers::begin();
    let read_any = || fs::read_link(fs::read_dir(format!("/proc/{id}/fd")).ok()?.next()?.ok()?.path()).ok();
    thread::without_cancellation(read_any).is_some()
}

/// Whether no other process that can be seen has the socket. `None` if it is too soon after the last look: these take at
/// most a twentieth of the time.
pub fn is_sole_holder(inode: u64) -> Option<bool> {
    /// On a host with more descriptors than this, the answer is no.
    const MOST: usize = 50_000;
    /// It only saves work.
    static NEXT_LOOK: AtomicU64 = AtomicU64::new(0);
    let start = Instant::now();
    (start.0 >= NEXT_LOOK.load(Relaxed)).then(|| {
        let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        let is_other = |name: &str| name.parse().is_ok_and(|id: i32| id != process::id());
        let others = entries(Path::new("/proc")).filter(|entry| entry.file_name().to_str().is_some_and(is_other));
        let (mut descriptors, target) =
            (others.flat_map(|other| entries(&other.path().join("fd"))), format!("socket:[{inode}]"));
        let is_held =
            descriptors.by_ref().take(MOST).any(|fd| fs::read_link(fd.path()).is_ok_and(|it| it == Path::new(&target)));
        let is_sole = !is_held && descriptors.next().is_none();
        NEXT_LOOK.store((start + Instant::now().since(start) * 20).0, Relaxed);
        is_sole
    })
}
