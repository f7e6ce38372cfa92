//! Any bytes give either an error that is safe to print, or a configuration that survives being printed and read again.

#![no_main]

use std::net::Ipv4Addr;
use std::path::Path;

use libfuzzer_sys::fuzz_target;
use sidelane_core::config::{Config, Error};
use sidelane_core::observe::text::is_control;
use sidelane_core::rules::{Rule, lint};

fn load(bytes: &[u8]) -> Result<Config, Error> {
    Config::from_bytes(Path::new("fuzz.conf"), bytes, &mut |_| Ok(vec![Ipv4Addr::LOCALHOST.into()]))
}

fn without_line_numbers(config: &Config) -> Vec<Rule> {
    config.rules().iter().map(|rule| Rule { line: 0, ..rule.clone() }).collect()
}

fuzz_target!(|bytes: &[u8]| match load(bytes) {
    Err(error) => {
        assert!(!error.to_string().contains(is_control));
        assert!(!format!("{error:#}").contains(|c| c != '\n' && is_control(c)));
    }
    Ok(config) => {
        assert!(lint(config.rules()).len() <= config.rules().len() + 2);
        let rules: String = config.rules().iter().map(|rule| format!("{rule}\n")).collect();
        let again = load(format!("{rules}{}", config.settings).as_bytes()).unwrap();
        assert_eq!(without_line_numbers(&again), without_line_numbers(&config));
        assert_eq!(again.settings, config.settings);
    }
});
