use crate::sandbox::{Outcome, Sandbox};

const RULES: &str = "\
use tcp  server ttcp* *:22-25
use sdp  server ttcp  *:5001
use both client *     2001:db8::/64:*
";

fn with_file(content: &str, args: &str) -> Outcome {
    let sandbox = Sandbox::new();
    sandbox.write("f.conf", content);
    Outcome::of(&mut sandbox.sidelane(args))
}

fn explain(question: &str) -> String {
    with_file(RULES, &format!("rules explain --config f.conf --program {question}")).succeeded()
}

#[test]
fn explain_gives_the_verdict_then_the_rule() {
    assert_eq!(explain("ttcp server 192.0.2.1:5001"), "sdp by f.conf:2: use sdp server ttcp *:5001\n");
    assert_eq!(explain("/usr/bin/ttcp6 listen 192.0.2.1:22"), "tcp by f.conf:1: use tcp server ttcp* *:22-25\n");
}

#[test]
fn explain_says_when_nothing_matches() {
    assert_eq!(explain("nc server 192.0.2.1:5001"), "tcp because no rule in f.conf matches server nc 192.0.2.1:5001\n");
}

#[test]
fn explain_takes_ipv6_with_or_without_brackets() {
    assert!(explain("nc client [2001:db8::1]:80").starts_with("both by f.conf:3"));
    assert!(explain("nc client 2001:db8::1:80").starts_with("both by f.conf:3"));
}

#[test]
fn explain_names_the_variable_that_overrides_the_rules() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.sidelane("rules explain --program nc client 192.0.2.1:80");
    assert_eq!(Outcome::of(command.env("SIMPLE_LIBSDP", "1")).succeeded(), "sdp because SIMPLE_LIBSDP is set\n");
}

#[test]
fn check_is_brief_about_a_good_file() {
    let outcome = with_file("use both server * *:*\nuse both client * *:*\n", "rules check f.conf");
    assert_eq!(outcome.stderr, "");
    assert_eq!(outcome.succeeded(), "f.conf: ok, 2 rules\n");
}

#[test]
fn check_shows_every_mistake_with_its_line_and_a_fix() {
    let outcome = with_file("use spd server * *:*\n\nuse both client * *:90-80\n", "rules check f.conf");
    let expected = "\
f.conf:1:5: unknown verdict `spd`
    1 | use spd server * *:*
      |     ^^^
  fix: did you mean `sdp`?

f.conf:3:21: the port range `90-80` is reversed
    3 | use both client * *:90-80
      |                     ^^^^^
  fix: write `80-90`
";
    assert_eq!((outcome.code, outcome.stderr.as_str()), (Some(1), expected));
}

#[test]
fn check_warns_of_unreachable_rules_and_a_missing_catch_all_but_passes() {
    let outcome = with_file("use both server * *:*\nuse tcp server sshd *:22\n", "rules check f.conf");
    assert!(outcome.stderr.contains("f.conf:2: warning: `use tcp server sshd *:22` is unreachable: line 1"));
    assert!(outcome.stderr.contains("no catch-all client rule") && !outcome.stderr.contains("no catch-all server"));
    outcome.succeeded();
}

#[test]
fn check_prints_a_file_that_means_the_same() {
    let printed = with_file("BIND 192.0.2.0/24 1024-*\nset spin 1.5ms\n", "rules check --print f.conf").succeeded();
    assert!(printed.starts_with("use sdp server * 192.0.2.0/24:1024-65535\n") && printed.contains("set spin 1.5 ms\n"));
    assert_eq!(with_file(&printed, "rules check --print f.conf").succeeded(), printed);
}

#[test]
fn check_reads_a_pipe() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.shell(r#"echo 'use sdp client * *:*' | "$0" rules check /dev/stdin"#);
    assert_eq!(Outcome::of(&mut command).succeeded(), "/dev/stdin: ok, 1 rule\n");
}

#[test]
fn escape_sequences_in_a_file_do_not_reach_the_terminal() {
    let outcome = with_file("use both client \x1b[2Jx *:* # \x1b]0;title\x07\n", "rules check f.conf");
    outcome.failed(1, "control character");
    assert!(!outcome.stderr.contains(['\x1b', '\x07']));
}
