//! The sockets in the shared folder. Others can write there, so no name is ever followed to another file.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::net::{SocketAddrUnix, SocketType};

use super::reply_socket::REFUSED;
use crate::durations;
use crate::sys::clock::{self, Instant};
use crate::sys::fd::{Fd, TransientFd};
use crate::sys::private::PrivateFd;
use crate::sys::rate::Throttle;
use crate::sys::{Errno, Result, files, net, random};
use crate::wire::folder::{ENTRIES_PER_PORT, ENTRY_PREFIX, entry_name};

// Neither guards other memory.
static OWN_ENTRIES: AtomicU32 = AtomicU32::new(0);

/// A short path for an open file, since a unix socket's address has no room for a long one.
fn path_of(fd: Fd) -> String {
    format!("/proc/thread-self/fd/{fd}")
}

fn open_path(path: &Path, flags: OFlags) -> Result<TransientFd> {
    TransientFd::open(|| fs::openat(fs::CWD, path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty()))
}

/// Opens a socket file that has no other name.
fn open_socket_file(path: &Path) -> Result<TransientFd> {
    let file = open_path(path, OFlags::NOFOLLOW)?;
    let status = fs::fstat(file.get())?;
    let is_entry = FileType::from_raw_mode(status.st_mode) == FileType::Socket && status.st_nlink == 1;
    if is_entry { Ok(file) } else { Err(Errno(libc::ENOTSOCK)) }
}

fn remove(path: &Path) {
    let _ = fs::unlinkat(fs::CWD, path, AtFlags::empty());
}

/// Whether a client with this port may be in the folder.
pub fn exist_for(folder: &Path, port: u16) -> bool {
    (0..ENTRIES_PER_PORT).any(|number| fs::lstat(folder.join(entry_name(port, number))).is_ok())
}

/// Connects to an entry, and removes it if its process is gone.
pub fn dial(path: &Path) -> Result<PrivateFd> {
    let file = open_socket_file(path)?;
    let socket = net::unix_socket(SocketType::STREAM)?;
    match rustix::net::connect(socket.get(), &SocketAddrUnix::new(path_of(file.get()))?).map_err(Errno::from) {
        Err(REFUSED) => {
            remove(path);
            Err(REFUSED)
        }
        outcome => outcome.map(|()| socket),
    }
}

/// Removes the entries of processes that were killed. That takes at most a hundredth of the time.
fn sweep(folder: &Path) {
    const MOST: usize = 4096;
    static SWEEPS: Throttle = Throttle::new();
    SWEEPS.run(durations::FOLDER_SWEEP_INTERVAL, 100, || {
        let is_entry = |name: &OsStr| name.as_bytes().starts_with(ENTRY_PREFIX.as_bytes());
        for path in files::entries(folder, MOST).iter().filter(|path| path.file_name().is_some_and(is_entry)) {
            drop(dial(path));
        }
    });
}

/// A client's listening socket, which is in the folder for as long as this exists.
pub struct Entry {
    path: PathBuf,
    listener: PrivateFd,
}

impl Entry {
    /// It gets its name only once it listens and is open to all, so that nobody takes it for dead.
    pub fn new(folder: &Path, port: u16) -> Result<Self> {
        const BACKLOG: i32 = 16;
        sweep(folder);
        let name = format!("{ENTRY_PREFIX}new-{:016x}", random::name_part());
        let listener = net::unix_socket(SocketType::STREAM)?;
        let opened = open_path(folder, OFlags::DIRECTORY)?;
        rustix::net::bind(listener.get(), &SocketAddrUnix::new(format!("{}/{name}", path_of(opened.get())))?)?;
        OWN_ENTRIES.fetch_add(1, Relaxed);
        let mut entry = Self { path: folder.join(name), listener };
        rustix::net::listen(entry.fd(), BACKLOG)?;
        let publish = |from: &Path| {
            fs::chmodat(fs::CWD, path_of(open_socket_file(from)?.get()), Mode::from_raw_mode(0o666), AtFlags::empty())?;
            for path in (0..ENTRIES_PER_PORT).map(|number| folder.join(entry_name(port, number))) {
                match fs::renameat_with(fs::CWD, from, fs::CWD, &path, RenameFlags::NOREPLACE) {
                    Err(rustix::io::Errno::EXIST) => {}
                    renamed => return Ok(renamed.map(|()| path)?),
                }
            }
            Err(Errno(libc::EADDRINUSE))
        };
        // Another process's sweep may have removed it before it listened.
        let was_swept = |error| error == Errno(libc::ENOENT) && fs::lstat(&entry.path).is_err();
        entry.path = publish(&entry.path).map_err(|error| if was_swept(error) { Errno::AGAIN } else { error })?;
        Ok(entry)
    }

    pub fn fd(&self) -> Fd {
        self.listener.get()
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        remove(&self.path);
        OWN_ENTRIES.fetch_sub(1, Relaxed);
    }
}

/// The process is ending, and has ended its searches. Gives the background thread a moment to take their entries away.
pub fn await_removal() {
    let until = Instant::now() + durations::ENTRY_REMOVAL_WAIT;
    while OWN_ENTRIES.load(Relaxed) != 0 && Instant::now() < until {
        clock::sleep(durations::THREAD_PAUSE);
    }
}

/// The entries stay the parent's.
pub fn forget_in_child() {
    OWN_ENTRIES.store(0, Relaxed);
}
