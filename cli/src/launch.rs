//! Replaces this process with one that has the library preloaded.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{env, io, ptr};

use anyhow::{Result, ensure};

use crate::library::{self, NAME as LIBRARY};

const PRELOAD: &str = "LD_PRELOAD";

/// This process's variables, with changes for the next program.
#[derive(Default)]
pub struct Environment {
    changes: BTreeMap<&'static str, OsString>,
}

impl Environment {
    pub fn get(&self, name: &str) -> Option<OsString> {
        self.changes.get(name).cloned().or_else(|| env::var_os(name))
    }

    pub fn set(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.changes.insert(name, value.into());
    }

    pub fn changes(&self) -> impl Iterator<Item = (&str, &OsString)> {
        self.changes.iter().map(|(name, value)| (*name, value))
    }

    /// Whether this process already runs with the changes.
    pub fn is_current(&self) -> bool {
        self.changes.iter().all(|(name, value)| env::var_os(name).as_ref() == Some(value))
    }

    /// Adds the library to LD_PRELOAD, unless it is there. It goes last: sanitizers insist on being first, and other
    /// interposers then reach it as they would reach libc.
    pub fn preload(&mut self) -> Result<()> {
        if self.preloaded().iter().any(is_library) {
            return Ok(());
        }
        let folder = library::folder()?;
        let has = |characters: &[u8]| folder.as_os_str().as_bytes().iter().any(|byte| characters.contains(byte));
        ensure!(
            !has(b":;"),
            "the loader cannot take a path with `:` or `;`: move {LIBRARY} out of {}",
            folder.display()
        );
        if has(b" ") {
            // LD_PRELOAD splits at spaces and has no quoting. The search path does not split there.
            self.append("LD_LIBRARY_PATH", folder.as_os_str());
            self.append(PRELOAD, LIBRARY.as_ref());
        } else {
            self.append(PRELOAD, folder.join(LIBRARY).as_os_str());
        }
        Ok(())
    }

    /// Takes the library out of LD_PRELOAD.
    pub fn unload(&mut self) {
        let (ours, others): (Vec<_>, Vec<_>) = self.preloaded().into_iter().partition(is_library);
        if !ours.is_empty() {
            self.set(PRELOAD, others.join(OsStr::new(":")));
        }
    }

    /// Runs `program` in place of this process, and returns only if that fails.
    ///
    /// `std::process::Command` is no use here, since it resets SIGPIPE.
    pub fn exec(&self, program: &OsStr, argv: &[OsString]) -> io::Error {
        let c_string = |text: &OsStr| CString::new(text.as_bytes()).expect("arguments come from C strings");
        let arguments: Vec<_> = argv.iter().map(|argument| c_string(argument)).collect();
        let pointers: Vec<_> = arguments.iter().map(|argument| argument.as_ptr()).chain([ptr::null()]).collect();
        let program = c_string(program);
        for (name, value) in &self.changes {
            // SAFETY: the command starts no thread, and the library starts none before a connection.
            unsafe { env::set_var(name, value) };
        }
        // SAFETY: the strings are NUL-terminated, the list ends with a null pointer, and all outlive the call.
        unsafe { libc::execvp(program.as_ptr(), pointers.as_ptr()) };
        io::Error::last_os_error()
    }

    fn preloaded(&self) -> Vec<OsString> {
        let list = self.get(PRELOAD).unwrap_or_default();
        let entries = list.as_bytes().split(|byte| b": ".contains(byte)).filter(|entry| !entry.is_empty());
        entries.map(|entry| OsStr::from_bytes(entry).to_owned()).collect()
    }

    fn append(&mut self, name: &'static str, entry: &OsStr) {
        let mut list = self.get(name).unwrap_or_default();
        if !list.is_empty() {
            list.push(":");
        }
        list.push(entry);
        self.set(name, list);
    }
}

fn is_library(entry: &OsString) -> bool {
    Path::new(entry).file_name() == Some(LIBRARY.as_ref())
}
