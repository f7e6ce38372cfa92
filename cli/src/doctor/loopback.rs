//! Tests a device, by making a lane from one of its addresses to itself and moving bytes through that.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::thread::sleep;
use std::time::{Duration, Instant};

use sidelane_core::config::Settings;
use sidelane_core::lane::Lane;
use sidelane_core::rules::Role;
use sidelane_core::sys::buffers::{Sink, Source};
use sidelane_core::transport::{Endpoints, LaneParams, Outcome, Rdma, Transport};
use sidelane_core::wire::{Flags, Reason, Status};

/// More than the smallest ring holds, and more than one packet.
pub const BYTES: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_micros(200);

pub fn prove(ip: IpAddr, settings: &Settings) -> Result<(), Reason> {
    // A lane is identified by its addresses, so reserve a port that no other connection has.
    let reserved = TcpListener::bind((ip, 0)).or(Err(Reason::NoRdmaRoute))?;
    let address = reserved.local_addr().or(Err(Reason::NoRdmaRoute))?;
    let deadline = Instant::now() + PATIENCE;
    let [mut sender, mut receiver] = meet(address, settings, deadline)?;
    // Send a status too, since some devices use another operation for control messages than for payload.
    sender.publish(Status { flags: Flags::LIVE, ..Status::default() });
    let sent: Vec<u8> = (0..BYTES).map(|index| (index % 251) as u8).collect();
    let mut received = vec![0; BYTES];
    let mut source = Source::new(&sent);
    let mut sink = Sink::new(&mut received);
    while sink.remaining() != 0 || !receiver.refresh().contains(Flags::LIVE) {
        if (sender.refresh() | receiver.refresh()).intersects(Flags::DOWN | Flags::BROKEN) || Instant::now() > deadline
        {
            return Err(Reason::LinkDown);
        }
        sender.write(&mut source);
        receiver.read(&mut sink, false);
        sleep(PAUSE);
    }
    if received == sent { Ok(()) } else { Err(Reason::LinkDown) }
}

fn meet(address: SocketAddr, settings: &Settings, deadline: Instant) -> Result<[Box<dyn Lane>; 2], Reason> {
    let start = |role| {
        let endpoints = Endpoints { role, local: address, peer: address };
        Rdma.start(&LaneParams::new(endpoints, settings.clone()))
    };
    // The client goes first, so that it is listening when the server connects to it.
    let mut meetings = [start(Role::Client)?, start(Role::Server)?];
    let mut lanes = [None, None];
    while Instant::now() < deadline {
        for (meeting, lane) in meetings.iter_mut().zip(&mut lanes).filter(|(_, lane)| lane.is_none()) {
            match meeting.step() {
                Outcome::Found(found) => *lane = Some(found),
                Outcome::Failed(reason) => return Err(reason),
                Outcome::Retry | Outcome::Waiting => {}
            }
        }
        if let [Some(client), Some(server)] = lanes {
            return Ok([client, server]);
        }
        sleep(PAUSE);
    }
    Err(Reason::LinkDown)
}
