//! The checks of this host.

use std::io;

use anyhow::Result;
use indicatif::HumanBytes;
use sidelane_core::config::{Config, LaneChoice, Settings};
use sidelane_core::device::verbs;
use sidelane_core::lane::rdma::Allowance;
use sidelane_core::sys::{drain_mark, net};
use sidelane_core::wire::Reason;

use super::{Findings, rdma};
use crate::options::{self, LaneOptions};
use crate::reasons::Cure;
use crate::{library, reasons};

/// Returns the configuration, or `None` if it has a mistake.
pub fn check(findings: &mut Findings, options: &LaneOptions) -> Result<Option<Config>> {
    match library::folder() {
        Ok(folder) => findings.ok("library", folder.join(library::NAME).display()),
        Err(error) => findings.fault("library", format_args!("{error:#}"), Cure::free("Install Sidelane again.")),
    }
    let config = check_rules(findings, options)?;
    let settings = config.as_ref().map(|config| config.settings.clone()).unwrap_or_default();
    if is_drained(&settings) {
        let advice = reasons::advice(Reason::Drained.name());
        findings.note(
            "lanes",
            "programs that start from here are drained, by `lane off` or as their parent is",
            advice.cure,
        );
    }
    let has_devices = rdma::check(findings, &settings)?;
    check_locked_memory(findings, &settings, has_devices);
    check_kernel(findings);
    check_userfaultfd(findings);
    Ok(config)
}

pub fn is_drained(settings: &Settings) -> bool {
    settings.lane == LaneChoice::Off || drain_mark::is_on(drain_mark::OWN) == Ok(true)
}

fn check_rules(findings: &mut Findings, options: &LaneOptions) -> Result<Option<Config>> {
    for misspelling in options::misspellings() {
        findings.note(
            "variables",
            &misspelling,
            Cure::free(&format!("Rename it to {}, or unset it.", misspelling.meant)),
        );
    }
    let environment = options.variables()?;
    let config = Config::from_variables(&|name| environment.get(name));
    match config.as_ref().map(|config| (options::lack_of_lanes(config), config.file(), config.rules().len())) {
        Ok((Some(complaint), ..)) => findings.note("rules", complaint, reasons::advice(Reason::NoRule.name()).cure),
        Ok((_, Some(file), count)) => findings.ok("rules", format_args!("{count} in {}", file.display())),
        Ok((_, None, _)) => findings.ok("rules", "no file, so every connection may get a lane"),
        Err(error) => {
            error.problems().iter().for_each(|problem| findings.fault("rules", problem, Cure::free(problem.fix())))
        }
    }
    Ok(config.ok())
}

fn check_locked_memory(findings: &mut Findings, settings: &Settings, has_devices: bool) {
    const CURE: &str =
        "Raise `ulimit -l`: `memlock unlimited` in /etc/security/limits.conf, or systemd's `LimitMEMLOCK=infinity`.";
    const FEW_LANES: usize = 64;
    const PLENTY: usize = 1 << 40;
    let own = Allowance::new(settings.locked_memory);
    let kernels = Allowance::new(None);
    let allowance = if own.bytes <= kernels.bytes { own } else { kernels };
    if allowance.bytes >= PLENTY {
        return findings.ok("memlock", "unlimited");
    }
    let (full, all) = allowance.lanes(settings.ring_size);
    let text = format!(
        "a process may pin {}, enough for {all} rdma lanes, {full} of them with full rings",
        HumanBytes(allowance.bytes as u64)
    );
    let cure = if allowance.counts_queues { CURE } else { "Raise the `locked-memory` setting." };
    let cure = Cure { cure, cost: "Each rdma lane pins two rings, which cannot be swapped out." };
    match (full, all) {
        (_, 0) if has_devices => findings.fault("memlock", text, cure),
        (0..FEW_LANES, _) => findings.note("memlock", text, cure),
        _ => findings.ok("memlock", text),
    }
}

/// Before a switch, the library compares its count of sent bytes with the kernel's.
fn check_kernel(findings: &mut Findings) {
    if !net::counts_sent_bytes() {
        let text =
            "TCP_INFO gives no count of sent bytes, so a connection that has sent any stays on TCP, as `untracked-io`";
        findings.note("kernel", text, Cure { cure: "Use Linux 4.19 or later.", cost: "A reboot." });
    }
}

fn check_userfaultfd(findings: &mut Findings) {
    match verbs::monitor::check_kernel() {
        Ok(()) => findings.ok("userfaultfd", "available, so zero copy can keep its registrations"),
        Err(error) => findings.note(
            "userfaultfd",
            format_args!("{}, so zero copy registers its buffer on every call", io::Error::from_raw_os_error(error.0)),
            Cure {
                cure: "Use Linux 5.11 or later with CONFIG_USERFAULTFD, or 6.12 on AArch64, and no seccomp filter.",
                cost: "A reboot, or the filter's protection.",
            },
        ),
    }
}
