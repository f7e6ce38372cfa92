//! Why a connection is on TCP, and what to do about it. The manual's tables are the one source.

use serde::Serialize;
use sidelane_core::wire::Reason;

const MANUAL: &str = include_str!("../../docs/troubleshooting.md");

pub const NO_LIBRARY: &str = "no-library";
pub const UNTRACKED: &str = "untracked";

pub struct Advice {
    pub cause: &'static str,
    pub cure: Cure<'static>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Cure<'a> {
    pub cure: &'a str,
    /// What the cure costs the user.
    pub cost: &'a str,
}

impl<'a> Cure<'a> {
    pub const fn free(cure: &'a str) -> Self {
        Self { cure, cost: "None." }
    }
}

pub fn all() -> impl Iterator<Item = &'static str> + Clone {
    Reason::ALL.iter().map(|reason| reason.name()).chain([NO_LIBRARY, UNTRACKED])
}

/// A library of a later version may give a reason that this command does not know.
pub fn advice(reason: &str) -> Advice {
    let cure = Cure::free("Update the command.");
    find(reason).unwrap_or(Advice { cause: "This version does not know the reason.", cure })
}

fn find(reason: &str) -> Option<Advice> {
    let start = format!("| `{reason}` | ");
    let mut cells = MANUAL.lines().find_map(|line| line.strip_prefix(&start)?.strip_suffix(" |"))?.split(" | ");
    Some(Advice { cause: cells.next()?, cure: Cure { cure: cells.next()?, cost: cells.next()? } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reason_has_a_cause_a_cure_and_its_cost() {
        for name in all() {
            let Advice { cause, cure: Cure { cure, cost } } = find(name).expect(name);
            assert!([cause, cure, cost].iter().all(|text| text.ends_with('.')), "{name}");
        }
    }
}
