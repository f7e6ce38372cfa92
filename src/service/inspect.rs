//! The background thread's answers to `sidelane stat`, `drain` and `tap`. It never waits for one of them.
//!
//! It listens on one abstract unix socket, which the command finds through /proc, and answers only root and the
//! process's own user. A process that must have no thread shows its reason as the name of a mapping instead.

use std::collections::BTreeMap;
use std::io::Write;

use crate::connection::agenda::{AGENDA, Poller, Topic};
use crate::connection::epoll::Set;
use crate::connection::{self, Connection, Handle};
use crate::lane::budget;
use crate::lane::shm::spare;
use crate::observe::json;
use crate::observe::report::OpenConnection;
use crate::observe::tap::{self, Ring};
use crate::observe::totals::{Memory, OpenCounts, Totals};
use crate::setup;
use crate::sys::epoll::EpollFlags;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, Result, files, net, process, rights};
use crate::wire::inspect::{ASK_CONNECTIONS, ASK_TOTALS, TAP_BUSY, TAP_STARTED};

/// Each costs the program a descriptor. At this limit, a new one closes the oldest that is not a tap.
const MOST_INSPECTORS: usize = 8;
/// The index that the listener's epoll events carry. Inspectors have higher ones.
const LISTENER: u32 = 0;

/// One `stat`, `drain` or `tap` that has connected.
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
        open_counts: Option<Box<OpenCounts>>,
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
            // Watching the socket again queues a new event behind the others, so a long answer delays no other work.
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

/// Root may inspect any process. Its own user may only while it is dumpable, which a change of credentials ends.
fn is_owner(inspector: libc::ucred) -> bool {
    let is_dumpable = || rustix::process::dumpable_behavior() == Ok(rustix::process::DumpableBehavior::Dumpable);
    inspector.uid == 0 || (inspector.uid == process::effective_uid() && is_dumpable() && is_one_user(inspector.uid))
}

/// Whether `uid` stands for one user. In a user namespace, all unmapped users appear as the overflow id.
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
        let socket = self.socket.get();
        let mut request = [0];
        match &mut self.state {
            State::Asking => match rights::receive(socket, &mut request)? {
                None => {
                    let open_counts = match request {
                        [ASK_CONNECTIONS] => None,
                        [ASK_TOTALS] => {
                            heed_drain_mark();
                            Some(Box::default())
                        }
                        _ => return Err(Errno::INVAL),
                    };
                    let connections = connection::all().into_iter();
                    self.state = State::Reading { unsent: Vec::new(), connections, open_counts, is_last: false };
                }
                Some(_) if tap::is_on() => return net::send(socket, &[TAP_BUSY]).map(|_| false),
                Some([file]) => {
                    self.state = State::Tapping(Tap::start(Ring::map(file.get()).ok_or(Errno::INVAL)?));
                    net::send(socket, &[TAP_STARTED])?;
                }
            },
            State::Reading { unsent, connections, open_counts, is_last } => {
                if unsent.is_empty() {
                    connections.take(BATCH).for_each(|handle| match open_counts {
                        Some(open_counts) => count(handle, open_counts),
                        None => write_row(handle, unsent),
                    });
                    *is_last = connections.len() == 0;
                    if *is_last {
                        if let Some(open_counts) = open_counts {
                            write_totals(open_counts, unsent);
                        }
                        // An empty line ends the answer.
                        unsent.push(b'\n');
                    }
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
        let path = connection.journal.present_path(&connection.io, &connection.ownership);
        let line = connection.state.is_connected().then(|| connection.journal.line(&mut connection.io, path))??;
        let is_active = connection.is_active();
        Some((line, connection.is_ours(), connection.io.queues(is_active)))
    };
    // The row is formatted after the connection is unlocked, so that the program does not wait for that.
    if let Some((report, is_owner, (unread, unsent))) = handle.update(row).flatten() {
        let row = OpenConnection { report, is_owner, unread: unread as u64, unsent: unsent as u64 };
        let _ = writeln!(out, "{}", json::to_string(&row));
    }
}

fn count(handle: Handle, open_counts: &mut OpenCounts) {
    handle.update(|connection| {
        connection.journal.add_to_totals(&mut connection.io);
        if connection.state.is_connected() {
            let (lane, reason) = connection.journal.present_path(&connection.io, &connection.ownership);
            open_counts.count_open(lane, reason);
        }
    });
}

fn write_totals(open: &OpenCounts, out: &mut Vec<u8>) {
    let program = String::from_utf8_lossy(setup::program()).into_owned();
    let memory = Memory { shared: budget::SHARED.held() as u64, locked: budget::PINNED.held() as u64 };
    let _ = writeln!(out, "{}", json::to_string(&Totals::now(program, setup::is_drained(), open, memory)));
}

/// Applies a drain or a resume. The command sets the mark and then connects, and a new thread listens and then calls
/// this, so one of the two always sees the other.
pub(super) fn heed_drain_mark() {
    if setup::reread_drain_mark() {
        log::warn!("{}", if setup::is_drained() { "drained: all connections go by TCP" } else { "resumed" });
        connection::update_all(Connection::heed_drain);
        spare::clear();
        Set::drop_unused_wakes();
    }
}
