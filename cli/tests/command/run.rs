use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;

use crate::sandbox::{Outcome, Sandbox};

fn loaded_libraries(sandbox: &Sandbox) -> String {
    Outcome::of(&mut sandbox.sidelane("run -- cat /proc/self/maps")).succeeded()
}

#[test]
fn the_library_is_found_beside_the_command_or_in_lib() {
    for folder in ["bin", "lib"] {
        let sandbox = Sandbox::with_layout("bin", folder);
        assert!(loaded_libraries(&sandbox).contains(&sandbox.path(&format!("{folder}/libsidelane.so"))));
    }
}

#[test]
fn the_library_loads_from_a_folder_with_a_space_in_its_name() {
    let sandbox = Sandbox::with_layout("my tools", "my tools");
    assert!(loaded_libraries(&sandbox).contains("my tools/libsidelane.so"));
}

#[test]
fn a_library_that_cannot_be_preloaded_stops_the_run() {
    Outcome::of(&mut Sandbox::with_layout("bin", "other").sidelane("run echo ran"))
        .failed(125, "cannot find libsidelane.so");
    Outcome::of(&mut Sandbox::with_layout("a:b", "a:b").sidelane("run echo ran")).failed(125, "a path with `:`");
}

#[test]
fn an_existing_preload_is_kept_and_nesting_adds_nothing() {
    let sandbox = Sandbox::new();
    let mut nested = sandbox.shell(r#"LD_PRELOAD=libm.so.6 "$0" run "$0" run printenv LD_PRELOAD"#);
    assert_eq!(Outcome::of(&mut nested).succeeded(), format!("libm.so.6:{}\n", sandbox.path("bin/libsidelane.so")));
}

#[test]
fn options_become_variables_with_absolute_paths() {
    let sandbox = Sandbox::new();
    sandbox.write("rules.conf", "use both client * *:*");
    let mut command = sandbox.sidelane("run --config rules.conf --lane shm --eager --report out.jsonl -- printenv");
    command
        .args(["SIDELANE_CONFIG", "SIDELANE_LANE", "SIDELANE_EAGER", "SIDELANE_REPORT"])
        .env("SIDELANE_LANE", "rdma");
    let expected = format!("{}\nshm\n1\n{}\n", sandbox.path("rules.conf"), sandbox.path("out.jsonl"));
    assert_eq!(Outcome::of(&mut command).succeeded(), expected);
}

#[test]
fn arguments_pass_through_untouched() {
    let arguments = [&b"--lane"[..], b"--", b"", b"a b", b"\xff", b"--help"].map(OsStr::from_bytes);
    let output = Sandbox::new().sidelane("run printf [%s]").args(arguments).output().unwrap();
    assert_eq!(output.stdout, b"[--lane][--][][a b][\xff][--help]");
}

#[test]
fn the_exit_status_and_a_fatal_signal_are_the_programs_own() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.sidelane("run sh -c").arg("exit 42").status().unwrap().code(), Some(42));
    assert_eq!(sandbox.sidelane("run sh -c").arg("kill -TERM $$").status().unwrap().signal(), Some(libc::SIGTERM));
}

#[test]
fn signal_dispositions_are_the_callers() {
    let sandbox = Sandbox::new();
    let ignored = |script: String| Outcome::of(&mut sandbox.shell(&script)).succeeded();
    for setup in ["", "trap '' PIPE HUP;"] {
        let direct = ignored(format!("{setup} grep SigIgn /proc/self/status"));
        assert_eq!(ignored(format!(r#"{setup} "$0" run grep SigIgn /proc/self/status"#)), direct);
    }
}

#[test]
fn a_closed_stdin_stays_closed() {
    assert_eq!(Outcome::of(&mut Sandbox::new().shell(r#""$0" run test -e /proc/self/fd/0 <&-"#)).code, Some(1));
}

#[test]
fn a_program_that_cannot_run_gives_the_shells_status() {
    let sandbox = Sandbox::new();
    sandbox.write("text", "");
    Outcome::of(&mut sandbox.sidelane("run no-such-program")).failed(127, "cannot run no-such-program");
    Outcome::of(&mut sandbox.sidelane("run ./text")).failed(126, "Permission denied");
}

#[test]
fn a_bad_configuration_stops_the_run_with_its_cause() {
    let sandbox = Sandbox::new();
    sandbox.write("bad.conf", "use both client * *:*\nuse both server * *:70000\n");
    let refusal = |options: &str| Outcome::of(&mut sandbox.sidelane(&format!("run {options} echo ran")));
    refusal("--config bad.conf").failed(125, "bad.conf:2:21: port `70000` is above 65535");
    refusal("--config absent.conf").failed(125, "absent.conf: cannot read the rule file");
    refusal("--report absent/out.jsonl").failed(125, "cannot write the report");
    Outcome::of(sandbox.sidelane("run echo ran").env("SIDELANE_SPIN", "50")).failed(125, "SIDELANE_SPIN: `50`");
}

#[test]
fn rules_on_a_pipe_are_refused_since_the_program_could_not_read_them_again() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.shell(r#"echo 'use sdp client * *:*' | "$0" run --config /dev/stdin echo ran"#);
    Outcome::of(&mut command).failed(125, "not a regular file");
}
