//! Rules that can never decide.

use super::load;
use crate::rules::{Finding, Role, lint};

fn second_is_shadowed(first: &str, second: &str) -> bool {
    let config = load(format!("use tcp {first}\nuse sdp {second}"));
    lint(config.rules()).iter().any(|finding| matches!(finding, Finding::Shadowed { .. }))
}

#[test]
fn a_rule_within_an_earlier_one_is_unreachable() {
    assert!(second_is_shadowed("client * *:*", "client nc 192.0.2.1:80"));
    assert!(second_is_shadowed("client ttcp* 192.0.2.0/24:1-99", "client ttcp6 192.0.2.128/25:80-99"));
    assert!(second_is_shadowed("client a?c *:80", "client a?c *:80"));
}

#[test]
fn a_rule_that_reaches_further_in_any_field_is_not() {
    assert!(!second_is_shadowed("server * *:*", "client * *:*"));
    assert!(!second_is_shadowed("client a? *:*", "client a* *:*"));
    assert!(!second_is_shadowed("client * 192.0.2.0/25:*", "client * 192.0.2.0/24:*"));
    assert!(!second_is_shadowed("client * 0.0.0.0/0:*", "client * *:*"));
    assert!(!second_is_shadowed("client * *:1-80", "client * *:80-81"));
}

#[test]
fn a_program_with_a_folder_is_unreachable() {
    let config = load("use sdp client /usr/bin/nc *:*");
    assert_eq!(lint(config.rules())[0], Finding::ProgramIsPath(&config.rules()[0]));
}

#[test]
fn a_role_without_a_catch_all_is_noted() {
    let config = load("use tcp server * 0.0.0.0:1-65535\nuse both client nc *:*");
    assert_eq!(lint(config.rules()), [Finding::NoCatchAll(Role::Client)]);
}
