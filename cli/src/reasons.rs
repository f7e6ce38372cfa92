//! Why a connection is on TCP, and what to do about it. The manual's tables are the one source.

const MANUAL: &str = include_str!("../../docs/troubleshooting.md");

pub const NO_LIBRARY: &str = "no-library";
pub const UNTRACKED: &str = "untracked";

pub struct Advice {
    pub cause: &'static str,
    pub cure: &'static str,
}

/// A library of a later version may give a reason that this command does not know.
pub fn advice(reason: &str) -> Advice {
    find(reason).unwrap_or(Advice { cause: "This version does not know the reason.", cure: "Update the command." })
}

fn find(reason: &str) -> Option<Advice> {
    let start = format!("| `{reason}` | ");
    let cells = MANUAL.lines().find_map(|line| line.strip_prefix(&start)?.strip_suffix(" |"))?;
    cells.split_once(" | ").map(|(cause, cure)| Advice { cause, cure })
}

#[cfg(test)]
mod tests {
    use sidelane_core::wire::Reason;

    use super::*;

    #[test]
    fn every_reason_has_a_cause_and_a_cure() {
        for name in Reason::ALL.iter().map(|reason| reason.name()).chain([NO_LIBRARY, UNTRACKED]) {
            assert!(
                find(name).is_some_and(|advice| advice.cause.ends_with('.') && advice.cure.ends_with('.')),
                "{name}"
            );
        }
    }
}
