//! The real kernel socket under a stream.

use std::time::Duration;

use libc::{IPPROTO_TCP, SO_LINGER, SO_SNDBUF, SOL_SOCKET, TCP_NOTSENT_LOWAT};

use super::notes::{Note, Notes};
use super::peers::Port;
use crate::lane::Leftover;
use crate::rules::Role;
use crate::stream::{Kernel, TcpOffsets, TcpState};
use crate::sys::allocator::make_room;
use crate::sys::buffers::{Sink, Source};
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::net::tcp_state::{CLOSE, ESTABLISHED, SYN_RECV, SYN_SENT};
use crate::sys::poll::Events;
use crate::sys::refill::refill;
use crate::sys::{Result, files, net, poll, random};
use crate::wire::Nonce;

pub struct Tcp {
    /// Any descriptor of the socket.
    fd: Fd,
    /// The program's SO_LINGER, while the kernel has ours.
    saved_linger: Option<libc::linger>,
    /// The kernel's own name for the socket. It is asked for once the stream may act on the socket by itself.
    cookie: Option<[u8; 8]>,
    is_indispensable: bool,
    owes: bool,
    is_owner: bool,
    /// `None` if nothing is learned, as when the user has said when to seek a lane.
    pub(super) port: Option<Port>,
}

/// How many bytes have ever been written, if the kernel's counts add up.
fn written(info: &libc::tcp_info) -> Option<u64> {
    Some(info.tcpi_bytes_sent.checked_sub(info.tcpi_bytes_retrans)? + u64::from(info.tcpi_notsent_bytes))
}

/// What the kernel knows of an established socket that other processes have used.
pub struct Census {
    pub offsets: TcpOffsets,
    pub role: Role,
}

pub fn census_of(fd: Fd) -> Option<Census> {
    Tcp::new(fd).census()
}

fn cookie_of(fd: Fd) -> Option<[u8; 8]> {
    net::option(fd, SOL_SOCKET, libc::SO_COOKIE).ok()
}

impl Tcp {
    pub fn new(fd: Fd) -> Self {
        Self { fd, saved_linger: None, cookie: None, is_indispensable: false, owes: false, is_owner: false, port: None }
    }

    pub(super) fn reset_in_child(&mut self) {
        *self = Self { port: self.port.take(), ..Self::new(self.fd) };
    }

    /// Whether others on its port have sought lanes lately, so that a spare is worth having.
    pub fn is_recurring(&self) -> bool {
        self.port.as_ref().is_some_and(|port| port.outlook().tries_spares())
    }

    #[inline]
    pub fn fd(&self) -> Fd {
        self.fd
    }

    pub fn use_descriptor(&mut self, fd: Fd) {
        self.fd = fd;
    }

    /// Whether `fd` has been closed past the hooks, and so may stand for another file now.
    pub(super) fn is_lost_at(&self, fd: Fd) -> bool {
        !fd.is_none() && self.cookie.is_some() && cookie_of(fd) != self.cookie
    }

    /// Whether the kernel's handshake is not over.
    pub fn is_connecting(&mut self) -> bool {
        self.state() == TcpState::Connecting
    }

    /// Half of the free send buffer. The kernel charges its own overhead to that too.
    pub(super) fn room(&self) -> usize {
        let field = |index| self.memory(index).unwrap_or(0) as usize;
        field(libc::SK_MEMINFO_SNDBUF).saturating_sub(field(libc::SK_MEMINFO_WMEM_QUEUED)) / 2
    }

    /// One field of SO_MEMINFO.
    fn memory(&self, index: i32) -> Option<u32> {
        let fields: [u8; 36] = net::option(self.fd, SOL_SOCKET, libc::SO_MEMINFO).ok()?;
        Some(u32::from_ne_bytes(fields.as_chunks().0[index as usize]))
    }

    /// Only the owner of a shared socket says whether it is indispensable.
    pub fn set_owner(&mut self, is_owner: bool) {
        if !std::mem::replace(&mut self.is_owner, is_owner) && is_owner && self.is_indispensable {
            let _ = Notes(self.fd).set(Note::Indispensable, true);
        }
    }

    pub fn hidden_linger(&self) -> Option<libc::linger> {
        self.saved_linger
    }

    /// The program has put its own SO_LINGER in the kernel, perhaps in place of ours.
    pub fn note_program_linger(&mut self) {
        if self.saved_linger.take().is_some() {
            self.set_abortive(true);
        }
    }

    fn info(&self) -> Option<libc::tcp_info> {
        net::tcp_info(self.fd).ok()
    }

