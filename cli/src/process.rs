//! Another process, as /proc shows it, and the way to its library's background thread.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::Context;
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
    state: u8,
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

    /// The name that the kernel has for it, which outlasts a change of title.
    pub fn short_name(&self) -> String {
        String::from_utf8_lossy(&self.read("comm")).trim_end_matches('\n').to_owned()
    }

    /// Its real user and group.
    pub fn owner(&self) -> Option<(u32, u32)> {
        let status = String::from_utf8_lossy(&self.read("status")).into_owned();
        let id = |key| status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok());
        id("Uid:").zip(id("Gid:"))
    }

    /// Why its library keeps every connection on TCP, where it has no thread to say so.
    pub fn veto(&self) -> Option<String> {
        let maps = self.read("maps");
        Some(String::from_utf8_lossy(&maps).rsplit_once(VETO_PREFIX)?.1.split_whitespace().next()?.to_owned())
    }

    pub fn variables(&self) -> HashMap<OsString, OsString> {
        let split = |entry: &[u8]| {
            let at = entry.iter().position(|&byte| byte == b'=')?;
            Some((OsStr::from_bytes(&entry[..at]).to_owned(), OsStr::from_bytes(&entry[at + 1..]).to_owned()))
        };
        self.read("environ").split(|&byte| byte == 0).filter_map(split).collect()
    }

    /// The file may have a version in its name.
    pub fn has_library(&self) -> bool {
        String::from_utf8_lossy(&self.read("maps")).contains(library::NAME.trim_end_matches(".so"))
    }

    pub fn read_network(&self) -> Network {
        const CLOSED: u8 = 7;
        const LISTENING: u8 = 10;
        let text = |name| String::from_utf8_lossy(&self.read(name)).into_owned();
        let tcp = text("net/tcp") + &text("net/tcp6");
        let (listeners, connections): (HashMap<_, _>, _) = (tcp.lines().filter_map(parse_tcp))
            .filter(|(_, socket)| socket.state != CLOSED)
            .partition(|(_, socket)| socket.state == LISTENING);
        let listeners: HashMap<_, _> = listeners.iter().map(|(&inode, socket)| (inode, socket.local.port())).collect();
        let listening_ports = listeners.values().copied().collect();
        Network {
            connections,
            listeners,
            listening_ports,
            threads: text("net/unix").lines().filter_map(parse_thread).collect(),
        }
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
        // It is not trusted to stop.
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
