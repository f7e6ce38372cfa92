//! Rule files and variables go in, and verdicts, settings or mistakes come out. This covers `rules` too.

mod encodings;
mod environment;
mod jdk;
mod libsdp;
mod lint;
mod mistakes;
mod properties;
mod samples;
mod settings;

use std::net::IpAddr;
use std::path::Path;

use super::{Config, Error};
use crate::rules::{Role, Verdict};

/// Knows one host, so that no test asks a name server.
fn resolve(host: &str) -> Result<Vec<IpAddr>, String> {
    match host {
        "db.example" => Ok(vec!["192.0.2.7".parse().unwrap(), "2001:db8::7".parse().unwrap()]),
        _ => Err("no such host".into()),
    }
}

fn try_load(content: impl AsRef<[u8]>) -> Result<Config, Error> {
    Config::from_bytes(Path::new("f"), content.as_ref(), &mut resolve)
}

#[track_caller]
fn load(content: impl AsRef<[u8]>) -> Config {
    try_load(content).unwrap_or_else(|error| panic!("{error:#}"))
}

#[track_caller]
fn verdict(file: &str, program: &str, role: Role, endpoint: &str) -> Option<Verdict> {
    load(file).for_program(program.as_bytes()).verdict(role, endpoint.parse().unwrap())
}

/// Asserts which destinations a file's client rules cover.
#[track_caller]
fn assert_covers(file: &str, covered: &[&str], not_covered: &[&str]) {
    for endpoint in covered {
        assert!(verdict(file, "any", Role::Client, endpoint).is_some(), "`{file}` misses {endpoint}");
    }
    for endpoint in not_covered {
        assert!(verdict(file, "any", Role::Client, endpoint).is_none(), "`{file}` covers {endpoint}");
    }
}
