//! The JDK's sdp.conf.

use std::path::Path;

use super::{assert_covers, resolve, try_load, verdict};
use crate::config::Config;
use crate::rules::Role::{Client, Server};
use crate::rules::Verdict::{Sdp, Tcp};

#[test]
fn bind_and_connect_mean_sdp_for_every_program() {
    let file = "bind 192.0.2.1 *\nCONNECT 192.0.2.0/24 1024-*";
    assert_eq!(verdict(file, "java", Server, "192.0.2.1:80"), Some(Sdp));
    assert_eq!(verdict(file, "nc", Client, "192.0.2.9:1024"), Some(Sdp));
    assert_eq!(verdict(file, "java", Client, "192.0.2.1:80"), None);
}

#[test]
fn every_form_of_address_and_port_is_read() {
    assert_covers("connect * *-80", &["192.0.2.1:80", "[2001:db8::1]:1"], &["192.0.2.1:81"]);
    assert_covers("connect 2001:db8::1 *-*", &["[2001:db8::1]:80"], &["[2001:db8::2]:80"]);
    assert_covers("connect db.example 1521", &["192.0.2.7:1521", "[2001:db8::7]:1521"], &["192.0.2.8:1521"]);
}

#[test]
fn both_grammars_share_one_order() {
    assert_eq!(verdict("use tcp client * *:22\nconnect * *", "ssh", Client, "192.0.2.1:22"), Some(Tcp));
}

#[test]
fn a_host_that_does_not_resolve_is_a_mistake() {
    let error = try_load("connect gone.example *").unwrap_err();
    assert_eq!(error.to_string(), "f:1:9: cannot resolve `gone.example`: no such host");
}

#[test]
fn each_name_is_looked_up_once_and_a_mistyped_address_never() {
    let file = b"connect db.example 1\nbind db.example 2\nconnect 192.0.2 3\nconnect 0x7f 4\nconnect to the host";
    let mut asked = Vec::new();
    let outcome = Config::from_bytes(Path::new("f"), file, &mut |host| {
        asked.push(host.to_owned());
        resolve(host)
    });
    assert_eq!(outcome.unwrap_err().problems().len(), 3);
    assert_eq!(asked, ["db.example"]);
}
