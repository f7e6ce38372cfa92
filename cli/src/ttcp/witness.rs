//! Two accounts of which way the bytes went: the library's, and the kernel's.

use std::net::TcpStream;
use std::os::fd::{AsRawFd, RawFd};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sidelane_core::observe::Counts;
use sidelane_core::observe::report::Cache;

/// The library answers this socket option with the connection's report line.
const SOL_SIDELANE: libc::c_int = 0x534c;
const SIDELANE_REPORT: libc::c_int = 1;

/// The library's account.
#[derive(Deserialize, Serialize)]
pub struct Report {
    pub lane: String,
    pub reason: Option<String>,
    pub detail: Option<String>,
    pub sent: Counts,
    pub received: Counts,
    #[serde(default)]
    pub cache: Cache,
}

impl Report {
    /// `None` where no library follows the socket.
    pub fn of(stream: &TcpStream) -> Result<Option<Report>> {
        let mut line = [0u8; 1024];
        let mut length = line.len() as libc::socklen_t;
        // SAFETY: the call writes at most `length` bytes to `line`.
        let status = unsafe {
            libc::getsockopt(stream.as_raw_fd(), SOL_SIDELANE, SIDELANE_REPORT, line.as_mut_ptr().cast(), &mut length)
        };
        if status != 0 {
            return Ok(None);
        }
        serde_json::from_slice(&line[..line.len().min(length as usize)]).context("cannot read the library's report")
    }
}

/// Payload that crossed the kernel's socket, the library's control messages included.
#[derive(Serialize)]
pub struct KernelTcp {
    pub sent: u64,
    pub received: u64,
}

/// The fields that we read of Linux's `struct tcp_info`. glibc's copy stops short of them.
#[derive(Default)]
#[repr(C)]
struct TcpInfo {
    state: u8,
    _until_128: [u64; 15],
    bytes_received: u64,
    _until_144: u64,
    notsent_bytes: u32,
    _until_200: [u32; 13],
    bytes_sent: u64,
    bytes_retrans: u64,
}

const _: () = assert!(size_of::<TcpInfo>() == 216);

/// TIME_WAIT, CLOSE, CLOSE_WAIT, LAST_ACK and CLOSING: the peer's FIN has come, and counts as a byte received.
const STATES_AFTER_FIN: [u8; 5] = [6, 7, 8, 9, 11];

impl KernelTcp {
    /// `None` before Linux 4.19, which added the counters.
    pub fn of(stream: &TcpStream) -> Option<KernelTcp> {
        let mut info = TcpInfo::default();
        let mut length = size_of::<TcpInfo>() as libc::socklen_t;
        let complete =
            read_tcp_info(stream.as_raw_fd(), &mut info, &mut length) && length as usize == size_of::<TcpInfo>();
        complete.then(|| KernelTcp {
            sent: info.bytes_sent.saturating_sub(info.bytes_retrans) + u64::from(info.notsent_bytes),
            received: info.bytes_received.saturating_sub(STATES_AFTER_FIN.contains(&info.state).into()),
        })
    }
}

/// Enters the kernel directly. libc's getsockopt and syscall are both hooked, and a witness must not ask the accused.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn read_tcp_info(fd: RawFd, info: &mut TcpInfo, length: &mut libc::socklen_t) -> bool {
    let (fd, level, option) = (i64::from(fd), i64::from(libc::SOL_TCP), i64::from(libc::TCP_INFO));
    let status: i64;
    // SAFETY: the kernel writes at most `length` bytes of plain integers to `info`, and clobbers the registers listed.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "syscall", inlateout("rax") libc::SYS_getsockopt => status,
            in("rdi") fd, in("rsi") level, in("rdx") option, in("r10") &raw mut *info, in("r8") &raw mut *length,
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "svc 0", in("x8") libc::SYS_getsockopt, inlateout("x0") fd => status,
            in("x1") level, in("x2") option, in("x3") &raw mut *info, in("x4") &raw mut *length, options(nostack),
        );
    }
    status == 0
}

/// No witness is better than one that went through the hooks.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn read_tcp_info(_: RawFd, _: &mut TcpInfo, _: &mut libc::socklen_t) -> bool {
    false
}
