//! Why a connection is on TCP.

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $code:literal, $name:literal, $lasting:literal;)*) => {
        /// The numbers go on the wire, and the names into reports. Neither ever changes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Reason {
            $($(#[$doc])* $variant = $code,)*
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// Whether the connection stays on TCP for good.
            pub fn is_lasting(self) -> bool {
                match self {
                    $(Self::$variant => $lasting,)*
                }
            }
        }
    };
}

reasons! {
    /// No rule matches.
    NoRule = 1, "no-rule", true;
    /// A rule says `tcp`.
    Rule = 2, "rule", true;
    /// The rule file or a variable has a mistake.
    BadConfig = 3, "bad-config", true;
    /// The connection ended before it had earned a lane.
    ShortLived = 4, "short-lived", false;
    /// No Sidelane answered at the other end.
    NoAnswer = 5, "no-answer", false;
    /// libibverbs or librdmacm is not installed.
    NoRdmaLibrary = 6, "no-rdma-library", true;
    /// The host has no RDMA device that Sidelane can use.
    NoRdmaDevice = 7, "no-rdma-device", true;
    /// RDMA cannot use the connection's addresses.
    NoRdmaRoute = 8, "no-rdma-route", true;
    /// The lane is set to shm, and the peer is on another host.
    RemotePeer = 9, "remote-peer", true;
    /// No descriptor, thread, memory or lockable memory to spare.
    NoResources = 10, "no-resources", false;
    /// A program did not read what had gone by TCP in time for the switch.
    NotDrained = 11, "not-drained", false;
    /// A FIN or a reset came before the switch, or a shutdown has ended the lane.
    HalfClosed = 12, "half-closed", true;
    /// Bytes passed the hooks unseen.
    UntrackedIo = 13, "untracked-io", false;
    /// The other end of the lane is not the TCP peer.
    Unproven = 14, "unproven", true;
    /// The ring was full, and did not move.
    Stalled = 15, "stalled", false;
    /// An rdma lane failed.
    LinkDown = 16, "link-down", false;
    /// Another process used the socket, or may go on using it.
    Forked = 17, "forked", false;
    /// Processes keep taking turns on the socket.
    Shared = 18, "shared", true;
    /// The descriptor was left open for another program.
    Exec = 19, "exec", false;
    /// The descriptor was given to stdio, or is one of 0 to 2.
    Stdio = 20, "stdio", true;
    /// The descriptor was sent over a unix socket.
    Passed = 21, "passed", false;
    /// The descriptor was the source of a sendfile, or was sent a file that cannot be read.
    Splice = 22, "splice", true;
    /// The descriptor was given to io_uring, or the process has a ring whose requests cannot be seen.
    IoUring = 23, "io-uring", true;
    /// The descriptor was given to asynchronous I/O.
    Aio = 24, "aio", true;
    /// The program sent urgent data.
    UrgentData = 25, "urgent-data", true;
    /// The program asked for something that only the kernel can do.
    SocketOption = 26, "socket-option", true;
    /// The process changed its credentials or namespaces, tried an exec, or changed an option that the route depends on.
    Quiesced = 27, "quiesced", false;
    /// The process restricted its system calls.
    Seccomp = 28, "seccomp", true;
    /// The peer broke the protocol, and the connection was reset.
    BadPeer = 29, "bad-peer", true;
    /// The connection was idle, and gave its memory back.
    Idle = 30, "idle", false;
    /// A library that is loaded after this one hooks the same calls.
    Interposed = 31, "interposed", true;
    /// Code in the process reaches a C library past the hooks.
    OtherLibc = 32, "other-libc", true;
    /// NAT has changed the connection's addresses, so that an end cannot be sure of its peer.
    Nat = 33, "nat", true;
    /// The shared folder cannot be used.
    SharedDir = 34, "shared-dir", true;
    /// The server could not reach the client's port number by UDP, to make sure of it.
    NoCallback = 35, "no-callback", true;
    /// The process has been told to make no lanes.
    Drained = 36, "drained", false;
    /// The process is in a container that has neither the shared folder nor an RDMA device.
    NoSharedDir = 37, "no-shared-dir", true;
    /// The peer has let an shm lane go without saying why. On the wire this is `LinkDown`.
    PeerLeft = 38, "peer-left", false;
    /// A lane came up, and no payload took it. Only reports say this.
    Unused = 39, "unused", false;
    /// The handshake did not show the server that its client has the library.
    Unstamped = 40, "unstamped", true;
    /// A lane might skip an encryption, a signature or a route that the TCP connection has.
    ProtectedPath = 41, "protected-path", true;
    /// Code in the process can reach a socket by system call instructions of its own.
    RawCalls = 42, "raw-calls", true;
    /// A process at either end has closed its socket, or has died, and bytes were unread or came later.
    Closed = 43, "closed", false;
}

impl Reason {
    /// Whether it speaks only of the transport that was chosen by the peer's address.
    pub fn rules_out_transport(self) -> bool {
        matches!(
            self,
            Self::NoRdmaLibrary | Self::NoRdmaDevice | Self::NoRdmaRoute | Self::RemotePeer | Self::ProtectedPath
        )
    }

    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.iter().copied().find(|&reason| reason as u8 == code)
    }
}
