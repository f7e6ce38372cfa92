//! Sockets that come from another program: over an exec, or by SCM_RIGHTS.

use libc::{IPPROTO_TCP, SOL_SOCKET};

use super::descriptors::evict;
use super::opening::{may_follow, track};
use crate::connection::ownership::{Giver, INHERITED_NUMBERS, has_known_holders};
use crate::connection::{self, Options, census_of, table};
use crate::rules::Role;
use crate::setup;
use crate::stream::{Start, TcpOffsets};
use crate::sys::fd::Fd;
use crate::sys::poll::{self, Events, PollEntry};
use crate::sys::thread::{Section, Thread};
use crate::sys::{fd, holders, net, process};
use crate::transport::Endpoints;

fn is_tcp(fd: Fd) -> bool {
    net::option(fd, SOL_SOCKET, libc::SO_PROTOCOL) == Ok(IPPROTO_TCP)
}

/// Follows the connections that the program has got over its exec. Most programs pay one poll for this.
pub fn inherit() {
    const BLOCK: usize = INHERITED_NUMBERS as usize;
    let mut sockets = Vec::new();
    for first in (0..).step_by(BLOCK).take_while(|_| !setup::is_confined()) {
        let mut entries: [_; BLOCK] =
            std::array::from_fn(|index| PollEntry::new(Fd(first + index as i32), Events::empty()));
        let is_polled = poll::wait(&mut entries, Some(std::time::Duration::ZERO)).is_ok();
        let is_open = |entry: &&PollEntry| is_polled && !entry.found.contains(Events::NVAL) && !entry.fd.is_standard();
        sockets.extend(entries.iter().filter(is_open).map(|entry| entry.fd).filter(|&fd| is_tcp(fd)));
        if !entries[BLOCK / 2..].iter().any(|entry| is_open(&entry)) {
            break;
        }
    }
    if sockets.is_empty() {
        return;
    }
    let parent = process::parent();
    // A service manager keeps its copy, and promises by these variables to leave it alone.
    let number = |name| std::env::var(name).ok().and_then(|text| text.parse::<i32>().ok());
    let activated = number("LISTEN_FDS").filter(|_| number("LISTEN_PID") == Some(setup::pid())).unwrap_or(0);
    let standard = [0, 1, 2].map(|number| fd::inode(Fd(number)));
    for fd in sockets.into_iter().filter(|&fd| !table::is_tracked(fd) && !standard.contains(&fd::inode(fd))) {
        adopt(fd, Giver::Ancestor { parent }, fd.0 - 3 < activated);
    }
}

/// `fd` has come over the unix socket `line`, by a call with these flags.
pub(super) fn receive(line: Fd, fd: Fd, flags: i32) {
    if Thread::current().is_inside() || setup::stands_aside() {
        return;
    }
    evict(fd);
    if flags & libc::MSG_PEEK == 0 && !fd.is_standard() && is_tcp(fd) {
        adopt(fd, Giver::Sender { maker: net::peer_process(line) }, false);
    }
}

/// Gives `None` if it has taken no ticket. Any socket that is not followed keeps its ticket, and so keeps all other holders on TCP.
fn adopt(fd: Fd, giver: Giver, is_vouched_for: bool) -> Option<()> {
    let census = census_of(fd)?;
    let local = net::local_address(fd)?;
    let endpoints = Endpoints { role: census.role, local, peer: net::peer_address(fd, local)? };
    let may_be_relayed = giver.may_be_relay(fd);
    if let Some(known) = connection::find(endpoints, fd::inode(fd)?) {
        known.update(|connection| {
            connection.add_descriptor(fd);
            if may_be_relayed {
                connection.ownership.doubt_holders(fd);
            }
        });
        return matches!(giver, Giver::Sender { .. }).then(|| giver.take_ticket(fd))?;
    }
    let address = if census.role == Role::Server { local } else { endpoints.peer };
    let start = setup::get().judge(census.role, address, false).ok()?;
    // Its first bytes may wait for a lane. It cannot require one, since its giver may be in the way.
    let start =
        if start != Start::Lazy && census.offsets == TcpOffsets::default() { Start::Eager } else { Start::Lazy };
    let section = Section::enter();
    let (Giver::Ancestor { parent: other } | Giver::Sender { maker: other }) = giver;
    let can_be_sure = is_vouched_for || (has_known_holders(fd) && !may_be_relayed) || holders::can_inspect(other);
    drop(section);
    (can_be_sure && setup::vetoed().is_none() && may_follow()).then_some(())?;
    track(fd, || Options::new(fd, false, fd::is_nonblocking(fd)))?.update(|connection| {
        connection.begin(endpoints, Ok(start));
        connection.io.options.may_linger = true;
        connection.ownership.inherit(&mut connection.io, giver);
        if is_vouched_for {
            connection.ownership.trust_holders(&connection.io);
        }
        if may_be_relayed {
            connection.ownership.doubt_holders(fd);
        }
    });
    giver.take_ticket(fd)
}
