//! Which other processes have a socket, as far as /proc shows it.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::time::Duration;

use super::rate::Throttle;
use super::{files, process};

/// Whether this process may see that one's descriptors.
pub fn can_inspect(id: i32) -> bool {
    files::entries(format!("/proc/{id}/fd"), 1).iter().any(|fd| fs::read_link(fd).is_ok())
}

/// Whether no other process that can be seen has the socket. `None` if it is too soon after the last look: these take at
/// most a twentieth of the time.
pub fn is_sole_holder(inode: u64) -> Option<bool> {
    /// On a host with more descriptors than this, the answer is no.
    const MOST: usize = 50_000;
    static LOOKS: Throttle = Throttle::new();
    LOOKS.run(Duration::ZERO, 20, || {
        let is_other = |name: &str| name.parse().is_ok_and(|id: i32| id != process::id());
        let others = files::entries("/proc", usize::MAX).into_iter();
        let others = others.filter(|path| path.file_name().and_then(OsStr::to_str).is_some_and(is_other));
        let mut descriptors = others.flat_map(|other| files::entries(other.join("fd"), MOST + 1));
        let target = format!("socket:[{inode}]");
        let is_held =
            descriptors.by_ref().take(MOST).any(|fd| fs::read_link(fd).is_ok_and(|it| it == Path::new(&target)));
        !is_held && descriptors.next().is_none()
    })
}
