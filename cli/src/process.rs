//! Another process, as /proc shows it, and how to reach its library's background thread.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::Context;
use procfs::net::{TcpNetEntry, TcpState};
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use sidelane_core::wire::inspect::{NAME_PREFIX, VETO_PREFIX};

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
#[derive(Default)]
pub struct Network {
    pub connections: HashMap<u64, TcpSocket>,
    /// The port of each listener.
    pub listeners: HashMap<u64, u16>,
    pub listening_ports: BTreeSet<u16>,
    /// The abstract names at which background threads listen.
    threads: HashMap<u64, String>,
}

pub struct TcpSocket {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub unsent: u64,
    pub unread: u64,
}

impl From<&TcpNetEntry> for TcpSocket {
    fn from(entry: &TcpNetEntry) -> Self {
        Self {
            local: canonical(entry.local_address),
            peer: canonical(entry.remote_address),
            unsent: entry.tx_queue.into(),
            unread: entry.rx_queue.into(),
        }
    }
}

/// Turns a mapped IPv4 address into IPv4, and drops the scope, which /proc does not show.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// These processes, or with none named, all others that this user may look into.
pub fn open_all(pids: &[i32]) -> anyhow::Result<Vec<Process>> {
    if !pids.is_empty() {
        let open = |&pid| Process::open(pid).with_context(|| format!("cannot look into process {pid}"));
        return pids.iter().collect::<BTreeSet<_>>().into_iter().map(open).collect();
    }
    let entries = fs::read_dir("/proc").context("cannot read /proc")?.flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(pids.filter(|&pid| pid as u32 != std::process::id()).flat_map(Process::open).collect())
}

impl Network {
    fn thread_of(&self, process: &Process) -> Option<&String> {
        process.sockets.iter().find_map(|inode| self.threads.get(inode))
    }

    pub fn has_thread_of(&self, process: &Process) -> bool {
        self.thread_of(process).is_some()
    }
}

/// Each network namespace's sockets, read at first need.
#[derive(Default)]
pub struct Networks(HashMap<PathBuf, Network>);

impl Networks {
    pub fn of(&mut self, process: &Process) -> &Network {
        self.0.entry(process.network.clone()).or_insert_with(|| process.read_network())
    }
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

    fn procfs(&self) -> procfs::ProcResult<procfs::process::Process> {
        procfs::process::Process::new(self.pid)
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

    /// Its `comm`, which stays the same when the program rewrites its argv.
    pub fn short_name(&self) -> String {
        String::from_utf8_lossy(&self.read("comm")).trim_end_matches('\n').to_owned()
    }

    /// Its real user and group.
    pub fn owner(&self) -> Option<(u32, u32)> {
        let status = String::from_utf8_lossy(&self.read("status")).into_owned();
        let id = |key| status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok());
        id("Uid:").zip(id("Gid:"))
    }

    /// Why its library keeps every connection on TCP. With no thread to ask, it shows that in a mapping's name.
    pub fn veto(&self) -> Option<String> {
        let maps = self.read("maps");
        Some(String::from_utf8_lossy(&maps).rsplit_once(VETO_PREFIX)?.1.split_whitespace().next()?.to_owned())
    }

    pub fn variables(&self) -> HashMap<OsString, OsString> {
        self.procfs().and_then(|process| process.environ()).unwrap_or_default()
    }

    /// The file may have a version in its name.
    pub fn has_library(&self) -> bool {
        String::from_utf8_lossy(&self.read("maps")).contains(library::NAME.trim_end_matches(".so"))
    }

    pub fn read_network(&self) -> Network {
        let ipv4 = self.procfs().and_then(|process| process.tcp());
        let ipv6 = self.procfs().and_then(|process| process.tcp6());
        let mut network = Network::default();
        for entry in ipv4.iter().chain(&ipv6).flatten() {
            match entry.state {
                TcpState::Close => {}
                TcpState::Listen => {
                    network.listeners.insert(entry.inode, entry.local_address.port());
                    network.listening_ports.insert(entry.local_address.port());
                }
                _ => _ = network.connections.insert(entry.inode, entry.into()),
            }
        }
        network.threads = String::from_utf8_lossy(&self.read("net/unix")).lines().filter_map(parse_thread).collect();
        network
    }

    /// Connects to its background thread, if it has one.
    pub fn call(&self, network: &Network) -> io::Result<Option<UnixStream>> {
        let Some(name) = network.thread_of(self) else { return Ok(None) };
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

    /// Gives each line of the background thread's answer to `take`. Returns whether there is such a thread.
    pub fn ask(
        &self,
        network: &Network,
        request: u8,
        mut take: impl FnMut(&str) -> io::Result<()>,
    ) -> io::Result<bool> {
        let Some(mut stream) = self.call(network)? else { return Ok(false) };
        // The process may have hung up, which must not raise SIGPIPE here.
        net::send(&stream, &[request], SendFlags::NOSIGNAL)?;
        // Limit the answer's size, since the process could send without end.
        let most = (self.sockets.len() as u64 + 1024) * 4096;
        for line in BufReader::new(Read::take(&mut stream, most)).lines() {
            match line?.as_str() {
                "" => return Ok(true),
                line => take(line)?,
            }
        }
        Err(io::ErrorKind::UnexpectedEof.into())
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

/// Parses a line of /proc/net/unix that names a background thread. procfs would reject the whole table if any user's
/// socket had a newline, or bytes that are not UTF-8, in its name.
fn parse_thread(line: &str) -> Option<(u64, String)> {
    let mut fields = line.split_whitespace().skip(6);
    let inode = fields.next()?.parse().ok()?;
    let name = fields.next()?.strip_prefix('@')?;
    name.starts_with(NAME_PREFIX).then(|| (inode, name.to_owned()))
}
