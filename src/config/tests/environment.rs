//! Which file is read, and what variables do.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use tempfile::TempDir;

use crate::config::load::Loader;
use crate::config::settings::{SETTERS, variable_for};
use crate::config::{Config, Error, MAX_FILE_SIZE, Settings};
use crate::observe::logger::{Destination, Options};
use crate::rules::{Role, Verdict};

/// A folder that stands in for /etc.
struct Host(TempDir);

impl Host {
    fn new() -> Host {
        Host(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().to_owned()
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), content).unwrap();
        self.path(name)
    }

    fn load(&self, variables: &[(&str, &str)]) -> Result<Config, Error> {
        let variable = |wanted: &str| variables.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value.into());
        Loader::default().environment(&variable, &[&self.path("sidelane.conf"), &self.path("libsdp.conf")]).finish()
    }

    fn verdict(&self, variables: &[(&str, &str)]) -> Option<Verdict> {
        self.load(variables).unwrap().verdict(Role::Client, "127.0.0.1:80".parse().unwrap())
    }

    fn error(&self, variables: &[(&str, &str)]) -> String {
        self.load(variables).unwrap_err().to_string()
    }
}

#[test]
fn with_no_file_everything_is_both() {
    assert_eq!(Host::new().verdict(&[]), Some(Verdict::Both));
}

#[test]
fn sidelanes_names_come_before_libsdps_and_variables_before_etc() {
    let host = Host::new();
    let chosen = |variables: &[(&str, &str)]| host.load(variables).unwrap().file().unwrap().display().to_string();
    let libsdp = host.write("libsdp.conf", "");
    assert_eq!(chosen(&[]), libsdp);
    let sidelane = host.write("sidelane.conf", "");
    assert_eq!(chosen(&[]), sidelane);
    let old = host.write("old", "");
    let new = host.write("new", "");
    assert_eq!(chosen(&[("LIBSDP_CONFIG_FILE", &old), ("SIDELANE_CONFIG", "")]), old);
    assert_eq!(chosen(&[("LIBSDP_CONFIG_FILE", &old), ("SIDELANE_CONFIG", &new)]), new);
}

#[test]
fn a_file_that_is_named_or_present_but_unreadable_is_an_error() {
    let host = Host::new();
    assert!(host.error(&[("SIDELANE_CONFIG", &host.path("absent"))]).contains("absent: cannot read the rule file"));
    assert!(host.error(&[("SIDELANE_CONFIG", &host.path(""))]).contains("Is a directory"));
    symlink("absent", host.path("sidelane.conf")).unwrap();
    assert!(host.error(&[]).contains("sidelane.conf: cannot read the rule file"));
}

#[test]
fn a_fifo_is_refused_without_waiting_for_a_writer() {
    let host = Host::new();
    rustix::fs::mkfifoat(rustix::fs::CWD, host.path("sidelane.conf"), rustix::fs::Mode::RWXU).unwrap();
    assert!(host.error(&[]).contains("not a regular file"));
}

#[test]
fn a_file_past_the_size_limit_is_refused() {
    let host = Host::new();
    host.write("sidelane.conf", vec![b'#'; MAX_FILE_SIZE as usize]);
    assert_eq!(host.verdict(&[]), None);
    host.write("sidelane.conf", vec![b'#'; MAX_FILE_SIZE as usize + 1]);
    assert!(host.error(&[]).contains("larger than 1 MiB"));
}

#[test]
fn one_bad_line_rejects_the_rules_above_it_too() {
    let host = Host::new();
    host.write("sidelane.conf", "use sdp client * *:*\nuse both server * :\n");
    assert!(host.error(&[]).contains("sidelane.conf:2:19: the address is missing"));
}

#[test]
fn libsdps_variables_force_sdp_whatever_their_value() {
    let host = Host::new();
    host.write("sidelane.conf", "use tcp client * *:*");
    for variable in [("SIMPLE_LIBSDP", "1"), ("SIMPLE_LIBSDP", ""), ("ALWAYS_USE_SDP", "0")] {
        assert_eq!(host.verdict(&[variable]), Some(Verdict::Sdp));
    }
}

#[test]
fn the_system_resolver_answers_for_jdk_lines() {
    let host = Host::new();
    host.write("sidelane.conf", "connect localhost 80");
    assert_eq!(host.verdict(&[]), Some(Verdict::Sdp));
}

#[test]
fn a_variable_wins_over_the_file_unless_it_is_empty() {
    let host = Host::new();
    host.write("sidelane.conf", "set spin 1ms\nset ring-size 1M\nlog min-level 3 destination file x");
    let variables = [("SIDELANE_SPIN", "7us"), ("SIDELANE_RING_SIZE", ""), ("SIDELANE_LOG", "destination stderr")];
    let config = host.load(&variables).unwrap();
    assert_eq!(config.settings, Settings { spin: Duration::from_micros(7), ring_size: 1 << 20, ..Settings::default() });
    assert_eq!(config.log, Options { min_level: 3, destination: Destination::Stderr });
}

#[test]
fn a_bad_variable_is_named() {
    let host = Host::new();
    for variable in SETTERS.iter().map(|(name, _)| variable_for(name)).chain(["SIDELANE_LOG".into()]) {
        assert!(host.error(&[(&variable, "wrong")]).starts_with(&format!("{variable}: ")));
    }
}

#[test]
fn the_log_variable_cannot_add_rules() {
    assert!(Host::new().load(&[("SIDELANE_LOG", "min-level 1\nuse sdp client * *:*")]).is_err());
}

#[test]
fn the_report_path_is_made_absolute() {
    let config = Host::new().load(&[("SIDELANE_REPORT", "out.jsonl")]).unwrap();
    assert_eq!(config.report, Some(std::env::current_dir().unwrap().join("out.jsonl")));
}

#[test]
fn control_characters_in_a_file_name_are_escaped() {
    assert!(Host::new().error(&[("SIDELANE_CONFIG", "a\n\x1b[2J")]).starts_with("a\\n\\u{1b}[2J: "));
}
