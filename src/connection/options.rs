//! What the program has asked of a socket, where the library must know. An accepted socket starts with its listener's.

use super::blocking::Blocking;
use crate::lane::Caller;
use crate::rules::Role;
use crate::setup;
use crate::stream::SendTerms;
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::sys::{fd, net};
use crate::transport::{Endpoints, Stamp, Stamped};
use crate::wire::Reason;

/// A larger SO_RCVLOWAT could wait for more than the smallest ring holds.
pub const LARGEST_LOW_WATER: usize = 8 << 10;

/// The options that ask for what only the kernel's own data path gives, each with the value that turns it off, and its name.
const KERNEL_ONLY: [(i32, i32, i32, &str); 9] = [
    (libc::SOL_SOCKET, libc::SO_TIMESTAMP, 0, "SO_TIMESTAMP"),
    (libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, 0, "SO_TIMESTAMPNS"),
    (libc::SOL_SOCKET, libc::SO_TIMESTAMPING, 0, "SO_TIMESTAMPING"),
    (libc::SOL_SOCKET, libc::SO_TIMESTAMP_NEW, 0, "SO_TIMESTAMP_NEW"),
    (libc::SOL_SOCKET, libc::SO_TIMESTAMPNS_NEW, 0, "SO_TIMESTAMPNS_NEW"),
    (libc::SOL_SOCKET, libc::SO_TIMESTAMPING_NEW, 0, "SO_TIMESTAMPING_NEW"),
    (libc::SOL_SOCKET, libc::SO_PEEK_OFF, -1, "SO_PEEK_OFF"),
    (libc::IPPROTO_TCP, libc::TCP_ULP, 0, "TCP_ULP"),
    (libc::IPPROTO_TCP, libc::TCP_REPAIR, 0, "TCP_REPAIR"),
];

/// The options that give a socket a signature or an IPsec policy, each with its name.
const PROTECTIONS: [(i32, i32, &str); 7] = [
    (libc::IPPROTO_TCP, libc::TCP_MD5SIG, "TCP_MD5SIG"),
    (libc::IPPROTO_TCP, libc::TCP_MD5SIG_EXT, "TCP_MD5SIG_EXT"),
    (libc::IPPROTO_TCP, 38, "TCP_AO_ADD_KEY"),
    (libc::IPPROTO_IP, libc::IP_XFRM_POLICY, "IP_XFRM_POLICY"),
    (libc::IPPROTO_IP, libc::IP_IPSEC_POLICY, "IP_IPSEC_POLICY"),
    (libc::IPPROTO_IPV6, libc::IPV6_XFRM_POLICY, "IPV6_XFRM_POLICY"),
    (libc::IPPROTO_IPV6, libc::IPV6_IPSEC_POLICY, "IPV6_IPSEC_POLICY"),
];

/// The reason and the option's name, if setting it takes a connection off its lane. `value` is `None` if it is no integer.
pub fn kernel_only_option(level: i32, name: i32, value: Option<i32>) -> Option<(Reason, &'static str)> {
    if let Some(protection) = PROTECTIONS.iter().find(|it| (it.0, it.1) == (level, name)) {
        return Some((Reason::ProtectedPath, protection.2));
    }
    let name = match (level, name) {
        (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER) => "SO_ATTACH_FILTER",
        (libc::SOL_SOCKET, libc::SO_RCVLOWAT) if value? as u32 as usize > LARGEST_LOW_WATER => "SO_RCVLOWAT",
        _ => KERNEL_ONLY.iter().find(|it| (it.0, it.1) == (level, name) && value != Some(it.2))?.3,
    };
    Some((Reason::SocketOption, name))
}

/// Whether a new value of this option can give a connection another route.
pub fn is_routing_option(level: i32, name: i32) -> bool {
    matches!(
        (level, name),
        (libc::SOL_SOCKET, libc::SO_MARK | libc::SO_BINDTODEVICE | libc::SO_BINDTOIFINDEX)
            | (libc::IPPROTO_IP, libc::IP_TOS | libc::IP_OPTIONS)
            | (libc::IPPROTO_IPV6, libc::IPV6_TCLASS | libc::IPV6_RTHDR)
    )
}

