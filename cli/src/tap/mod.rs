//! `sidelane tap`.

mod frames;

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use frames::Capture;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, SealFlags};
use sidelane_core::config::units::{GIB, parse_size};
use sidelane_core::observe::tap::Ring;
use sidelane_core::sys::fd::Fd;
use sidelane_core::sys::rights;
use sidelane_core::wire::inspect::{TAP_BUSY, TAP_HEADER_LEN, TAP_STARTED};

use crate::process::Process;

/// The program makes no system call to announce a packet, so an empty ring is polled this often.
const LOOK_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 2_000_000 };
const CALL_EVERY: Duration = Duration::from_millis(20);

/// Set by the signal handler. It guards no other memory.
static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Write a running process's traffic as pcap, for Wireshark or tshark
#[derive(clap::Args)]
pub struct Args {
    /// The process, which runs with the library
    pid: i32,
    /// The file to write [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Only connections with this port at either end
    #[arg(long)]
    port: Option<u16>,
    /// Stop after this many packets of payload
    #[arg(short, long)]
    count: Option<u64>,
    /// How much may wait to be written before packets are dropped
    #[arg(short = 'B', long, value_name = "SIZE", default_value = "16M", value_parser = parse_buffer)]
    buffer: u64,
}

fn parse_buffer(text: &str) -> Result<u64, String> {
    match parse_size(text).map_err(|flaw| flaw.fix)? {
        bytes @ 0x1_0000..=GIB => Ok(bytes.next_power_of_two()),
        _ => Err("the buffer holds from 64k to 1G".into()),
    }
}

#[derive(Default)]
struct Tally {
    packets: u64,
    dropped_packets: u64,
    dropped_bytes: u64,
}

pub fn run(args: Args) -> Result<()> {
    let pid = args.pid;
    let process = Process::open(pid).with_context(|| format!("cannot look into process {pid}"))?;
    ensure!(process.has_library(), "process {pid} does not have the library loaded; tcpdump sees its traffic");
    let mut tally = Tally::default();
    catch_signals();
    let outcome = follow(&args, &mut tally);
    let is_unread = |cause: &(dyn std::error::Error + 'static)| {
        cause.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    };
    outcome.or_else(|error| if error.chain().any(is_unread) { Ok(()) } else { Err(error) })?;
    let Tally { packets, dropped_packets, dropped_bytes } = tally;
    eprintln!("tap: {packets} packets captured, {dropped_packets} dropped ({dropped_bytes} bytes)");
    Ok(())
}

fn open_output(args: &Args) -> Result<Box<dyn Write>> {
    let Some(path) = args.write.as_ref().filter(|path| path.as_os_str() != "-") else {
        ensure!(!io::stdout().is_terminal(), "pcap is not for a terminal: give -w FILE, or pipe it to `tshark -r -`");
        return Ok(Box::new(io::stdout()));
    };
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    Ok(Box::new(file.with_context(|| format!("cannot write {}", path.display()))?))
}

/// The first signal ends the capture in good order. A second one kills, in case the output is stuck.
fn catch_signals() {
    extern "C" fn interrupt(signal: libc::c_int) {
        IS_INTERRUPTED.store(true, Relaxed);
        // SAFETY: `signal` is async-signal-safe.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    // SAFETY: the handler only stores to an atomic and calls `signal`, which are both async-signal-safe.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        for signal in [libc::SIGINT, libc::SIGTERM] {
            libc::signal(signal, interrupt as *const () as libc::sighandler_t);
        }
    }
}

/// The background thread starts with the first connection, and anew after a change of credentials or an exec.
fn follow(args: &Args, tally: &mut Tally) -> Result<()> {
    let mut capture = Capture::new(BufWriter::with_capacity(1 << 18, open_output(args)?))?;
    let mut has_spoken = false;
    while !is_done(args, tally)
        && let Ok(process) = Process::open(args.pid)
    {
        match attach(&process, args.buffer)? {
            Some((stream, mut ring)) => {
                eprintln!("tap: listening to process {}", args.pid);
                let copied = copy(args, &stream, &mut ring, &mut capture, tally);
                tally.dropped_packets = tally.dropped_packets.saturating_add(ring.dropped().0);
                tally.dropped_bytes = tally.dropped_bytes.saturating_add(ring.dropped().1);
                copied.context("cannot write the capture")?;
            }
            None if !has_spoken => eprintln!("tap: waiting for process {} to have a connection", args.pid),
            None => {}
        }
        has_spoken = true;
        std::thread::sleep(CALL_EVERY);
    }
    capture.flush().context("cannot write the capture")
}

fn is_done(args: &Args, tally: &Tally) -> bool {
    IS_INTERRUPTED.load(Relaxed) || args.count.is_some_and(|count| tally.packets >= count)
}

fn attach(process: &Process, size: u64) -> Result<Option<(UnixStream, Ring)>> {
    let pid = process.pid;
    let mut stream = match process.call(&process.read_network()) {
        Ok(Some(stream)) => stream,
        Err(error) if error.kind() != io::ErrorKind::ConnectionRefused => bail!("cannot call process {pid}: {error}"),
        _ => return Ok(None),
    };
    let file = ring_file(size).context("cannot make the buffer")?;
    let ring = Ring::map(Fd(file.as_raw_fd())).context("cannot map the buffer")?;
    let mut answer = [0];
    let is_answered = rights::send(Fd(stream.as_raw_fd()), &[0], [Fd(file.as_raw_fd())]).is_ok()
        && stream.read_exact(&mut answer).is_ok();
    match answer[0] {
        TAP_STARTED => Ok(Some((stream, ring))),
        TAP_BUSY => bail!("process {pid} has a tap already"),
        _ if !is_answered && Process::open(pid).is_err() => Ok(None),
        _ => bail!("process {pid} does not take the tap: it is stopped, short of memory, or another user's"),
    }
}

fn ring_file(size: u64) -> io::Result<OwnedFd> {
    let file = rustix::fs::memfd_create("sidelane-tap", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    // Allocated here, so that the program is neither charged for the pages nor waits for them.
    rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, TAP_HEADER_LEN as u64 + size)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

fn copy(
    args: &Args,
    stream: &UnixStream,
    ring: &mut Ring,
    capture: &mut Capture<impl Write>,
    tally: &mut Tally,
) -> Result<()> {
    let mut payload = Vec::new();
    loop {
        let has_hung_up = poll(&mut [PollFd::new(stream, PollFlags::IN)], Some(&LOOK_EVERY)) == Ok(1);
        let is_last = has_hung_up || IS_INTERRUPTED.load(Relaxed);
        if is_last {
            // This ends the tap, so that no more packets enter the ring.
            let _ = stream.shutdown(std::net::Shutdown::Both);
        }
        while args.count.is_none_or(|count| tally.packets < count)
            && let Some(packet) = ring.pop(&mut payload)
        {
            if args.port.is_none_or(|port| [packet.local.port(), packet.peer.port()].contains(&port)) {
                capture.write(&packet, &payload)?;
                tally.packets += 1;
            }
            if !is_last && IS_INTERRUPTED.load(Relaxed) {
                break;
            }
        }
        capture.flush()?;
        if is_last || args.count.is_some_and(|count| tally.packets >= count) {
            return Ok(());
        }
    }
}
