//! The background thread's answers to `sidelane stat` and `sidelane tap`. It never waits for a caller.

use std::collections::BTreeMap;
use std::io::Write;

use libc::{EPOLLET, EPOLLIN, EPOLLOUT};

use super::service::{Descriptors, SERVICE, Source};
use super::{Connection, Handle, Stage, setup};
use crate::observe::tap::{self, Ring};
use crate::sys::address::Address;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, Result, fd, net, process, random, syscall};
use crate::wire::Reason;
use crate::wire::inspect::{NAME_PREFIX, TAP_BUSY, TAP_STARTED};

/// Each takes a descriptor, so a further one displaces the oldest.
const MOST_CALLERS: usize = 8;
/// The index in the listener's events. Callers have higher ones.
const LISTENER: u32 = 0;

struct Caller {
    socket: PrivateFd,
    state: State,
}

enum State {
    Asking,
    /// Rows are made a batch at a time, as the caller takes them.
    Reading {
        unsent: Vec<u8>,
        connections: std::vec::IntoIter<Handle>,
        is_last: bool,
    },
    Tapping(Tap),
}

/// The tap is on as long as this exists.
struct Tap;

impl Tap {
    fn start(ring: Ring) -> Self {
        let _service = SERVICE.lock();
        tap::replace(Some(ring));
        Self
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        let _service = SERVICE.lock();
        tap::replace(None);
    }
}

/// The name ends in a random number, so that nobody can take it first. Callers find it through /proc.
pub(super) fn listen() -> Result<PrivateFd> {
    let number = random::name_part();
    let name = format!("{NAME_PREFIX}{}/{number:016x}", setup::pid());
    let listener = net::unix_socket(libc::SOCK_STREAM)?;
    net::bind(listener.get(), &Address::abstract_unix(name.as_bytes()))?;
    net::listen(listener.get(), MOST_CALLERS as i32)?;
    Ok(listener)
}

#[derive(Default)]
pub(super) struct Callers {
    open: BTreeMap<u32, Caller>,
    last_index: u32,
}

impl Callers {
    pub fn watch_listener(descriptors: &Descriptors, listener: &PrivateFd) -> Result<()> {
        // By edge, or a caller for whom there is no descriptor would keep the thread busy.
        descriptors.watch(listener.get(), EPOLLIN | EPOLLET, Source::Caller, LISTENER)
    }

    pub fn step(&mut self, descriptors: &Descriptors, index: u32) {
        if index == LISTENER {
            return self.admit(descriptors);
        }
        let Some(caller) = self.open.get_mut(&index) else { return };
        match caller.step() {
            Err(Errno::AGAIN) => {}
            // Asking again brings another event, after all others have had their turn.
            Ok(true) if caller.watch(descriptors, index).is_ok() => {}
            _ => drop(self.open.remove(&index)),
        }
    }

    fn admit(&mut self, descriptors: &Descriptors) {
        let Some(listener) = &descriptors.inspection else { return };
        let Ok(socket) = net::accept(listener.get()) else { return };
        let _ = Self::watch_listener(descriptors, listener);
        if !net::option(socket.get(), libc::SOL_SOCKET, libc::SO_PEERCRED).is_ok_and(is_owner) {
            return;
        }
        if self.open.len() >= MOST_CALLERS
            && let Some((&oldest, _)) = self.open.iter().find(|(_, caller)| !matches!(caller.state, State::Tapping(_)))
        {
            self.open.remove(&oldest);
        }
        self.last_index = self.last_index.wrapping_add(1).max(LISTENER + 1);
        let caller = Caller { socket, state: State::Asking };
        if caller.watch(descriptors, self.last_index).is_ok() {
            self.open.insert(self.last_index, caller);
        }
    }
}

/// Root, or the user of a process that has not been closed to debuggers, as a change of credentials closes it.
fn is_owner(caller: libc::ucred) -> bool {
    // SAFETY: no pointers.
    let is_dumpable = || unsafe { syscall!(SYS_prctl, libc::PR_GET_DUMPABLE) } == Ok(1);
    caller.uid == 0 || (caller.uid == process::effective_uid() && is_dumpable() && is_one_user(caller.uid))
}

/// In a user namespace, all users from outside it appear under one id.
fn is_one_user(uid: u32) -> bool {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    uid != read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534)
        || read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}

impl Caller {
    fn watch(&self, descriptors: &Descriptors, index: u32) -> Result<()> {
        let events = if matches!(self.state, State::Reading { .. }) { EPOLLOUT } else { EPOLLIN };
        descriptors.watch(self.socket.get(), events | EPOLLET, Source::Caller, index)
    }

    /// Returns whether there is more to do.
    fn step(&mut self) -> Result<bool> {
        const BATCH: usize = 64;
        let socket = self.socket.get();
        match &mut self.state {
            State::Asking => match net::receive_descriptor(socket)? {
                None => {
                    let connections = super::all().into_iter();
                    self.state = State::Reading { unsent: Vec::new(), connections, is_last: false };
                }
                Some(_) if tap::is_on() => return net::send(socket, &[TAP_BUSY]).map(|_| false),
                Some(file) => {
                    self.state = State::Tapping(Tap::start(Ring::map(file.get()).ok_or(Errno::INVAL)?));
                    net::send(socket, &[TAP_STARTED])?;
                }
            },
            State::Reading { unsent, connections, is_last } => {
                if unsent.is_empty() {
                    connections.take(BATCH).for_each(|handle| write_row(handle, unsent));
                    *is_last = connections.len() == 0;
                    unsent.extend(is_last.then_some(b'\n'));
                }
                let count = net::send(socket, unsent)?;
                unsent.drain(..count);
                return Ok(!(*is_last && unsent.is_empty()));
            }
            State::Tapping(_) => return net::receive(socket, &mut [0]).map(|_| false),
        }
        Ok(true)
    }
}

fn write_row(handle: Handle, out: &mut Vec<u8>) {
    let Some(mut held) = handle.lock().filter(|held| held.stage == Stage::Connected) else { return };
    let Some(mut line) = held.report_line() else { return };
    let (is_owner, (unread, unsent)) = (held.is_ours(), held.queues());
    if !(is_owner && held.stream.is_live()) {
        (line.lane, line.reason) = ("tcp", line.reason.or((!is_owner).then_some(Reason::Forked)));
    }
    // The program need not wait for the formatting.
    drop(held);
    let _ = writeln!(out, r#"{{"report":{line},"is_owner":{is_owner},"unread":{unread},"unsent":{unsent}}}"#);
}

impl Connection {
    /// What SIOCINQ and SIOCOUTQ would tell the program.
    fn queues(&mut self) -> (usize, usize) {
        let (unread, unsent) = match self.is_open() && self.is_ours() {
            true => (self.stream.unread(&mut self.tcp), self.stream.unsent()),
            false => ((0, true), (0, true)),
        };
        let total = |(ours, kernel_counts): (usize, bool), request| {
            ours + if kernel_counts { fd::query(self.tcp.fd, request).unwrap_or(0) as usize } else { 0 }
        };
        (total(unread, libc::FIONREAD), total(unsent, libc::TIOCOUTQ))
    }
}
