//! The address at which a process's background thread is asked for a socket that it shares.

use once_cell::race::OnceBox;

use crate::setup;
use crate::sys::{net, random};

/// Process ids repeat across pid namespaces, so 38 random bits come before the id's 22.
/// Forked relatives have those in common.
#[derive(Clone, Copy)]
pub(super) struct Mailbox(pub u64);

impl Mailbox {
    const ID_BITS: u32 = 22;
    /// In place of a connection's index.
    pub const SHARED_SET: u32 = u32::MAX;

    pub fn own() -> Self {
        Self::of_relative(setup::pid())
    }

    pub fn of_relative(process: i32) -> Self {
        static FAMILY: OnceBox<u64> = OnceBox::new();
        Self(*FAMILY.get_or_init(|| Box::new(random::name_part() >> 26)) << Self::ID_BITS | process as u64)
    }

    pub fn family(self) -> u64 {
        self.0 >> Self::ID_BITS
    }

    pub fn name(self) -> String {
        format!("sidelane/process/{:016x}", self.0)
    }

    /// Tells the process that another uses one of its epoll sets.
    pub fn tell_of_shared_set(self) {
        self.ask_for(Self::SHARED_SET);
    }

    /// Asks the process to let go of the connection that it has under `index`.
    pub fn ask_for(self, index: u32) {
        let _ = net::send_datagram(&self.name(), &index.to_ne_bytes());
    }
}
