//! What this process's threads are blocked on in the kernel, as /proc tells it.

use std::collections::BTreeMap;

use super::fd::Fd;
use super::{files, private};

/// No more entries of one call's list are looked at.
const MOST_ENTRIES: u64 = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waiter {
    /// It would take whatever comes next.
    Reader,
    /// It waits until the descriptor is readable. An epoll set has this data for it.
    Poller { data: Option<u64> },
}

enum Call {
    Read,
    Poll,
    Select,
    Epoll,
}

fn call(number: libc::c_long) -> Option<Call> {
    Some(match number {
        libc::SYS_read | libc::SYS_readv | libc::SYS_recvfrom | libc::SYS_recvmsg | libc::SYS_recvmmsg => Call::Read,
        libc::SYS_ppoll => Call::Poll,
        libc::SYS_pselect6 => Call::Select,
        libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 => Call::Epoll,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => Call::Poll,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => Call::Select,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => Call::Epoll,
        _ => return None,
    })
}

/// The call may end and its memory go at any moment, so the kernel does the reading.
fn read_memory(address: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    let read = files::read_at("/proc/self/mem", &mut bytes, address);
    bytes.truncate(read.unwrap_or(0));
    bytes
}

fn hexadecimal(word: &str) -> Option<u64> {
    u64::from_str_radix(word.trim_start_matches("0x"), 16).ok()
}

/// The members of an epoll set that wait for input, with their data.
fn members(set: Fd) -> Vec<(Fd, Waiter)> {
    let member = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["tfd:", fd, "events:", events, "data:", data, ..] if hexadecimal(events)? & libc::EPOLLIN as u64 != 0 => {
            Some((Fd(fd.parse().ok()?), Waiter::Poller { data: hexadecimal(data) }))
        }
        _ => None,
    };
    files::text(format!("/proc/self/fdinfo/{set}")).lines().filter_map(member).collect()
}

/// What the thread with this line in its `syscall` file waits to read from.
fn awaited(line: &str) -> Option<Vec<(Fd, Waiter)>> {
    let mut words = line.split_whitespace();
    let call = call(words.next()?.parse().ok()?)?;
    let (first, second) = (hexadecimal(words.next()?)?, hexadecimal(words.next()?)?);
    let poller = |fd| (Fd(fd), Waiter::Poller { data: None });
    Some(match call {
        Call::Read => vec![(Fd(first as i32), Waiter::Reader)],
        Call::Epoll if private::is_private(Fd(first as i32)) => return None,
        Call::Epoll => members(Fd(first as i32)),
        Call::Poll => {
            let list = read_memory(first, second.min(MOST_ENTRIES) * size_of::<libc::pollfd>() as u64);
            let wants_input = |entry: &&[u8; 8]| i16::from_ne_bytes([entry[4], entry[5]]) & libc::POLLIN != 0;
            let entries = list.as_chunks().0.iter().filter(wants_input);
            entries.map(|&[a, b, c, d, ..]| poller(i32::from_ne_bytes([a, b, c, d]))).collect()
        }
        Call::Select => {
            let count = u64::from(first as u32).min(MOST_ENTRIES);
            let set = read_memory(second, count.div_ceil(8));
            let is_in_set = |fd: &u64| set.get(*fd as usize / 8).is_some_and(|bits| bits >> (fd % 8) & 1 != 0);
            (0..count).filter(is_in_set).map(|fd| poller(fd as i32)).collect()
        }
    })
}

/// For each descriptor, those who are blocked until it has input. A process that has changed its user finds nobody.
pub fn blocked() -> BTreeMap<Fd, Vec<Waiter>> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for task in files::entries("/proc/self/task", usize::MAX) {
        let line = files::text(task.join("syscall"));
        for (fd, waiter) in awaited(&line).unwrap_or_default() {
            found.entry(fd).or_default().push(waiter);
        }
    }
    found
}
