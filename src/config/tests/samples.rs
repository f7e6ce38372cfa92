//! The files that the project ships stay valid.

use std::fs;
use std::path::Path;

use super::load;
use crate::config::settings::{SETTERS, variable_for};
use crate::config::{Config, Settings};
use crate::rules::{Role, Verdict, lint};

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

#[test]
fn every_sample_passes_check_without_a_remark() {
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config")).unwrap() {
        let path = entry.unwrap().path();
        assert_eq!(lint(load(read(&path)).rules()), [], "{path:?}");
    }
}

#[test]
fn the_default_file_spells_out_the_defaults() {
    let uncommented = read("config/sidelane.conf").replace("\n#set ", "\nset ").replace("\n#log ", "\nlog ");
    let config = load(&uncommented);
    assert_eq!((&config.settings, &config.log), (&Settings::default(), &Config::default().log));
    assert!(SETTERS.iter().all(|(name, _)| uncommented.contains(&format!("\nset {name} "))));
    for role in [Role::Client, Role::Server] {
        assert_eq!(config.verdict(role, "192.0.2.1:80".parse().unwrap()), Some(Verdict::Both));
    }
}

#[test]
fn the_reference_lists_every_setting() {
    let reference = read("docs/rules.md");
    for (name, _) in SETTERS {
        assert!(reference.contains(&format!("| `{name}` | `{}` |", variable_for(name))), "{name}");
    }
}
