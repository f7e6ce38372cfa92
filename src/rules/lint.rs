//! What is valid in a rule file, yet probably not what was meant.

use super::{Hosts, Ports, Program, Role, Rule, Verdict};

/// One remark on a list of rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding<'a> {
    /// An earlier rule matches everything that this one does.
    Shadowed { rule: &'a Rule, by: &'a Rule },
    /// The program has a folder in it, and only base names are matched.
    ProgramIsPath(&'a Rule),
    /// Some connections in this role match no rule. They stay on TCP, where libsdp gave them `both`.
    NoCatchAll(Role),
}

/// Finds the rules that can never decide, and the roles with no catch-all.
pub fn lint(rules: &[Rule]) -> Vec<Finding<'_>> {
    let unreachable = (0..rules.len()).filter_map(|index| why_unreachable(rules, index));
    let lacks_catch_all = |role: &Role| !rules.iter().any(|rule| rule.role == *role && is_catch_all(rule));
    let open_roles = [Role::Server, Role::Client].into_iter().filter(lacks_catch_all);
    unreachable.chain(open_roles.map(Finding::NoCatchAll)).collect()
}

/// Whether any rule that can decide lets a connection leave TCP.
pub fn allows_a_lane(rules: &[Rule]) -> bool {
    (0..rules.len()).any(|index| rules[index].verdict != Verdict::Tcp && why_unreachable(rules, index).is_none())
}

fn why_unreachable(rules: &[Rule], index: usize) -> Option<Finding<'_>> {
    let rule = &rules[index];
    if rule.program.names_a_folder() {
        return Some(Finding::ProgramIsPath(rule));
    }
    rules[..index].iter().find(|earlier| covers(earlier, rule)).map(|by| Finding::Shadowed { rule, by })
}

fn covers(outer: &Rule, inner: &Rule) -> bool {
    outer.role == inner.role
        && outer.ports.covers(&inner.ports)
        && outer.hosts.covers(&inner.hosts)
        && outer.program.covers(&inner.program)
}

/// No connection has port 0, so a range may start at 1.
fn is_catch_all(rule: &Rule) -> bool {
    rule.program == Program::Any && rule.hosts == Hosts::Any && rule.ports.covers(&Ports { low: 1, ..Ports::ALL })
}
