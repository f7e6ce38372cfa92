//! Variables that look like ours, and that nothing reads.

use std::fmt::{self, Display};

use super::settings::{SETTERS, variable_for};
use crate::rules::{Quoted, nearest};

const PREFIX: &str = "SIDELANE_";
/// The variables that have no `set` form.
const OTHERS: [&str; 3] = ["config", "log", "report"];
/// Those of the build and of the tests, which are never suggested.
const INTERNAL: [&str; 3] = ["embed", "churn", "churn-period"];

pub struct Misspelling {
    name: String,
    /// The nearest valid name.
    pub meant: String,
}

impl Misspelling {
    /// `None` if the name is one of Sidelane's variables, or does not start with their prefix.
    pub fn of(name: &[u8]) -> Option<Self> {
        let name = String::from_utf8_lossy(name);
        let rest = name.split_at_checked(PREFIX.len()).filter(|(start, _)| start.eq_ignore_ascii_case(PREFIX))?.1;
        let known = SETTERS.iter().map(|setter| setter.0).chain(OTHERS);
        if known.clone().chain(INTERNAL).any(|known| variable_for(known) == name) {
            return None;
        }
        Some(Self { meant: variable_for(nearest(rest, known)?), name: name.into_owned() })
    }
}

impl Display for Misspelling {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the variable {} is unknown, and is ignored; did you mean `{}`?", Quoted(&self.name), self.meant)
    }
}
