//! Finds and reads the rule file.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use super::units::{MIB, Size};
use crate::rules::Flaw;

/// The largest rule file that is read. Every preloaded process reads it.
pub const MAX_FILE_SIZE: u64 = MIB;
/// Where to look when no variable names a file.
pub const DEFAULT_FILES: [&str; 3] = ["/etc/sidelane.conf", "/etc/libsdp.conf", "/etc/ofed/libsdp.conf"];

/// The first of `candidates` that is there, even if it is unreadable or a dangling link: those are errors, not absence.
pub(super) fn first_present(candidates: &[&str]) -> Option<PathBuf> {
    let is_absent = |path: &str| fs::symlink_metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound);
    candidates.iter().find(|path| !is_absent(path)).map(PathBuf::from)
}

/// Reads a file that other processes must be able to read again. A pipe would be empty for them, or block for ever.
pub(super) fn read_shared(path: &Path) -> Result<Vec<u8>, Flaw> {
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() && !metadata.is_dir() && path != Path::new("/dev/null") {
        let fix = "save the rules in a file: every process reads them afresh";
        return Err(Flaw::new("the rule file is not a regular file", fix));
    }
    read(path)
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>, Flaw> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes)).map_err(unreadable)?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        let cause = format!("the rule file is larger than {}", Size(MAX_FILE_SIZE));
        return Err(Flaw::new(cause, "check the path; subnets and port ranges make a long file short"));
    }
    Ok(bytes)
}

fn unreadable(error: io::Error) -> Flaw {
    let fix = match error.kind() {
        ErrorKind::PermissionDenied => "make the file readable by the user that runs the program",
        _ => "check the path",
    };
    Flaw::new(format_args!("cannot read the rule file: {error}"), fix)
}

pub(super) fn resolve(host: &str) -> Result<Vec<IpAddr>, String> {
    let found = (host, 0).to_socket_addrs().map_err(|error| error.to_string())?;
    Ok(found.map(|address| address.ip()).collect())
}