    /// The name of the signature that its segments carry, though the key may have been set past the hooks.
    pub fn signature(&self) -> Option<&'static str> {
        const TCP_AO_INFO: i32 = 40;
        const HAS_TIMESTAMPS: u8 = 1;
        // Keys are charged to the socket's option memory. So are BPF's data, but only MD5 leaves no room for time stamps.
        if self.memory(libc::SK_MEMINFO_OPTMEM)? == 0 {
            None
        } else if net::option::<[u8; 48]>(self.fd, IPPROTO_TCP, TCP_AO_INFO).is_ok() {
            Some("TCP-AO")
        } else {
            (self.info()?.tcpi_options & HAS_TIMESTAMPS == 0).then_some("TCP-MD5")
        }
    }

    /// `None` if the connection is not established, or its counts will not stand still.
    pub fn census(&self) -> Option<Census> {
        const TRIES: usize = 8;
        let counts = || {
            let info = self.info().filter(|info| info.tcpi_state == ESTABLISHED)?;
            Some((written(&info)?, info.tcpi_bytes_acked, info.tcpi_bytes_received))
        };
        let look = |_| {
            let before = counts()?;
            let unacknowledged = net::unacknowledged(self.fd);
            let unread = net::unread(self.fd);
            let (written, acknowledged, received) = counts().filter(|&after| after == before)?;
            // Only the end that has sent the first SYN counts that as an acknowledged byte.
            let role = if acknowledged + unacknowledged as u64 > written { Role::Client } else { Role::Server };
            Some(Census { offsets: TcpOffsets { written, read: received.checked_sub(unread as u64)? }, role })
        };
        (0..TRIES).find_map(look)
    }

    fn linger(&self) -> libc::linger {
        let current = || net::option(self.fd, SOL_SOCKET, SO_LINGER).ok();
        self.saved_linger.or_else(current).unwrap_or(libc::linger { l_onoff: 0, l_linger: 0 })
    }

    /// Keeps the last close from blocking, and gives the time for which the program wanted it to.
    pub fn stop_lingering(&mut self) -> Option<Duration> {
        let libc::linger { l_onoff: 1.., l_linger: seconds @ 1.. } = self.linger() else { return None };
        let off = libc::linger { l_onoff: 0, l_linger: 0 };
        match &mut self.saved_linger {
            Some(saved) => *saved = off,
            None => drop(net::set_option(self.fd, SOL_SOCKET, SO_LINGER, off)),
        }
        Some(Duration::from_secs(seconds as u64))
    }
}

impl Kernel for Tcp {
    fn now(&mut self) -> Instant {
        Instant::now()
    }

    fn nonce(&mut self) -> Option<Nonce> {
        random::bytes()
    }

    fn reluctance(&mut self) -> u32 {
        self.port.as_ref().map_or(1, |port| port.outlook().reluctance(port.is_on_host))
    }

    fn send(&mut self, from: &mut Source, flags: i32) -> Result<usize> {
        from.send_on(self.fd, flags)
    }

    fn receive(&mut self, into: &mut Sink, flags: i32) -> Result<usize> {
        into.receive_on(self.fd, flags)
    }

    fn shutdown(&mut self, how: i32) -> Result<()> {
        net::shutdown(self.fd, how)
    }

    fn poll(&mut self, events: Events) -> Events {
        poll::now(self.fd, events)
    }

    fn state(&mut self) -> TcpState {
        // Each search begins with this question.
        self.cookie = self.cookie.or_else(|| cookie_of(self.fd));
        match self.info().map_or(CLOSE, |info| info.tcpi_state) {
            ESTABLISHED => TcpState::Open,
            SYN_SENT | SYN_RECV => TcpState::Connecting,
            _ => TcpState::Ending,
        }
    }

    fn arrived(&mut self) -> u64 {
        self.info().map_or(0, |info| info.tcpi_bytes_received)
    }

    fn unread(&mut self) -> usize {
        net::unread(self.fd)
    }

    fn written(&mut self) -> Option<u64> {
        written(&self.info()?)
    }

    fn has_written_beyond(&mut self, count: u64) -> bool {
        const TRIES: usize = 8;
        // A segment that this host has dropped is counted as sent each time, but takes its sequence numbers once.
        let look = |_| {
            let before = self.info()?;
            let Some(written) = written(&before).filter(|&written| written > count) else { return Some(false) };
            let acknowledged = before.tcpi_bytes_acked;
            let unacknowledged = net::unacknowledged(self.fd);
            let is_steady = self.info()?.tcpi_bytes_acked == acknowledged;
            is_steady.then_some(acknowledged + unacknowledged as u64 >= written)
        };
        (0..TRIES).find_map(look).unwrap_or(false)
    }

