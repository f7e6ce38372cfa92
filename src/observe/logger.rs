//! The back end of the `log` crate, with libsdp's levels and destinations.
//!
//! A line may be written from a hook, a signal handler or a forked child. So it is built on the stack and leaves in
//! one raw write, which also keeps the lines of several processes apart. No descriptor stays open between lines,
//! because the program may close or reuse any descriptor that it does not know of.

use std::ffi::CStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fd::OwnedFd;
use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::{self, Errno};
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{geteuid, getpid};

use super::text::Printable;
use super::time::Utc;
use crate::sys::transient::TransientNumbers;

#[cfg(test)]
mod tests;

const SYSLOG_SOCKET: &str = "/dev/log";
const DEFAULT_MIN_LEVEL: u8 = Level::Warning as u8;
/// Small enough for a signal handler's stack, and below PIPE_BUF, so that a write to a pipe is atomic.
const LINE_CAPACITY: usize = 768;

/// How much a line matters. The numbers are those of libsdp's `min-level`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    Error = 9,
    Warning = 8,
    Connection = 7,
    Match = 4,
    NoMatch = 3,
    Call = 2,
}

/// The targets of the debug lines that say which rule a socket has matched, or that it has matched none.
pub const MATCH: &str = "match";
pub const NO_MATCH: &str = "no match";

impl Level {
    fn of(line: &log::Metadata) -> Self {
        match line.level() {
            log::Level::Error => Self::Error,
            log::Level::Warn => Self::Warning,
            log::Level::Info => Self::Connection,
            log::Level::Debug if line.target() == MATCH => Self::Match,
            log::Level::Debug => Self::NoMatch,
            log::Level::Trace => Self::Call,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Level::Error => "error",
            Level::Warning => "warning",
            Level::Connection => "connection",
            Level::Match => "match",
            Level::NoMatch => "no match",
            Level::Call => "call",
        }
    }

    fn syslog_priority(self) -> libc::c_int {
        libc::LOG_USER
            | match self {
                Level::Error => libc::LOG_ERR,
                Level::Warning => libc::LOG_WARNING,
                Level::Connection | Level::Match | Level::NoMatch => libc::LOG_INFO,
                Level::Call => libc::LOG_DEBUG,
            }
    }
}

/// Where lines go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Stderr,
    Syslog,
    /// An absolute path, or a bare name that goes in the user's log folder.
    File(PathBuf),
}

/// What the `log` statements asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    pub min_level: u8,
    pub destination: Destination,
}

impl Default for Options {
    /// The program's stderr may be a protocol stream or a socket, so it is never the default.
    fn default() -> Self {
        Options { min_level: DEFAULT_MIN_LEVEL, destination: Destination::Syslog }
    }
}

/// As it would follow `log` in a rule file.
impl fmt::Display for Options {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "min-level {} destination ", self.min_level)?;
        match &self.destination {
            Destination::Stderr => out.write_str("stderr"),
            Destination::Syslog => out.write_str("syslog"),
            Destination::File(name) => write!(out, "file {}", name.display()),
        }
    }
}

/// Starts the log. Only the first call in a process counts.
pub fn init(options: &Options) {
    if log::set_logger(Box::leak(Box::new(options.clone()))).is_ok() {
        let is_written =
            |level: &log::Level| log::logger().enabled(&log::Metadata::builder().level(*level).target(MATCH).build());
        let most = log::Level::iter().take_while(is_written).last();
        log::set_max_level(most.map_or(log::LevelFilter::Off, |level| level.to_level_filter()));
    }
}

impl log::Log for Options {
    fn enabled(&self, line: &log::Metadata) -> bool {
        Level::of(line) as u8 >= self.min_level
    }

    fn log(&self, line: &log::Record) {
        if self.enabled(line.metadata()) {
            // Raw system calls leave errno alone, but the `Display` of an argument need not.
            let errno = crate::sys::Errno::last();
            deliver(&self.destination, Path::new(SYSLOG_SOCKET), Level::of(line.metadata()), *line.args());
            errno.set();
        }
    }

    fn flush(&self) {}
}

/// A line that cannot be delivered is dropped: logging never fails the program's call.
#[cold]
fn deliver(destination: &Destination, syslog: &Path, level: Level, args: fmt::Arguments) {
    let _numbers = (*destination != Destination::Stderr).then(TransientNumbers::begin);
    let _ = match destination {
        Destination::Syslog => send_to_syslog(syslog, level, args),
        Destination::Stderr => io::write(rustix::stdio::stderr(), Line::stamped(level, args).bytes()),
        Destination::File(name) => match open_file(name) {
            Ok(file) => io::write(file, Line::stamped(level, args).bytes()),
            Err(why) => send_to_syslog(syslog, level, format_args!("{args} (not in {}: {why})", name.display())),
        },
    };
}

