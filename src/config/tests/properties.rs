//! What holds for any file.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::{load, try_load};
use crate::observe::text::is_control;
use crate::rules::{Finding, Role, Verdict, lint};

/// A client rule in a small space, so that rules often overlap, with its meaning worked out apart from the parser.
#[derive(Clone, Debug)]
struct Model {
    verdict: Verdict,
    host: u8,
    host_bits: u32,
    ports: (u16, u16),
}

impl Model {
    fn text(&self) -> String {
        let Model { verdict, host, host_bits, ports: (low, high) } = self;
        format!("use {verdict} client * 192.0.2.{host}/{}:{low}-{high}\n", 32 - host_bits)
    }

    fn matches(&self, host: u8, port: u16) -> bool {
        host >> self.host_bits == self.host >> self.host_bits && self.ports.0 <= port && port <= self.ports.1
    }
}

fn models() -> impl Strategy<Value = Vec<Model>> {
    let fields = (select(vec![Verdict::Tcp, Verdict::Both, Verdict::Sdp]), 0..16u8, 0..5u32, 0..8u16, 0..8u16);
    vec(
        fields.prop_map(|(verdict, host, host_bits, a, b)| Model {
            verdict,
            host,
            host_bits,
            ports: (a.min(b), a.max(b)),
        }),
        0..8,
    )
}

fn endpoints() -> impl Iterator<Item = (u8, u16, SocketAddr)> {
    (0..17).flat_map(|host| (0..9).map(move |port| (host, port, (Ipv4Addr::new(192, 0, 2, host), port).into())))
}

/// Mostly the language's own words, since random bytes seldom get past the first one.
fn word_salad() -> impl Strategy<Value = String> {
    let opening = select(vec!["use sdp client ", "use both listen * ", "connect ", "log ", "set spin ", "set ", ""]);
    let piece =
        "[ *:/\\[\\]#.-]|::|192\\.0\\.2\\.1|[0-9]{1,6}|ms|file|min-level|destination|\\PC|[\\x01-\\x1f\u{202e}]";
    let line = (opening, vec(piece, 0..8)).prop_map(|(opening, pieces)| format!("{opening}{}\n", pieces.concat()));
    vec(line, 1..4).prop_map(|lines| lines.concat())
}

proptest! {
    #[test]
    fn the_verdict_is_that_of_the_first_matching_rule(models in models()) {
        let config = load(models.iter().map(Model::text).collect::<String>());
        for (host, port, endpoint) in endpoints() {
            let expected = models.iter().find(|model| model.matches(host, port)).map(|model| model.verdict);
            prop_assert_eq!(config.verdict(Role::Client, endpoint), expected);
        }
    }

    #[test]
    fn a_rule_called_unreachable_never_decides(models in models()) {
        let config = load(models.iter().map(Model::text).collect::<String>());
        for finding in lint(config.rules()) {
            let Finding::Shadowed { rule, .. } = finding else { continue };
            for (host, port, _) in endpoints() {
                prop_assert_ne!(models.iter().position(|model| model.matches(host, port)), Some(rule.line - 1));
            }
        }
    }

    #[test]
    fn an_ipv6_subnet_ends_exactly_at_its_length(base in (1u128 << 64).., length in 0..=128u32, bit in 0..128u32) {
        let config = load(format!("use sdp client * {}/{length}:*", Ipv6Addr::from(base)));
        let neighbour = Ipv6Addr::from(base ^ (1 << (127 - bit)));
        prop_assert_eq!(config.verdict(Role::Client, (neighbour, 80).into()).is_some(), bit >= length);
    }

    #[test]
    fn a_printed_rule_parses_back_to_itself(ip in any::<std::net::IpAddr>(), length in 0..=32u8, port in any::<u16>()) {
        for hosts in [format!("{ip}"), format!("{ip}/{length}")] {
            let config = load(format!("use both listen a*b {hosts}:{port}-*"));
            prop_assert_eq!(load(config.rules()[0].to_string()), config);
        }
    }

    #[test]
    fn any_input_gives_a_configuration_or_a_printable_error(
        bytes in prop_oneof![word_salad().prop_map(String::into_bytes), vec(any::<u8>(), 0..64)]
    ) {
        if let Err(error) = try_load(bytes) {
            let short = error.to_string();
            let full = format!("{error:#}");
            prop_assert!(!short.contains(is_control), "{:?}", short);
            prop_assert!(!full.lines().any(|line| line.contains(is_control)), "{:?}", full);
        }
    }
}
