//! Checks the route to another host, and tests a lane to it.

use std::env;
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::fd::AsRawFd;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Deserialize;
use sidelane_core::config::{Config, LaneChoice, Settings};
use sidelane_core::observe::Counts;
use sidelane_core::observe::text::Printable;
use sidelane_core::rules::{Hosts, Role, Subnet, Verdict};
use sidelane_core::sys::fd::Fd;
use sidelane_core::sys::net;
use sidelane_core::transport::{Rdma, Refusal, TcpPath, Transport};
use sidelane_core::wire::Reason;

use super::{Args, Findings, devices, host};
use crate::reasons::{self, Cure};

const PATIENCE: Duration = Duration::from_secs(30);

/// The part of ttcp's result that shows which way the bytes went.
#[derive(Deserialize)]
struct Trial {
    lane: String,
    device: Option<String>,
    reason: Option<String>,
    detail: Option<String>,
    sent: Counts,
    kernel_tcp: Option<KernelCount>,
}

#[derive(Deserialize)]
struct KernelCount {
    sent: u64,
}

pub fn check(findings: &mut Findings, args: &Args, host: &str, config: Config) -> Result<()> {
    let peers: Vec<_> = match (host.trim_matches(['[', ']']), args.port).to_socket_addrs() {
        Ok(peers) => peers.collect(),
        Err(error) => {
            findings.fault(
                "path",
                format_args!("cannot resolve {host}: {error}"),
                Cure::free("Check the name, or give an address."),
            );
            return Ok(());
        }
    };
    let config = config.for_program(b"sidelane");
    let mut has_path = false;
    for &peer in &peers {
        has_path |= check_path(findings, peer, &config);
    }
    let settings = &config.settings;
    let is_by_shm = settings.lane != LaneChoice::Rdma && peers.iter().all(|&peer| net::is_local(peer));
    if !has_path {
        return Ok(());
    } else if settings.rdma_networks.is_empty() || is_by_shm {
        return prove(findings, args, host, None);
    }
    let addresses = Rdma::addresses_in_networks(settings);
    for &subnet in settings.rdma_networks.subnets() {
        if addresses.iter().any(|&ip| subnet.contains(ip)) {
            prove(findings, args, host, Some(subnet))?;
        } else {
            let text = format!("no RDMA device has an address in {}", Hosts::Subnet(subnet));
            findings.note("lane", text, Cure::free("Give the device's interface one, or take the subnet out."));
        }
    }
    if addresses.is_empty() { prove(findings, args, host, None) } else { Ok(()) }
}

/// Returns whether a lane could reach `peer`. It sends nothing.
fn check_path(findings: &mut Findings, peer: SocketAddr, config: &Config) -> bool {
    let Some(source) = net::source_address(peer).map(|source| source.ip()) else {
        findings.fault(
            "path",
            format_args!("no route to {}", peer.ip()),
            Cure::free("Add a route, or use another of its addresses."),
        );
        return false;
    };
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let interface = interfaces.iter().find(|interface| interface.ip() == source).map_or("?", |found| &found.name);
    let lane = match (config.verdict(Role::Client, peer), config.settings.lane) {
        (None, _) => Err(Reason::NoRule.into()),
        (Some(Verdict::Tcp), _) => Err(Reason::Rule.into()),
        _ if host::is_drained(&config.settings) => Err(Reason::Drained.into()),
        (_, LaneChoice::Auto | LaneChoice::Shm) if net::is_local(peer) => Ok("shm".to_owned()),
        (_, LaneChoice::Shm) => Err(Reason::RemotePeer.into()),
        _ if !Rdma::addresses_in_networks(&config.settings).is_empty() => {
            Ok(format!("rdma in {}", config.settings.rdma_networks))
        }
        _ => check_rdma(peer).map(|()| {
            format!("rdma by {}", devices::transport(interface, &devices::ports()).as_deref().unwrap_or("rdma_cm"))
        }),
    };
    let path = format!("{source} on {interface} to {}", peer.ip());
    match &lane {
        Ok(lane) => findings.ok("path", format_args!("{path}: {lane}")),
        Err(Refusal { reason, detail }) => {
            findings.fault_by_reason("path", format_args!("{path}: tcp{}", because(detail)), reason.name())
        }
    }
    lane.is_ok()
}

