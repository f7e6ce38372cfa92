//! The checks of this host.

use std::net::SocketAddr;
use std::{fs, io};

use anyhow::{Context, Result};
use if_addrs::Interface;
use indicatif::HumanBytes;
use sidelane_core::config::{Config, LaneChoice, Settings};
use sidelane_core::device::verbs;
use sidelane_core::lane::rdma::Allowance;
use sidelane_core::sys::net;
use sidelane_core::transport::{Rdma, Transport};
use sidelane_core::wire::Reason;

use super::devices::{self, Port};
use super::{Findings, loopback};
use crate::options::LaneOptions;
use crate::{library, reasons};

/// Gives the configuration, unless it has a mistake.
pub fn check(findings: &mut Findings, options: &LaneOptions) -> Result<Option<Config>> {
    match library::folder() {
        Ok(folder) => findings.ok("library", folder.join(library::NAME).display()),
        Err(error) => findings.fault("library", format_args!("{error:#}"), "Install Sidelane again."),
    }
    let config = check_rules(findings, options)?;
    let settings = config.as_ref().map(|config| config.settings.clone()).unwrap_or_default();
    let ports = devices::ports();
    check_rdma(findings, &ports, settings.lane == LaneChoice::Rdma);
    let mut has_lane = false;
    for interface in if_addrs::get_if_addrs().context("cannot list this host's addresses")? {
        has_lane |= check_address(findings, &interface, &ports, &settings);
    }
    if !has_lane {
        check_device_files(findings, &ports);
    }
    check_locked_memory(findings, &settings, !ports.is_empty());
    check_kernel(findings);
    check_userfaultfd(findings);
    Ok(config)
}

fn check_rules(findings: &mut Findings, options: &LaneOptions) -> Result<Option<Config>> {
    let environment = options.variables()?;
    let config = Config::from_variables(&|name| environment.get(name));
    match config.as_ref().map(|config| (config.file(), config.rules().len())) {
        Ok((Some(file), 0)) => findings.note(
            "rules",
            format_args!("{} has no rule, so every connection stays on TCP", file.display()),
            reasons::advice(Reason::NoRule.name()).cure,
        ),
        Ok((Some(file), count)) => findings.ok("rules", format_args!("{count} in {}", file.display())),
        Ok((None, _)) => findings.ok("rules", "no file, so every connection may get a lane"),
        Err(error) => error.problems().iter().for_each(|problem| findings.fault("rules", problem, problem.fix())),
    }
    Ok(config.ok())
}

fn check_rdma(findings: &mut Findings, ports: &[Port], is_required: bool) {
    let lack = |findings: &mut Findings, subject, reason: Reason, is_fault| {
        let advice = reasons::advice(reason.name());
        match is_fault {
            true => findings.fault(subject, advice.cause, advice.cure),
            false => findings.note(subject, format_args!("{} The shm lane needs none.", advice.cause), advice.cure),
        }
    };
    match verbs::load() {
        true => findings.ok("verbs", "libibverbs and librdmacm load"),
        false => lack(findings, "verbs", Reason::NoRdmaLibrary, is_required || !ports.is_empty()),
    }
    if ports.is_empty() || !verbs::has_devices() {
        lack(findings, "device", Reason::NoRdmaDevice, is_required || !ports.is_empty());
    }
    let is_any_active = ports.iter().any(|port| port.state == "ACTIVE");
    for Port { device, number, state, rate, kind, link_layer, .. } in ports {
        let text = format!("{device} port {number}: {kind}, link layer {link_layer}, {state}, {rate}");
        let cure = match state.as_str() {
            "ACTIVE" => {
                findings.ok("device", text);
                continue;
            }
            "INIT" => "Start a subnet manager, such as opensm, on the fabric.",
            _ => "Check the cable, and bring the interface up with `ip link set`.",
        };
        if is_any_active { findings.note("device", text, cure) } else { findings.fault("device", text, cure) }
    }
}

/// Finds the cause, where devices give no lane.
fn check_device_files(findings: &mut Findings, ports: &[Port]) {
    let (files, cure) = (devices::device_files(), reasons::advice(Reason::NoRdmaDevice.name()).cure);
    if ports.is_empty() {
        return;
    } else if files.len() < 2 {
        findings.fault("device", "/dev/infiniband lacks rdma_cm, or any uverbs file", cure);
    }
    for file in files {
        if let Err(error) = fs::File::options().read(true).write(true).open(&file) {
            findings.fault("device", format_args!("cannot open {}: {error}", file.display()), cure);
        }
    }
}

/// The verdict is the library's own. Returns whether rdma_cm finds a device for the address.
fn check_address(findings: &mut Findings, interface: &Interface, ports: &[Port], settings: &Settings) -> bool {
    let (ip, name) = (interface.ip(), &interface.name);
    let reach = Rdma.could_reach(SocketAddr::new(ip, 1));
    match (devices::transport(name, ports), reach) {
        (transport, Ok(())) => {
            let text = format!("{ip} on {name}: shm, and rdma by {}", transport.as_deref().unwrap_or("rdma_cm"));
            match loopback::prove(ip, settings) {
                Ok(()) => {
                    findings.ok("address", format_args!("{text}; a loop-back lane carried {} bytes", loopback::BYTES))
                }
                Err(reason) => findings.fault_by_reason(
                    "address",
                    format_args!("{text}, but a loop-back lane fails"),
                    reason.name(),
                ),
            }
        }
        (Some(transport), Err(_)) if !ip.is_loopback() => findings.note(
            "address",
            format_args!("{ip} on {name}: shm only, since rdma_cm finds no device for a lane by {transport}"),
            "Mend what is shown above, and install the device's provider. On Debian: `apt install ibverbs-providers`.",
        ),
        _ => findings.ok("address", format_args!("{ip} on {name}: shm only, since no RDMA device has it")),
    }
    reach.is_ok()
}

fn check_locked_memory(findings: &mut Findings, settings: &Settings, has_devices: bool) {
    const CURE: &str =
        "Raise `ulimit -l`: `memlock unlimited` in /etc/security/limits.conf, or systemd's `LimitMEMLOCK=infinity`.";
    const FEW_LANES: usize = 64;
    const PLENTY: usize = 1 << 40;
    let (own, kernels) = (Allowance::new(settings.locked_memory), Allowance::new(None));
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
        findings.note("kernel", text, "Use Linux 4.19 or later, or --eager.");
    }
}

fn check_userfaultfd(findings: &mut Findings) {
    match verbs::monitor::check_kernel() {
        Ok(()) => findings.ok("userfaultfd", "available, so zero copy can keep its registrations"),
        Err(error) => findings.note(
            "userfaultfd",
            format_args!("{}, so zero copy registers its buffer on every call", io::Error::from_raw_os_error(error.0)),
            "Use Linux 5.11 or later with CONFIG_USERFAULTFD, or 6.12 on AArch64, and no seccomp filter.",
        ),
    }
}