#[derive(Clone, Copy)]
pub struct Options {
    /// Whether it was made with AF_INET_SDP or AF_INET6_SDP.
    is_sdp_family: bool,
    /// Why it will stay on TCP once it is connected.
    veto: Option<Reason>,
    /// The first thing that the program has asked for and only the kernel can do.
    kernel_only: Option<&'static str>,
    /// `None` follows measured costs.
    pub zcopy_threshold: Option<usize>,
    /// The program's SO_SNDBUF and TCP_NOTSENT_LOWAT, if it has set them.
    send_buffer: usize,
    unsent_limit: usize,
    /// The program's SO_RCVLOWAT, and the kernel's, which is 1 while a record may come.
    low_water: usize,
    kernel_low_water: usize,
    /// Whether the program has set SO_LINGER, so that the kernel's close may block.
    pub may_linger: bool,
    /// TCP_INQ: each recvmsg says how much is left.
    pub tells_unread: bool,
    /// Whether TCP_FASTOPEN_CONNECT may have been set, so that connect may leave the handshake to the first send.
    pub may_fast_open: bool,
    /// A listener's TCP_DEFER_ACCEPT in seconds, if the kernel's has been turned off.
    hidden_deferral: Option<usize>,
    /// The option that the library has changed for the handshake, until the program asks about it.
    stamp: Option<Stamp>,
    /// Whether the program has set a hop limit for IPv4, and for IPv6. It may be the usual one.
    has_hop_limit: [bool; 2],
    /// Whether this process has connected it with no stamp.
    is_unstamped: bool,
    /// Whether the program has left its route alone since a search last read it.
    pub is_path_judged: bool,
    pub blocking: Blocking,
}

impl Options {
    pub fn new(fd: Fd, is_sdp_family: bool, is_nonblocking: bool) -> Self {
        Self {
            is_sdp_family,
            veto: fd.is_standard().then_some(Reason::Stdio),
            kernel_only: None,
            zcopy_threshold: setup::get().settings.zcopy_threshold,
            send_buffer: usize::MAX,
            unsent_limit: usize::MAX,
            low_water: 1,
            kernel_low_water: 1,
            may_linger: false,
            tells_unread: false,
            may_fast_open: false,
            hidden_deferral: None,
            stamp: None,
            has_hop_limit: [false; 2],
            is_unstamped: false,
            is_path_judged: false,
            blocking: Blocking::new(is_nonblocking),
        }
    }

    /// Those of the socket `fd`, which a listener with these options has accepted.
    pub fn for_accepted(self, fd: Fd, is_nonblocking: bool) -> Self {
        let veto = self.veto.or(fd.is_standard().then_some(Reason::Stdio));
        Self { veto, hidden_deferral: None, blocking: self.blocking.for_accepted(is_nonblocking), ..self }
    }

    pub fn is_sdp_family(&self) -> bool {
        self.is_sdp_family
    }

    pub fn veto(&self) -> Option<Reason> {
        self.veto
    }

