//! Builds the library for the command to embed, since `cargo install` installs only executables.
//!
//! In a checkout the library is built beside the command anyway, so .cargo/config.toml turns this off.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn main() {
    println!("cargo::rerun-if-env-changed=SIDELANE_EMBED");
    let out = PathBuf::from(variable("OUT_DIR"));
    let library = if env::var_os("SIDELANE_EMBED").is_some_and(|value| value == "0") {
        fs::write(out.join("nothing"), "").expect("OUT_DIR is writable");
        out.join("nothing")
    } else {
        build_library(&out)
    };
    println!("cargo::rustc-env=SIDELANE_EMBEDDED={}", library.display());
}

fn build_library(out: &Path) -> PathBuf {
    for source in ["../src", "../shim", "../packaging/bindgen", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let target = variable("TARGET");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--release", "--locked", "--manifest-path", "../shim/Cargo.toml", "--target", &target])
        .arg("--target-dir")
        .arg(out)
        .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
        .status();
    assert!(status.is_ok_and(|status| status.success()), "cannot build libsidelane.so");
    out.join(target).join("release/libsidelane.so")
}
