//! libsdp.conf: what published files say, and where Sidelane differs.

use super::{assert_covers, load, verdict};
use crate::observe::logger::{Destination, Options};
use crate::rules::Role::{Client, Server};
use crate::rules::Verdict::{Both, Sdp, Tcp};

#[test]
fn published_spellings_give_their_verdicts() {
    for (line, program, role, endpoint, expected) in [
        ("use both server * *:*", "nc", Server, "192.0.2.1:80", Both),
        ("use both listen * *:*", "nc", Server, "[2001:db8::1]:80", Both),
        ("use both connect * *:*", "nc", Client, "192.0.2.1:80", Both),
        ("use sdp listen ttcp *:5001", "ttcp", Server, "192.0.2.1:5001", Sdp),
        ("use tcp server ttcp* *:22-25", "ttcp6", Server, "192.0.2.1:23", Tcp),
        ("use sdp server *java* 192.0.2.0/24:50020", "myjava8", Server, "192.0.2.9:50020", Sdp),
        ("## comment\nuse   sdp    client   *      *:*   # why", "nc", Client, "192.0.2.1:80", Sdp),
        ("use sdp client * *:80#why", "nc", Client, "192.0.2.1:80", Sdp),
        ("USE Sdp CLIENT * *:*", "nc", Client, "192.0.2.1:80", Sdp),
    ] {
        assert_eq!(verdict(line, program, role, endpoint), Some(expected), "{line}");
    }
}

#[test]
fn the_first_match_in_each_role_wins() {
    let file = "use tcp server * *:22\nuse sdp client * *:22\nuse both server * *:*";
    assert_eq!(verdict(file, "nc", Server, "192.0.2.1:22"), Some(Tcp));
    assert_eq!(verdict(file, "nc", Client, "192.0.2.1:22"), Some(Sdp));
    assert_eq!(verdict(file, "nc", Server, "192.0.2.1:23"), Some(Both));
}

#[test]
fn with_no_matching_rule_there_is_no_verdict() {
    for file in ["", "# nothing", "use both server * *:*", "use both client other *:*"] {
        assert_eq!(verdict(file, "nc", Client, "192.0.2.1:80"), None, "{file}");
    }
}

#[test]
fn programs_match_as_by_fnmatch() {
    for (pattern, matched, missed) in
        [("ttcp", "ttcp", "TTCP"), ("tt?p", "ttcp", "ttp"), ("iperf[23]", "iperf3", "iperf"), ("[!s]*", "nc", "ssh")]
    {
        let file = format!("use sdp client {pattern} *:*");
        assert_eq!(verdict(&file, matched, Client, "192.0.2.1:80"), Some(Sdp), "{pattern}");
        assert_eq!(verdict(&file, missed, Client, "192.0.2.1:80"), None, "{pattern}");
    }
}

#[test]
fn a_program_whose_name_is_not_utf8_still_matches_wildcards() {
    assert_eq!(load("use sdp client caf* *:*").for_program(b"caf\xe9").rules().len(), 1);
}

#[test]
fn port_ranges_are_inclusive_and_may_be_open() {
    assert_covers("use sdp client * *:22-25", &["192.0.2.1:22", "192.0.2.1:25"], &["192.0.2.1:21", "192.0.2.1:26"]);
    assert_covers("use sdp client * *:1024-*", &["192.0.2.1:1024", "192.0.2.1:65535"], &["192.0.2.1:1023"]);
    assert_covers("use sdp client * *:*-1023", &["192.0.2.1:1", "192.0.2.1:1023"], &["192.0.2.1:1024"]);
}

#[test]
fn the_unspecified_address_matches_every_address() {
    assert_covers("use sdp client * 0.0.0.0:80", &["192.0.2.1:80", "[2001:db8::1]:80"], &["192.0.2.1:81"]);
    assert_covers("use sdp client * :::80", &["192.0.2.1:80", "[2001:db8::1]:80"], &["192.0.2.1:81"]);
}

#[test]
fn a_zero_length_prefix_matches_its_whole_family() {
    assert_covers("use sdp client * 192.0.2.1/0:*", &["203.0.113.1:80"], &["[2001:db8::1]:80"]);
    assert_covers("use sdp client * ::/0:*", &["[2001:db8::1]:80"], &["192.0.2.1:80", "[::ffff:192.0.2.1]:80"]);
}

#[test]
fn host_bits_in_a_subnet_are_ignored() {
    assert_covers("use sdp client * 192.0.2.5/24:*", &["192.0.2.0:80", "192.0.2.255:80"], &["192.0.3.0:80"]);
}

#[test]
fn mapped_addresses_count_as_ipv4_on_either_side() {
    assert_covers("use sdp client * 192.0.2.5:*", &["[::ffff:192.0.2.5]:80"], &["[::ffff:192.0.2.6]:80"]);
    assert_covers("use sdp client * ::ffff:192.0.2.0/120:*", &["192.0.2.5:80"], &["192.0.3.5:80"]);
}

#[test]
fn a_subnet_rule_judges_each_accepted_connection_by_its_local_address() {
    let file = "use sdp server * 192.0.2.0/24:*";
    assert_eq!(verdict(file, "nc", Server, "192.0.2.1:80"), Some(Sdp));
    assert_eq!(verdict(file, "nc", Server, "127.0.0.1:80"), None);
}

#[test]
fn ipv6_may_go_with_or_without_brackets() {
    for subnet in ["2001:db8::0/64", "2001:db8::/64", "2001:DB8::/64", "[2001:db8::]/64", "[2001:db8::/64]"] {
        let missed = ["[2001:db8:0:1::9]:5001", "[2001:db8::9]:5002"];
        assert_covers(&format!("use sdp client * {subnet}:5001"), &["[2001:db8::9]:5001"], &missed);
    }
    assert_covers("use sdp client * [::1]:80", &["[::1]:80"], &["[::2]:80"]);
    assert_covers("use sdp client * ::1:80", &["[::1]:80"], &["[::1:80]:80"]);
}

#[test]
fn log_options_come_in_any_order_and_the_last_one_wins() {
    let file = |name: &str| Destination::File(name.into());
    for (statements, min_level, destination) in [
        ("", 8, Destination::Syslog),
        ("log min-level 9 destination file libsdp.log", 9, file("libsdp.log")),
        ("log destination file /var/tmp/Sdp.log min-level 1", 1, file("/var/tmp/Sdp.log")),
        ("LOG DESTINATION STDERR", 8, Destination::Stderr),
        ("log destination stderr min-level 4\nlog destination syslog", 4, Destination::Syslog),
    ] {
        assert_eq!(load(statements).log, Options { min_level, destination }, "{statements}");
    }
}

#[test]
fn a_relative_log_path_does_not_follow_a_later_chdir() {
    let expected = Destination::File(std::env::current_dir().unwrap().join("sdp.log"));
    assert_eq!(load("log destination file ./sdp.log").log.destination, expected);
}

#[test]
fn ten_thousand_rules_load_and_shrink_to_the_programs_own() {
    let file: String =
        (0..10_000).map(|n| format!("use both client app{n}* 2001:db8:{n:x}::/48:{n}-20000\n")).collect();
    assert_eq!(load(&file).for_program(b"app9999").rules().len(), 4);
}
