//! Which path the bytes took, from two independent sources: the library's report, and the kernel's counters.

use std::net::TcpStream;
use std::os::fd::{AsRawFd, RawFd};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sidelane_core::observe::Counts;
use sidelane_core::observe::report::Cache;

/// The library answers this socket option with the connection's report line.
const SOL_SIDELANE: libc::c_int = 0x534c;
const SIDELANE_REPORT: libc::c_int = 1;

/// The part of the library's report line that ttcp prints.
#[derive(Deserialize, Serialize)]
pub struct Report {
    pub lane: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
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

/// How much of `tcp_info` the kernel must fill in: up to the last field that is read here.
const INFO_LEN: usize = std::mem::offset_of!(libc::tcp_info, tcpi_bytes_retrans) + size_of::<u64>();
const _: () = assert!(INFO_LEN == 216);

/// TIME_WAIT, CLOSE, CLOSE_WAIT, LAST_ACK and CLOSING: the peer's FIN has come, and counts as a byte received.
const STATES_AFTER_FIN: [u8; 5] = [6, 7, 8, 9, 11];

impl KernelTcp {
    /// `None` before Linux 4.19, which added the counters.
    pub fn of(stream: &TcpStream) -> Option<KernelTcp> {
        // SAFETY: `tcp_info` holds only integers, so all zeroes is valid.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let mut length = INFO_LEN as libc::socklen_t;
        let complete = read_tcp_info(stream.as_raw_fd(), &mut info, &mut length) && length as usize == INFO_LEN;
        complete.then(|| KernelTcp {
            sent: info.tcpi_bytes_sent.saturating_sub(info.tcpi_bytes_retrans) + u64::from(info.tcpi_notsent_bytes),
            received: info.tcpi_bytes_received.saturating_sub(STATES_AFTER_FIN.contains(&info.tcpi_state).into()),
        })
    }
}

/// Enters the kernel directly. The library hooks libc's getsockopt and syscall, and these counters are to check it.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn read_tcp_info(fd: RawFd, info: &mut libc::tcp_info, length: &mut libc::socklen_t) -> bool {
    let fd = i64::from(fd);
    let level = i64::from(libc::SOL_TCP);
    let option = i64::from(libc::TCP_INFO);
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

/// Gives no counters on other processors, since any that came through the hooks would prove nothing.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn read_tcp_info(_: RawFd, _: &mut libc::tcp_info, _: &mut libc::socklen_t) -> bool {
    false
}
