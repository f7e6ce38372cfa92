//! RDMA devices and their ports, as sysfs shows them.

use std::fs;
use std::path::{Path, PathBuf};

use sidelane_core::device::verbs;

pub struct Port {
    pub device: String,
    pub number: String,
    /// ACTIVE, DOWN, INIT and so on.
    pub state: String,
    pub rate: String,
    /// InfiniBand, RoCE or iWARP.
    pub kind: &'static str,
    pub link_layer: String,
    /// The network interfaces whose addresses it serves. IPoIB's are not among them.
    interfaces: Vec<String>,
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub fn ports() -> Vec<Port> {
    let of_device =
        |device: PathBuf| entries(device.join("ports")).into_iter().map(move |port| Port::read(&device, &port));
    entries(verbs::sysfs().join("class/infiniband")).into_iter().flat_map(of_device).collect()
}

/// The files by which a process reaches devices. A container sees all devices in sysfs, and has files for only some.
pub fn device_files() -> Vec<PathBuf> {
    let is_needed = |path: &PathBuf| name(path).starts_with("uverbs") || name(path) == "rdma_cm";
    entries("/dev/infiniband").into_iter().filter(is_needed).collect()
}

impl Port {
    fn read(device: &Path, port: &Path) -> Self {
        let link_layer = read(port.join("link_layer"));
        let kind = match link_layer.as_str() {
            _ if read(device.join("node_type")).ends_with("RNIC") => "iWARP",
            "Ethernet" => "RoCE",
            _ => "InfiniBand",
        };
        let mut interfaces: Vec<_> = entries(port.join("gid_attrs/ndevs")).into_iter().map(read).collect();
        if kind == "iWARP" {
            interfaces.extend(entries(device.join("device/net")).iter().map(|path| name(path)));
        }
        let state = read(port.join("state")).rsplit(' ').next().unwrap_or_default().to_owned();
        Self {
            device: name(device),
            number: name(port),
            state,
            rate: read(port.join("rate")),
            kind,
            link_layer,
            interfaces,
        }
    }
}

/// How RDMA would use an interface's addresses, as "IPoIB" or "RoCE on mlx5_0".
pub fn transport(interface: &str, ports: &[Port]) -> Option<String> {
    if read(format!("/sys/class/net/{interface}/type")) == libc::ARPHRD_INFINIBAND.to_string() {
        return Some("IPoIB".to_owned());
    }
    let port = ports.iter().find(|port| port.interfaces.iter().any(|name| name == interface))?;
    Some(format!("{} on {}", port.kind, port.device))
}
