//! Everything that is wrong with a configuration.

use std::fmt;

use crate::observe::text::Printable;
use crate::rules::{Flaw, Place};

/// One thing to mend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The file or the variable.
    pub origin: String,
    /// Absent when the whole file or variable is at fault.
    pub place: Option<Place>,
    pub flaw: Flaw,
}

/// `{}` is one line, `FILE:LINE:COLUMN: cause`. `{:#}` adds the source line and the fix.
impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", Printable(&self.origin))?;
        if let Some(place) = &self.place {
            write!(out, ":{}:{}", place.line, place.column)?;
        }
        write!(out, ": {}", self.flaw.cause)?;
        if out.alternate() {
            if let Some(place) = &self.place {
                write!(out, "\n{place}")?;
            }
            write!(out, "\n  fix: {}", self.flaw.fix)?;
        }
        Ok(())
    }
}

impl Problem {
    /// What to do about it.
    pub fn fix(&self) -> &str {
        &self.flaw.fix
    }
}

/// Why there is no configuration. Half a file is never used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// Never empty.
    pub(super) problems: Vec<Problem>,
    /// How many more the file has.
    pub(super) unlisted: usize,
}

impl Error {
    /// The file's problems in the order of its lines, then those of the variables.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }
}

/// `{}` is one line: the first problem, and how many follow. `{:#}` is every listed problem in full.
impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, others)) = self.problems.split_first() else { return Ok(()) };
        if out.alternate() {
            write!(out, "{first:#}")?;
            others.iter().try_for_each(|problem| write!(out, "\n\n{problem:#}"))?;
            return if self.unlisted == 0 { Ok(()) } else { write!(out, "\n\nand {} more", self.unlisted) };
        }
        match others.len() + self.unlisted {
            0 => write!(out, "{first}"),
            1 => write!(out, "{first} (and 1 more mistake)"),
            more => write!(out, "{first} (and {more} more mistakes)"),
        }
    }
}

impl std::error::Error for Error {}
