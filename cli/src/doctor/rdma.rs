//! The checks of this host's RDMA libraries, devices and addresses.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use if_addrs::Interface;
use sidelane_core::config::{LaneChoice, Settings};
use sidelane_core::device::verbs;
use sidelane_core::rules::Hosts;
use sidelane_core::transport::{Rdma, Transport};
use sidelane_core::wire::Reason;

use super::devices::{self, Port};
use super::{Findings, Grade, loopback};
use crate::reasons::{self, Cure};

const LOAD_DRIVER: Cure = Cure {
    cure: "Load the adapter's driver and `rdma_ucm`, and give the user or the container access to /dev/infiniband and /sys.",
    cost: "Whoever has that access can send by RDMA past the firewall.",
};
const INSTALL_PROVIDER: Cure = Cure {
    cure: "Install the device's provider, and mend what is shown above. On Debian: `apt install ibverbs-providers`.",
    cost: "About 1 MB of disk.",
};
const GIVE_ADDRESS: Cure = Cure {
    cure: "Give the device's interface an IP address, in this network namespace. On InfiniBand, load `ib_ipoib` first.",
    cost: "Peers must connect to that address.",
};
const NAME_OWN_NETWORK: Cure = Cure {
    cure: "Give a device's interface an address there, or correct `rdma-networks`.",
    cost: "Payload crosses each named network in clear.",
};
const DO_WITHOUT: Cure = Cure {
    cure: "The device lacks what a lane needs, as one with no reliable connections does. Use `--lane auto`.",
    cost: "Connections to other hosts stay on TCP.",
};

/// Returns whether the host has a device.
pub fn check(findings: &mut Findings, settings: &Settings) -> Result<bool> {
    let ports = devices::ports();
    let is_required = settings.lane == LaneChoice::Rdma;
    let faults = findings.faults;
    check_libraries(findings, &ports, is_required);
    check_ports(findings, &ports);
    let interfaces = if_addrs::get_if_addrs().context("cannot list this host's addresses")?;
    let lanes = interfaces.iter().filter(|interface| check_address(findings, interface, &ports, settings)).count();
    for &subnet in settings.rdma_networks.subnets() {
        let is_on_device = |ip| Rdma.could_reach(SocketAddr::new(ip, 1), &Settings::default()).is_ok();
        match interfaces.iter().map(Interface::ip).find(|&ip| subnet.contains(ip) && is_on_device(ip)) {
            Some(ip) => findings.ok("network", format_args!("{} has this host's {ip}", Hosts::Subnet(subnet))),
            None => {
                let text = format!("no RDMA device has an address in {}", Hosts::Subnet(subnet));
                findings.add(Grade::Note, "network", text, NAME_OWN_NETWORK);
            }
        }
    }
    if lanes == 0 && !ports.is_empty() {
        check_device_files(findings);
        let has_address = interfaces.iter().any(|interface| devices::transport(&interface.name, &ports).is_some());
        let cure = match verbs::provided_devices() {
            0 => INSTALL_PROVIDER,
            _ if !has_address => GIVE_ADDRESS,
            _ => DO_WITHOUT,
        };
        if findings.faults == faults {
            findings.add(Grade::fault_if(is_required), "device", "no device gives a lane at any address", cure);
        }
    }
    Ok(!ports.is_empty())
}

fn check_libraries(findings: &mut Findings, ports: &[Port], is_required: bool) {
    let grade = Grade::fault_if(is_required || !ports.is_empty());
    let comfort = if grade == Grade::Note { " The shm lane needs none." } else { "" };
    if verbs::load() {
        findings.ok("verbs", "libibverbs and librdmacm load");
    } else {
        let advice = reasons::advice(Reason::NoRdmaLibrary.name());
        findings.add(grade, "verbs", format_args!("{}{comfort}", advice.cause), advice.cure);
    }
    if ports.is_empty() || !verbs::has_devices() {
        findings.add(
            grade,
            "device",
            format_args!("The host has no RDMA device that programs can use.{comfort}"),
            LOAD_DRIVER,
        );
    }
}

fn check_ports(findings: &mut Findings, ports: &[Port]) {
    let grade = Grade::fault_if(ports.iter().all(|port| port.state != "ACTIVE"));
    for Port { device, number, state, rate, kind, link_layer, .. } in ports {
        let text = format!("{device} port {number}: {kind}, link layer {link_layer}, {state}, {rate}");
        match state.as_str() {
            "ACTIVE" => findings.ok("device", text),
            "INIT" => {
                let cure = "Start a subnet manager, such as opensm, on the fabric.";
                findings.add(grade, "device", text, Cure { cure, cost: "One host must keep it running." });
            }
            _ => findings.add(
                grade,
                "device",
                text,
                Cure::free("Check the cable, and bring the interface up with `ip link set`."),
            ),
        }
    }
}

fn check_device_files(findings: &mut Findings) {
    let files = devices::device_files();
    if files.len() < 2 {
        findings.fault("device", "/dev/infiniband lacks rdma_cm, or any uverbs file", LOAD_DRIVER);
    }
    for file in files {
        if let Err(error) = fs::File::options().read(true).write(true).open(&file) {
            findings.fault("device", format_args!("cannot open {}: {error}", file.display()), LOAD_DRIVER);
        }
    }
}

/// Runs the library's own checks on the address. Returns whether rdma_cm finds a device for the address.
fn check_address(findings: &mut Findings, interface: &Interface, ports: &[Port], settings: &Settings) -> bool {
    let ip = interface.ip();
    let name = &interface.name;
    let transport = devices::transport(name, ports);
    if Rdma.could_reach(SocketAddr::new(ip, 1), &Settings::default()).is_err() {
        match transport.filter(|_| !ip.is_loopback()) {
            Some(transport) => {
                findings.ok("address", format_args!("{ip} on {name}: shm only, since {transport} gives it no lane"))
            }
            None => findings.ok("address", format_args!("{ip} on {name}: shm only, since no RDMA device has it")),
        }
        return false;
    }
    let text = format!("{ip} on {name}: shm, and rdma by {}", transport.as_deref().unwrap_or("rdma_cm"));
    // The address is the device's own, so the route to it can only be missing if the link is down.
    let as_link_down = |reason| if reason == Reason::NoRdmaRoute { Reason::LinkDown } else { reason };
    match loopback::prove(ip, settings).map_err(as_link_down) {
        Ok(()) => findings.ok("address", format_args!("{text}; a loop-back lane carried {} bytes", loopback::BYTES)),
        Err(reason @ (Reason::NoResources | Reason::LinkDown)) => {
            findings.fault_by_reason("address", format_args!("{text}, but a loop-back lane fails"), reason.name())
        }
        Err(_) => findings.fault("address", format_args!("{text}, but the device refuses a lane"), DO_WITHOUT),
    }
    true
}
