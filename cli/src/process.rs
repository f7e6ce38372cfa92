//! Another process, as /proc shows it, and the way to its library's background thread.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io, thread};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use sidelane_core::wire::inspect::NAME_PREFIX;

use crate::library;

/// How long a background thread may take to answer. That of a stopped process never does.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Process {
    pub pid: i32,
    /// The inodes of its sockets.
    pub sockets: BTreeSet<u64>,
    /// Names its network namespace.
    pub network: PathBuf,
}

/// The sockets of one network namespace, by inode.
pub struct Network {
    pub connections: HashMap<u64, TcpSocket>,
    pub listening_ports: BTreeSet<u16>,
    /// The abstract names at which background threads listen.
    threads: HashMap<u64, String>,
}

pub struct TcpSocket {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub unsent: u64,
    pub unread: u64,
    state: u8,
}

pub fn all_pids() -> io::Result<Vec<i32>> {
    Ok(fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

impl Process {
    /// Fails unless the kernel lets this user look into the process.
    pub fn open(pid: i32) -> io::Result<Self> {
        let inode = |link: PathBuf| link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok();
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
        let sockets = descriptors.filter_map(|entry| inode(fs::read_link(entry.path()).ok()?)).collect();
        Ok(Self { pid, sockets, network: fs::read_link(format!("/proc/{pid}/ns/net"))? })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    /// The file is empty if the process has gone.
    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_default()
    }

    /// The last part of its first argument, which is what rules match.
    pub fn program(&self) -> Vec<u8> {
        let arguments = self.read("cmdline");
        let first = arguments.split(|&byte| byte == 0).next().unwrap_or_default();
        first.rsplit(|&byte| byte == b'/').next().unwrap_or_default().to_vec()
    }

    pub fn variables(&self) -> HashMap<OsString, OsString> {
        let split = |entry: &[u8]| {
            let at = entry.iter().position(|&byte| byte == b'=')?;
            Some((OsStr::from_bytes(&entry[..at]).to_owned(), OsStr::from_bytes(&entry[at + 1..]).to_owned()))
        };
        self.read("environ").split(|&byte| byte == 0).filter_map(split).collect()
    }

    pub fn has_library(&self) -> bool {
        String::from_utf8_lossy(&self.read("maps")).contains(library::NAME)
    }

    pub fn read_network(&self) -> Network {
        const CLOSED: u8 = 7;
        const LISTENING: u8 = 10;
        let text = |name| String::from_utf8_lossy(&self.read(name)).into_owned();
        let tcp = text("net/tcp") + &text("net/tcp6");
        let (listeners, connections): (HashMap<_, _>, _) = (tcp.lines().filter_map(parse_tcp))
            .filter(|(_, socket)| socket.state != CLOSED)
            .partition(|(_, socket)| socket.state == LISTENING);
        let listening_ports = listeners.values().map(|socket| socket.local.port()).collect();
        Network { connections, listening_ports, threads: text("net/unix").lines().filter_map(parse_thread).collect() }
    }

    /// Connects to its background thread, if it has one.
    pub fn call(&self, network: &Network) -> io::Result<Option<UnixStream>> {
        let Some(name) = self.sockets.iter().find_map(|inode| network.threads.get(inode)) else { return Ok(None) };
        let socket = self.socket_in_network()?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        if net::sockopt::socket_peercred(&socket)?.pid.as_raw_nonzero().get() != self.pid {
            return Err(io::Error::other("another process answered"));
        }
        let stream = UnixStream::from(socket);
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Some(stream))
    }

    /// An abstract name exists in one network namespace only. A socket keeps the namespace that it was made in.
    fn socket_in_network(&self) -> io::Result<OwnedFd> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let make = || Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?);
        if fs::read_link("/proc/self/ns/net")? == self.network {
            return make();
        }
        let namespace = fs::File::open(self.path("ns/net"))?;
        let visit = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            make()
        };
        thread::scope(|scope| scope.spawn(visit).join().expect("the thread only makes system calls"))
    }
}

/// A line of /proc/net/tcp or tcp6.
fn parse_tcp(line: &str) -> Option<(u64, TcpSocket)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, peer, state, queues, _, _, _, _, inode, ..] = fields[..] else { return None };
    let (unsent, unread) = queues.split_once(':')?;
    let socket = TcpSocket {
        local: parse_address(local)?,
        peer: parse_address(peer)?,
        unsent: u64::from_str_radix(unsent, 16).ok()?,
        unread: u64::from_str_radix(unread, 16).ok()?,
        state: u8::from_str_radix(state, 16).ok()?,
    };
    Some((inode.parse().ok()?, socket))
}

/// The kernel prints an address as 32-bit words in the machine's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..words.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(four) => IpAddr::from(four),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// A line of /proc/net/unix that names a background thread.
fn parse_thread(line: &str) -> Option<(u64, String)> {
    let mut fields = line.split_whitespace().skip(6);
    let (inode, name) = (fields.next()?.parse().ok()?, fields.next()?.strip_prefix('@')?);
    name.starts_with(NAME_PREFIX).then(|| (inode, name.to_owned()))
}