    fn unacknowledged(&mut self) -> usize {
        net::unacknowledged(self.fd)
    }

    fn push(&mut self) {
        // Setting TCP_NODELAY sends what is pending, even under a cork.
        let before = net::option(self.fd, IPPROTO_TCP, libc::TCP_NODELAY);
        let _ = net::set_option(self.fd, IPPROTO_TCP, libc::TCP_NODELAY, 1);
        if before == Ok(0) {
            let _ = net::set_option(self.fd, IPPROTO_TCP, libc::TCP_NODELAY, 0);
        }
    }

    fn overfill(&mut self, from: &mut Source, keeps_size: bool) -> Result<usize> {
        let read = |level, name| net::option::<i32>(self.fd, level, name);
        let write =
            |level, name, value: Result<i32>| value.and_then(|value| net::set_option(self.fd, level, name, value));
        let size = read(SOL_SOCKET, SO_SNDBUF)? / 2;
        let unsent_limit = read(IPPROTO_TCP, TCP_NOTSENT_LOWAT);
        let locks = read(SOL_SOCKET, libc::SO_BUF_LOCK);
        // The kernel cuts the request down to wmem_max, which can be less than it has granted by itself.
        let most = files::text("/proc/sys/net/core/wmem_max").trim().parse().unwrap_or(212_992i32).min(4 << 20);
        let _ = write(IPPROTO_TCP, TCP_NOTSENT_LOWAT, Ok(i32::MAX));
        let is_enlarged = size < most && write(SOL_SOCKET, SO_SNDBUF, Ok(most)).is_ok();
        let sent = from.send_on(self.fd, 0);
        let _ = write(IPPROTO_TCP, TCP_NOTSENT_LOWAT, unsent_limit);
        // Setting a size ends the kernel's own tuning, and before Linux 5.14 nothing starts that again.
        if is_enlarged && (keeps_size || locks.is_ok()) {
            let _ = write(SOL_SOCKET, SO_SNDBUF, Ok(size)).and(write(SOL_SOCKET, libc::SO_BUF_LOCK, locks));
        }
        sent
    }

    fn refill(&mut self, leftover: &Leftover, mut is_whole: bool) {
        // Another process may have gone on in the peer's place.
        let queued = net::unread(self.fd);
        let mut bytes = Vec::new();
        if !make_room(&mut bytes, leftover.len() + queued) {
            return net::disconnect(self.fd);
        }
        bytes.resize(leftover.len() + queued, 0);
        let (first, rest) = bytes.split_at_mut(leftover.len());
        leftover.peek(&mut Sink::new(first));
        is_whole &= rest.is_empty() || net::receive(self.fd, rest) == Ok(queued);
        is_whole &= net::receive(self.fd, &mut [0]) == Ok(0);
        let fill = |far| Self::new(far).overfill(&mut Source::new(&bytes), false) == Ok(bytes.len()) && is_whole;
        // The kernel's counts start again.
        Notes(self.fd).set_awaited(None);
        let _ = refill(self.fd, fill);
    }

    fn set_indispensable(&mut self, is_so: bool) {
        if std::mem::replace(&mut self.is_indispensable, is_so) != is_so && self.is_owner {
            let _ = Notes(self.fd).set(Note::Indispensable, is_so);
        }
    }

    fn set_owed(&mut self, written: Option<u64>) {
        if self.is_owner && (std::mem::replace(&mut self.owes, written.is_some()) || self.owes) {
            Notes(self.fd).set_owed(written);
        }
    }

    fn set_abortive(&mut self, abortive: bool) {
        let own = self.linger();
        self.saved_linger = abortive.then_some(own);
        let linger = if abortive { libc::linger { l_onoff: 1, l_linger: 0 } } else { own };
        let _ = net::set_option(self.fd, SOL_SOCKET, SO_LINGER, linger);
    }

    fn program_aborts(&mut self) -> bool {
        matches!(self.linger(), libc::linger { l_onoff: 1.., l_linger: 0 })
    }

    fn clear_error(&mut self) {
        let _ = net::option::<i32>(self.fd, SOL_SOCKET, libc::SO_ERROR);
    }

    fn reset(&mut self) {
        // The shutdown makes later calls end.
        net::disconnect(self.fd);
        self.clear_error();
        let _ = net::shutdown(self.fd, libc::SHUT_RDWR);
    }
}