    pub(super) fn kernel_only(&self) -> Option<&'static str> {
        self.kernel_only
    }

    #[inline]
    pub fn low_water(&self) -> usize {
        self.low_water
    }

    pub fn hidden_deferral(&self) -> Option<usize> {
        self.hidden_deferral
    }

    /// How much a lane may hold. Half of a full one counts as unsent.
    pub(super) fn send_limit(&self) -> usize {
        self.send_buffer.min(self.unsent_limit.saturating_mul(2))
    }

    #[inline]
    pub fn send_terms(&self, flags: i32, caller: Caller) -> SendTerms {
        SendTerms { flags, caller, zcopy_threshold: self.zcopy_threshold }
    }

    pub(super) fn add_veto(&mut self, reason: Reason) {
        self.veto.get_or_insert(reason);
    }

    /// Who else holds a listener's descriptor is nothing to the connections that it accepts.
    pub(super) fn forget_other_holders(&mut self) {
        self.veto.take_if(|reason| !matches!(reason, Reason::SocketOption | Reason::ProtectedPath));
    }

    pub fn note_kernel_only(&mut self, feature: &'static str) {
        self.kernel_only.get_or_insert(feature);
    }

    /// The kernel has granted the program a send buffer of this size. Call [`super::Io::apply_send_limit`] next.
    pub fn note_send_buffer(&mut self, size: usize) {
        self.send_buffer = size;
    }

    /// As [`Options::note_send_buffer`], for TCP_NOTSENT_LOWAT. Zero is no limit of the socket's own.
    pub fn note_unsent_limit(&mut self, bytes: usize) {
        self.unsent_limit = if bytes == 0 { usize::MAX } else { bytes };
    }

    /// The program has set the kernel's SO_RCVLOWAT to `bytes`.
    pub fn note_low_water(&mut self, bytes: usize) {
        self.low_water = bytes;
        self.kernel_low_water = bytes;
    }

    /// Takes over an SO_RCVLOWAT that has been set unseen, and returns whether there was one.
    pub(super) fn reread_low_water(&mut self, socket: Fd) -> bool {
        let bytes = net::option::<i32>(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT).map(|bytes| bytes as usize);
        bytes.ok().filter(|&bytes| bytes != self.kernel_low_water).map(|bytes| self.note_low_water(bytes)).is_some()
    }

    /// The kernel gets the program's SO_RCVLOWAT only while reading is `delegated` to it.
    pub(super) fn follow_low_water(&mut self, socket: Fd, delegated: Events) {
        let wanted = if delegated.contains(Events::IN) { self.low_water } else { 1 };
        if std::mem::replace(&mut self.kernel_low_water, wanted) != wanted {
            let _ = net::set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, wanted as i32);
        }
    }

    /// Takes over the options of a socket that another process has had.
    pub fn reread(&mut self, socket: Fd) {
        self.tells_unread = net::option(socket, libc::IPPROTO_TCP, libc::TCP_INQ) == Ok(1);
        self.blocking.forget_wait_limits();
        self.reread_low_water(socket);
    }

    /// For a listener. Under TCP_DEFER_ACCEPT the kernel accepts only once bytes have come, and a client's bytes may be
    /// waiting for the lane. So a listener whose connections wait too accepts at once. Programs cope with that, since
    /// the kernel does the same when the time is up.
    pub fn hide_deferral(&mut self, socket: Fd) {
        self.hidden_deferral = None;
        if self.veto.or_else(setup::vetoed).is_none()
            && let Ok(seconds @ 1..) = net::option::<i32>(socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT)
            && let Some(local) = net::local_address(socket)
            && (self.is_sdp_family || setup::get().may_wait_on(local.port()))
            && net::set_option(socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, 0).is_ok()
        {
            self.hidden_deferral = Some(seconds as usize);
        }
    }
}

/// The stamp, and the route.
impl Options {
    pub fn has_hop_limit(&self, is_ipv6: bool) -> bool {
        self.has_hop_limit[usize::from(is_ipv6)]
    }

    pub fn note_hop_limit(&mut self, is_ipv6: bool, is_set: bool) {
        self.has_hop_limit[usize::from(is_ipv6)] = is_set;
    }

    pub fn has_stamp(&self) -> bool {
        self.stamp.is_some()
    }

    pub fn put_stamp(&mut self, socket: Fd, stamp: Stamp) {
        self.stamp = stamp.put(socket);
    }

    /// This process has begun the handshake.
    pub fn note_connecting(&mut self) {
        self.is_unstamped = self.stamp.is_none();
    }

    pub fn remove_stamp(&mut self, socket: Fd) {
        if let Some(stamp) = self.stamp.take() {
            stamp.remove(socket);
        }
    }

    /// The program is about to read or set this option, and must find its own value there.
    pub fn restore(&mut self, socket: Fd, level: i32, name: i32) {
        if self.stamp.is_some_and(|stamp| stamp.option == (level, name)) {
            self.remove_stamp(socket);
        }
    }

    /// The stamp that the handshake had. A client that has inherited its socket cannot tell, and leaves that to the server.
    pub fn stamped(&self, socket: Fd, endpoints: Endpoints) -> Option<Stamped> {
        match endpoints.role {
            Role::Server => Stamped::on(socket, endpoints.peer),
            Role::Client => (!self.is_unstamped).then(|| Stamped::by(&setup::get().settings)),
        }
    }
}

/// Whether a process without the library has asked for what only the kernel gives.
pub(super) fn has_kernel_only_option(socket: Fd) -> bool {
    let is_on = |&(level, name, off, _)| net::option::<i32>(socket, level, name).is_ok_and(|value| value != off);
    KERNEL_ONLY.iter().any(is_on) || fd::is_signalling(socket)
}
