//! The address at which a process's background thread hears that a forked relative uses one of its epoll sets.

use once_cell::race::OnceBox;

use crate::setup;
use crate::sys::{net, random};

/// Process ids repeat across pid namespaces, so 38 random bits come before the id's 22.
#[derive(Clone, Copy)]
pub(super) struct Mailbox(pub u64);

impl Mailbox {
    pub fn own() -> Self {
        static FAMILY: OnceBox<u64> = OnceBox::new();
        Self(*FAMILY.get_or_init(|| Box::new(random::name_part() >> 26)) << 22 | setup::pid() as u64)
    }

    pub fn name(self) -> String {
        format!("sidelane/process/{:016x}", self.0)
    }

    pub fn tell_of_shared_set(self) {
        let _ = net::send_datagram(&self.name(), &[0]);
    }
}
