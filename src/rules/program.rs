//! The PROGRAM field of a rule.

#![allow(unsafe_code, reason = "calls libc's fnmatch")]

use std::ffi::{CStr, CString};
use std::fmt;

use super::mistake::{Flaw, Quoted};

const QUOTES: [char; 6] = ['"', '\'', '\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}'];

/// An fnmatch pattern for the base name of argv\[0\].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Program {
    Any,
    Pattern(CString),
}

impl Program {
    pub(super) fn parse(text: &str) -> Result<Program, Flaw> {
        if text.starts_with(QUOTES) {
            // With its quotes, the pattern would silently match no program.
            let cause = format_args!("the program {} is in quotes", Quoted(text));
            return Err(Flaw::new(cause, "leave the quotes out, and write `?` for a space"));
        }
        if text.bytes().all(|byte| byte == b'*') {
            return Ok(Program::Any);
        }
        CString::new(text).map(Program::Pattern).map_err(|_| Flaw::new("the program holds a NUL", "delete it"))
    }

    /// Whether the pattern covers this base name. It is libc's fnmatch, as in libsdp.
    pub fn matches(&self, base_name: &CStr) -> bool {
        match self {
            Program::Any => true,
            // SAFETY: both arguments are NUL-terminated and outlive the call.
            Program::Pattern(pattern) => unsafe { libc::fnmatch(pattern.as_ptr(), base_name.as_ptr(), 0) == 0 },
        }
    }

    /// Whether every name that `other` matches is sure to match this pattern too.
    pub(super) fn covers(&self, other: &Program) -> bool {
        let is_literal = |name: &CStr| !name.to_bytes().iter().any(|byte| b"*?[\\".contains(byte));
        match other {
            Program::Pattern(name) if is_literal(name) => self.matches(name),
            _ => *self == Program::Any || self == other,
        }
    }

    pub(super) fn names_a_folder(&self) -> bool {
        matches!(self, Program::Pattern(pattern) if pattern.to_bytes().contains(&b'/'))
    }
}

impl fmt::Display for Program {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Program::Any => out.write_str("*"),
            Program::Pattern(pattern) => out.write_str(&pattern.to_string_lossy()),
        }
    }
}
