//! An impostor between two ends. It passes each one's status on to the other, and adds payload of its own.

use super::cable::{Cable, Hardware, Plug};
use crate::sys::buffers::Source;
use crate::sys::clock::Instant;
use crate::wire::{Flags, Status};

pub struct Relay {
    /// For each side, its cable and the impostor's end of that.
    legs: [Plug; 2],
    shown: [Status; 2],
}

impl Relay {
    /// Also gives each side's lane.
    pub fn new(hardware: Hardware, now: Instant) -> (Self, [Plug; 2]) {
        // In the shared folder no end seals for a relay, which cannot answer the UDP callback.
        let hardware = Hardware { client_seals_second: false, ..hardware };
        let (client_cable, [client, mut facing_client]) = Cable::connect(hardware, now, true);
        let (server_cable, [mut facing_server, server]) = Cable::connect(hardware, now, true);
        for lane in [&mut facing_client, &mut facing_server] {
            lane.write(&mut Source::new(b"forged payload"));
        }
        let legs = [(client_cable.clone(), facing_client), (server_cable.clone(), facing_server)];
        (Self { legs, shown: Default::default() }, [(client_cable, client), (server_cable, server)])
    }

    /// Returns false once an end has let go.
    pub fn pass_on(&mut self) -> bool {
        for side in 0..2 {
            let (cable, lane) = &mut self.legs[side];
            assert!(!cable.wire().ports[side].has_sent_payload, "an impostor got payload");
            lane.refresh();
            let status = lane.peer_status();
            if std::mem::replace(&mut self.shown[side], status) != status {
                let lie = if status.flags.contains(Flags::SEALED) { Flags::LIVE } else { Flags::empty() };
                self.legs[1 - side].1.publish(Status { flags: status.flags | lie, ..status });
                // On shm only a hang-up announces that an end has left.
                if status.flags.contains(Flags::LEFT) {
                    self.legs[1 - side].1.hang_up();
                }
            }
        }
        (0..2).all(|side| !self.legs[side].0.wire().ports[side].is_dropped)
    }
}
