//! A descriptor that any thread can make readable.

use rustix::event::{EventfdFlags, eventfd};

use super::Result;
use super::fd::{self, Fd};
use super::private::PrivateFd;

pub struct EventFd(PrivateFd);

impl EventFd {
    pub fn new() -> Result<Self> {
        PrivateFd::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)).map(Self)
    }

    pub fn fd(&self) -> Fd {
        self.0.get()
    }

    pub fn set(&self) {
        set(self.fd());
    }

    pub fn clear(&self) {
        let _ = fd::read(self.fd(), &mut [0; 8]);
    }
}

/// [`EventFd::set`], for a signal handler that has only the number.
pub fn set(eventfd: Fd) {
    let _ = fd::write(eventfd, &1u64.to_ne_bytes());
}
