//! The checks of this host.

use std::net::SocketAddr;
use std::{fs, io};

use anyhow::{Context, Result};
use if_addrs::Interface;
use indicatif::HumanBytes;
use rustix::process::{Resource, getrlimit};
use sidelane_core::config::{Config, LaneChoice, Settings};
use sidelane_core::device::verbs;
use sidelane_core::sys::fd;
use sidelane_core::sys::fd::Fd;
use sidelane_core::transport::{Rdma, Transport};
use sidelane_core::wire::Reason;

use super::Findings;
use super::devices::{self, Port};
use crate::options::LaneOptions;
use crate::{library, reasons};

/// Gives the configuration, unless it has a mistake.
pub fn check(findings: &mut Findings, options: &LaneOptions) -> Result<Option<Config>> {
    match library::folder() {
        Ok(folder) => findings.ok("library", folder.join(library::NAME).display()),
        Err(error) => findings.fault("library", format_args!("{error:#}"), "Install Sidelane again."),
    }
    let config = check_rules(findings, options)?;
    let settings = config.as_ref().map(|config| config.settings).unwrap_or_default();
    let ports = devices::ports();
    check_rdma(findings, &ports, settings.lane == LaneChoice::Rdma);
    for interface in if_addrs::get_if_addrs().context("cannot list this host's addresses")? {
        check_address(findings, &interface, &ports);
    }
    check_locked_memory(findings, &settings, !ports.is_empty());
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
            _ if *kind == "iWARP" => "The rdma lane does not run on iWARP. Switch the adapter to RoCE if it has both.",
            "ACTIVE" => {
                findings.ok("device", text);
                continue;
            }
            "INIT" => "Start a subnet manager, such as opensm, on the fabric.",
            _ => "Check the cable, and bring the interface up with `ip link set`.",
        };
        if is_any_active { findings.note("device", text, cure) } else { findings.fault("device", text, cure) }
    }
    for file in devices::device_files().filter(|_| !ports.is_empty()) {
        if let Err(error) = fs::File::options().read(true).write(true).open(&file) {
            let cure = reasons::advice(Reason::NoRdmaDevice.name()).cure;
            findings.fault("device", format_args!("cannot open {}: {error}", file.display()), cure);
        }
    }
}

/// The verdict is the library's own: it binds the address with rdma_cm.
fn check_address(findings: &mut Findings, interface: &Interface, ports: &[Port]) {
    let (ip, name) = (interface.ip(), &interface.name);
    match (devices::transport(name, ports), Rdma.could_reach(SocketAddr::new(ip, 1))) {
        (transport, Ok(())) => {
            findings.ok(
                "address",
                format_args!("{ip} on {name}: shm, and rdma by {}", transport.as_deref().unwrap_or("rdma_cm")),
            );
        }
        (Some(transport), Err(_)) if !ip.is_loopback() => findings.note(
            "address",
            format_args!("{ip} on {name}: shm only, since rdma_cm finds no device for a lane by {transport}"),
            "Mend what is shown above, and install the device's provider. On Debian: `apt install ibverbs-providers`.",
        ),
        _ => findings.ok("address", format_args!("{ip} on {name}: shm only, since no RDMA device has it")),
    }
}

fn check_locked_memory(findings: &mut Findings, settings: &Settings, has_devices: bool) {
    const CURE: &str =
        "Raise `ulimit -l`: `memlock unlimited` in /etc/security/limits.conf, or systemd's `LimitMEMLOCK=infinity`.";
    const FEW_LANES: u64 = 64;
    const SMALLEST_RING: u64 = 16 << 10;
    let limit = getrlimit(Resource::Memlock).current;
    let budget = match (settings.locked_memory, limit) {
        (None, None) => return findings.ok("memlock", "unlimited"),
        (None, Some(limit)) => limit / 2,
        (Some(setting), limit) => limit.unwrap_or(u64::MAX).min(setting as u64),
    };
    // A lane pins a ring for each direction, and a page of counters. It shrinks the rings if it must.
    let lanes_with = |ring_size: u64| budget / (2 * ring_size + 4096);
    let lanes = lanes_with(settings.ring_size as u64);
    let text = format!("a process may pin {}, enough for about {lanes} full-size rdma lanes", HumanBytes(budget));
    let cure =
        if settings.locked_memory == Some(budget as usize) { "Raise the `locked-memory` setting." } else { CURE };
    match lanes {
        0 if has_devices && lanes_with(SMALLEST_RING) == 0 => findings.fault("memlock", text, cure),
        0..FEW_LANES => findings.note("memlock", text, cure),
        _ => findings.ok("memlock", text),
    }
}

fn check_userfaultfd(findings: &mut Findings) {
    const USER_MODE_ONLY: libc::c_int = 1;
    // SAFETY: no pointers.
    match unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | USER_MODE_ONLY) } {
        -1 => findings.note(
            "userfaultfd",
            format_args!("{}, so zero copy registers its buffer on every call", io::Error::last_os_error()),
            "Use Linux 5.11 or later with CONFIG_USERFAULTFD, and allow the call in the container's seccomp profile.",
        ),
        descriptor => {
            let _ = fd::close(Fd(descriptor as i32));
            findings.ok("userfaultfd", "available, so zero copy can keep its registrations");
        }
    }
}
