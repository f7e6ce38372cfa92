//! Programs on which a preloaded library cannot act.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::abi::{DT_SONAME, PT_INTERP};
use elf::endian::AnyEndian;
use elf::file::Class;
use rustix::fs::{Access, access, getxattr};
use rustix::process::{getgid, getuid};

pub struct Obstacle {
    /// The file that the kernel would load.
    pub file: PathBuf,
    pub cause: &'static str,
    /// Whether its loader would fail on the preload, so that it must run without.
    pub chokes: bool,
}

const MUSL: &str = "is linked with musl, which cannot load the library";

pub fn find(program: &OsStr) -> Option<Obstacle> {
    /// The most nested `#!` interpreters that the kernel follows.
    const DEPTH: usize = 5;
    let file = std::iter::successors(locate(program), |script| interpreter(script)).take(DEPTH).last()?;
    let cause = privilege(&file).or_else(|| format(&file))?;
    Some(Obstacle { file, cause, chokes: cause == MUSL })
}

/// Searches PATH as execvp does.
fn locate(program: &OsStr) -> Option<PathBuf> {
    let is_runnable = |file: &PathBuf| file.is_file() && access(file, Access::EXEC_OK).is_ok();
    if program.as_bytes().contains(&b'/') {
        return Some(program.into()).filter(is_runnable);
    }
    let folders = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    std::env::split_paths(&folders).map(|folder| folder.join(program)).find(is_runnable)
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    File::open(script).ok()?.take(256).read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let word = line.split(u8::is_ascii_whitespace).find(|word| !word.is_empty())?;
    Some(PathBuf::from(OsStr::from_bytes(word))).filter(|file| file.is_file())
}

fn privilege(file: &Path) -> Option<&'static str> {
    const CAPABILITIES: &CStr = c"security.capability";
    let status = fs::metadata(file).ok()?;
    if status.mode() & libc::S_ISUID != 0 && status.uid() != getuid().as_raw() {
        Some("is setuid, so the loader ignores the preload")
    } else if status.mode() & libc::S_ISGID != 0 && status.gid() != getgid().as_raw() {
        Some("is setgid, so the loader ignores the preload")
    } else {
        let gains = !getuid().is_root() && getxattr(file, CAPABILITIES, &mut [0u8; 64]).is_ok();
        gains.then_some("has file capabilities, so the loader ignores the preload")
    }
}

fn format(file: &Path) -> Option<&'static str> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(file).ok()?).ok()?;
    if elf.ehdr.class == Class::ELF32 {
        return Some("is a 32-bit program, which cannot load the library");
    }
    if let Ok(Some(&loader)) = elf.section_header_by_name(".interp")
        && elf.section_data(&loader).is_ok_and(|(path, _)| String::from_utf8_lossy(path).contains("/ld-musl-"))
    {
        return Some(MUSL);
    }
    if matches!(elf.section_header_by_name(".go.buildinfo"), Ok(Some(_))) {
        return Some("is a Go program, which makes its system calls past libc");
    }
    let has_loader = elf.segments().iter().any(|segment| segment.p_type == PT_INTERP);
    // The dynamic loader can be run as a program. It has no interpreter, but its SONAME tells it from a static one.
    let is_loader = matches!(elf.dynamic(), Ok(Some(table)) if table.iter().any(|entry| entry.d_tag == DT_SONAME));
    (!has_loader && !is_loader).then_some("is statically linked, so it loads no library")
}