fn send_to_syslog(path: &Path, level: Level, args: fmt::Arguments) -> io::Result<usize> {
    let address = SocketAddrUnix::new(path)?;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let line = Line::new(format_args!("<{}>", level.syslog_priority()), level, args);
    net::sendto(socket, line.bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL, &address)
}

/// Why a log file is not used.
#[derive(Debug, PartialEq, Eq)]
enum Refusal {
    Symlink,
    ForeignOwner,
    NotAPlainFile,
    SharedFolder,
    System(Errno),
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        if errno == Errno::LOOP { Refusal::Symlink } else { Refusal::System(errno) }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Refusal::Symlink => out.write_str("it is a symbolic link"),
            Refusal::ForeignOwner => out.write_str("it belongs to another user"),
            Refusal::NotAPlainFile => out.write_str("it is not a regular file with a single name"),
            Refusal::SharedFolder => out.write_str("its folder is not private"),
            // The text of an errno would need an allocation.
            Refusal::System(errno) => write!(out, "errno {}", errno.raw_os_error()),
        }
    }
}

/// The user is looked up for each line, so that a server that has dropped root goes on logging.
fn open_file(name: &Path) -> Result<OwnedFd, Refusal> {
    let user = geteuid().as_raw();
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    // NONBLOCK, because opening a FIFO would otherwise wait for a reader.
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY;
    let mode = Mode::RUSR | Mode::WUSR;
    let file = if name.as_os_str().as_bytes().contains(&b'/') {
        fs::open(name, flags, mode)?
    } else {
        fs::openat(open_log_folder(user)?, name, flags, mode)?
    };
    check_file(&file, user)?;
    Ok(file)
}

fn check_file(file: &OwnedFd, user: u32) -> Result<(), Refusal> {
    let status = fs::fstat(file)?;
    if FileType::from_raw_mode(status.st_mode) != FileType::RegularFile || status.st_nlink != 1 {
        return Err(Refusal::NotAPlainFile);
    }
    if status.st_uid == user { Ok(()) } else { Err(Refusal::ForeignOwner) }
}

fn open_log_folder(user: u32) -> Result<OwnedFd, Refusal> {
    if user == 0 {
        return Ok(fs::open(c"/var/log", OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?);
    }
    let mut path = Line::empty();
    let _ = write!(path, "/tmp/sidelane-{user}\0");
    open_private_folder(CStr::from_bytes_with_nul(path.bytes()).map_err(|_| Errno::INVAL)?, user)
}

/// Anyone can make the folder first, so what was opened is checked, whether or not mkdir succeeded.
fn open_private_folder(path: &CStr, user: u32) -> Result<OwnedFd, Refusal> {
    let _ = fs::mkdir(path, Mode::RWXU);
    let folder = fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    let status = fs::fstat(&folder)?;
    let others_write = Mode::from_raw_mode(status.st_mode).intersects(Mode::WGRP | Mode::WOTH);
    if status.st_uid == user && !others_write { Ok(folder) } else { Err(Refusal::SharedFolder) }
}

/// One line on the stack. Text that does not fit is cut at a character, and the newline always fits.
struct Line {
    buffer: [u8; LINE_CAPACITY],
    length: usize,
}

impl Line {
    fn empty() -> Line {
        Line { buffer: [0; LINE_CAPACITY], length: 0 }
    }

    fn new(prefix: fmt::Arguments, level: Level, args: fmt::Arguments) -> Line {
        let mut line = Line::empty();
        let _ = write!(line, "{prefix}sidelane[{}]: {}: {}", getpid().as_raw_nonzero(), level.name(), Printable(args));
        line.buffer[line.length] = b'\n';
        line.length += 1;
        line
    }

    fn stamped(level: Level, args: fmt::Arguments) -> Line {
        Line::new(format_args!("{} ", Utc::now()), level, args)
    }

    fn bytes(&self) -> &[u8] {
        &self.buffer[..self.length]
    }
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for c in text.chars() {
            let room = self.buffer[..LINE_CAPACITY - 1].get_mut(self.length..self.length + c.len_utf8());
            self.length += c.encode_utf8(room.ok_or(fmt::Error)?).len();
        }
        Ok(())
    }
}
