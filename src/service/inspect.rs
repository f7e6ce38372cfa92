//! The background thread's answers to `sidelane stat`, `drain` and `tap`. It never waits for one of them.

use std::collections::BTreeMap;
use std::io::Write;

use crate::connection::agenda::{AGENDA, Poller, Topic};
use crate::connection::epoll::Set;
use crate::connection::{self, Connection, Handle};
use crate::lane::budget;
use crate::observe::tap::{self, Ring};
use crate::observe::text::Json;
use crate::observe::totals::Census;
use crate::setup;
use crate::sys::epoll::EpollFlags;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, Result, files, net, process, rights};
use crate::wire::inspect::{ASK_CONNECTIONS, ASK_TOTALS, TAP_BUSY, TAP_STARTED};

/// Each takes a descriptor, so a further one displaces the oldest.
const MOST_INSPECTORS: usize = 8;
/// The index in the listener's events. Inspectors have higher ones.
const LISTENER: u32 = 0;

/// One `stat` or `tap` that has called.
struct Inspector {
    socket: PrivateFd,
    state: State,
}

enum State {
    Asking,
    /// Rows are made a batch at a time, as the command takes them.
    Reading {
        unsent: Vec<u8>,
        connections: std::vec::IntoIter<Handle>,
        /// Set if the command wants only the totals.
        census: Option<Box<Census>>,
        is_last: bool,
    },
    Tapping(Tap),
}

/// The tap is on as long as this exists.
struct Tap;

impl Tap {
    fn start(ring: Ring) -> Self {
        let _agenda = AGENDA.lock();
        tap::replace(Some(ring));
        Self
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        let _agenda = AGENDA.lock();
        tap::replace(None);
    }
}

#[derive(Default)]
pub(super) struct Inspectors {
    open: BTreeMap<u32, Inspector>,
    last_index: u32,
}

impl Inspectors {
    pub fn step(&mut self, poller: &Poller, index: u32) {
        if index == LISTENER {
            return self.admit(poller);
        }
        let Some(inspector) = self.open.get_mut(&index) else { return };
        match inspector.step() {
            Err(Errno::AGAIN) => {}
            // Asking again brings another event, after all others have had their turn.
            Ok(true) if inspector.watch(poller, index).is_ok() => {}
            _ => drop(self.open.remove(&index)),
        }
    }

    fn admit(&mut self, poller: &Poller) {
        let Some(socket) = poller.accept_inspection() else { return };
        if !net::option(socket.get(), libc::SOL_SOCKET, libc::SO_PEERCRED).is_ok_and(is_owner) {
            return;
        }
        if self.open.len() >= MOST_INSPECTORS
            && let Some((&oldest, _)) =
                self.open.iter().find(|(_, inspector)| !matches!(inspector.state, State::Tapping(_)))
        {
            self.open.remove(&oldest);
        }
        self.last_index = self.last_index.wrapping_add(1).max(LISTENER + 1);
        let inspector = Inspector { socket, state: State::Asking };
        if inspector.watch(poller, self.last_index).is_ok() {
            self.open.insert(self.last_index, inspector);
        }
    }
}

/// Root, or the user of a process that has not been closed to debuggers, as a change of credentials closes it.
fn is_owner(inspector: libc::ucred) -> bool {
    let is_dumpable = || rustix::process::dumpable_behavior() == Ok(rustix::process::DumpableBehavior::Dumpable);
    inspector.uid == 0 || (inspector.uid == process::effective_uid() && is_dumpable() && is_one_user(inspector.uid))
}

/// In a user namespace, all users from outside it appear under one id.
fn is_one_user(uid: u32) -> bool {
    uid != files::text("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534)
        || files::text("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}

impl Inspector {
    fn watch(&self, poller: &Poller, index: u32) -> Result<()> {
        let events = if matches!(self.state, State::Reading { .. }) { EpollFlags::OUT } else { EpollFlags::IN };
        poller.watch(self.socket.get(), events | EpollFlags::ET, Topic::Inspection, index)
    }

    /// Returns whether there is more to do.
    fn step(&mut self) -> Result<bool> {
        const BATCH: usize = 64;
        let (socket, mut request) = (self.socket.get(), [0]);
        match &mut self.state {
            State::Asking => match rights::receive(socket, &mut request)? {
                None => {
                    let census = match request {
                        [ASK_CONNECTIONS] => None,
                        [ASK_TOTALS] => {
                            heed_drain_mark();
                            Some(Box::default())
                        }
                        _ => return Err(Errno::INVAL),
                    };
                    let connections = connection::all().into_iter();
                    self.state = State::Reading { unsent: Vec::new(), connections, census, is_last: false };
                }
                Some(_) if tap::is_on() => return net::send(socket, &[TAP_BUSY]).map(|_| false),
                Some([file]) => {
                    self.state = State::Tapping(Tap::start(Ring::map(file.get()).ok_or(Errno::INVAL)?));
                    net::send(socket, &[TAP_STARTED])?;
                }
            },
            State::Reading { unsent, connections, census, is_last } => {
                if unsent.is_empty() {
                    connections.take(BATCH).for_each(|handle| match census {
                        Some(census) => count(handle, census),
                        None => write_row(handle, unsent),
                    });
                    *is_last = connections.len() == 0;
                    census.iter().filter(|_| *is_last).for_each(|census| write_totals(census, unsent));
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
    let row = |connection: &mut Connection| {
        let line = connection.is_connected().then(|| connection.present_line())??;
        Some((line, connection.is_ours(), connection.queues()))
    };
    // The program need not wait for the formatting.
    if let Some((line, is_owner, (unread, unsent))) = handle.update(row).flatten() {
        let _ = writeln!(out, r#"{{"report":{line},"is_owner":{is_owner},"unread":{unread},"unsent":{unsent}}}"#);
    }
}

fn count(handle: Handle, census: &mut Census) {
    handle.update(|connection| {
        connection.add_to_totals();
        if connection.is_connected() {
            let (lane, reason) = connection.present_path();
            census.count_open(lane, reason);
        }
    });
}

fn write_totals(census: &Census, out: &mut Vec<u8>) {
    let (program, is_drained) = (String::from_utf8_lossy(setup::program()), setup::is_drained());
    let _ = write!(out, r#"{{"program":{},"drained":{is_drained},{census}"#, Json(Some(&program)));
    let _ = writeln!(out, r#","memory":{{"shared":{},"locked":{}}}}}"#, budget::SHARED.held(), budget::PINNED.held());
}

/// The command sets the mark, and then calls the thread if there is one. A new thread listens, and then calls this.
pub(super) fn heed_drain_mark() {
    if setup::reread_drain_mark() {
        log::warn!("{}", if setup::is_drained() { "drained: all connections go by TCP" } else { "resumed" });
        connection::update_all(Connection::heed_drain);
        Set::drop_unused_wakes();
    }
}