fn because(detail: &Option<String>) -> String {
    detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default()
}

/// Connects a UDP socket, which finds the route and sends nothing. Only the ttcp run finds a TCP-only IPsec policy.
fn check_rdma(peer: SocketAddr) -> Result<(), Refusal> {
    let any = if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    let probe =
        UdpSocket::bind(any).and_then(|probe| probe.connect(peer).map(|()| probe)).or(Err(Reason::NoRdmaRoute))?;
    Rdma::check_path(&TcpPath::of(Fd(probe.as_raw_fd()), peer, Role::Client).or(Err(Reason::NoRdmaRoute))?)?;
    Ok(Rdma.could_reach(peer, &Settings::default())?)
}

/// With a `network`, the lane may take only that one of `rdma-networks`.
fn prove(findings: &mut Findings, args: &Args, name: &str, network: Option<Subnet>) -> Result<()> {
    let port = args.port;
    let network = network.map(|subnet| Hosts::Subnet(subnet).to_string());
    let (keep, cost) = match network {
        Some(_) => (" --keep", "The port is open until that is ended."),
        None => ("", "The port is open until one connection has ended."),
    };
    let start_receiver = format!("Run `sidelane ttcp -r -s -p {port}{keep}` on {name}, and let that TCP port through.");
    let start_receiver = Cure { cure: &start_receiver, cost };
    let host = &network.as_ref().map_or(name.to_owned(), |network| format!("{name} in {network}"));
    let Some(output) = transmit(args, name, network)? else {
        findings.fault("lane", format_args!("no result from {host} port {port} in {PATIENCE:?}"), start_receiver);
        return Ok(());
    };
    let complaint = String::from_utf8_lossy(&output.stderr);
    let complaint = complaint.lines().last().unwrap_or_default();
    match serde_json::from_slice::<Trial>(&output.stdout) {
        Ok(Trial { lane, device, reason: None, sent, kernel_tcp, .. }) if lane != "tcp" => {
            let device = device.map(|device| format!(" by {}", Printable(device))).unwrap_or_default();
            let witness = kernel_tcp.map(|kernel| format!("; the kernel counts {} on TCP", kernel.sent));
            let carried = sent.bcopy + sent.zcopy;
            findings.ok(
                "lane",
                format_args!("{lane} carried {carried} bytes to {host}{device}{}", witness.unwrap_or_default()),
            );
        }
        Ok(Trial { reason, detail, .. }) => {
            let reason = reason.as_deref().unwrap_or(reasons::UNTRACKED);
            findings.fault_by_reason(
                "lane",
                format_args!("the bytes went to {host} by TCP{}", because(&detail)),
                reason,
            );
        }
        Err(_) if complaint.contains("Connection refused") => {
            findings.note(
                "lane",
                format_args!("not tried, since nothing listens on {host} port {port}"),
                start_receiver,
            );
        }
        Err(_) => findings.fault("lane", complaint.trim().trim_start_matches("sidelane: "), start_receiver),
    }
    Ok(())
}

/// Runs `sidelane ttcp -t`, and gives `None` if it takes too long.
fn transmit(args: &Args, host: &str, network: Option<String>) -> Result<Option<Output>> {
    let mut ttcp = Command::new(env::current_exe()?)
        .args([
            "ttcp",
            "-t",
            "-s",
            "--eager",
            "--json",
            "-l",
            "16k",
            "-n",
            "64",
            "-p",
            &args.port.to_string(),
            "--",
            host,
        ])
        .envs(args.lane_options.variables()?.changes())
        .envs(network.map(|network| ("SIDELANE_RDMA_NETWORKS", network)))
        // Wait longer for the lane, so that a slow peer is not reported as a failure.
        .env("SIDELANE_EAGER_WAIT", "1s")
        // And longer for it to read the last bytes, which would otherwise go by TCP.
        .env("SIDELANE_STALL_TIME", "20s")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let deadline = Instant::now() + PATIENCE;
    while ttcp.try_wait()?.is_none() {
        if Instant::now() > deadline {
            ttcp.kill()?;
            ttcp.wait()?;
            return Ok(None);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(Some(ttcp.wait_with_output()?))
}
