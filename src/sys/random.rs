//! The kernel's random numbers.

use rustix::fs::{self, Mode, OFlags};
use rustix::rand::{GetRandomFlags, getrandom};

use super::clock::Instant;
use super::fd::{self, TransientFd};

pub fn bytes<const N: usize>() -> Option<[u8; N]> {
    let mut bytes = [0; N];
    let mut fill = || getrandom(&mut bytes[..], GetRandomFlags::NONBLOCK) == Ok(N);
    // Soon after boot, a read of this device makes the kernel gather entropy, and unlike getrandom never waits for ever.
    let stir = || {
        let device = TransientFd::open(|| fs::openat(fs::CWD, c"/dev/urandom", OFlags::CLOEXEC, Mode::empty()));
        device.and_then(|device| fd::read(device.get(), &mut [0])).is_ok()
    };
    (fill() || (stir() && fill())).then_some(bytes)
}

/// A number for a socket's name, which must differ from others' and need not be secret.
pub fn name_part() -> u64 {
    bytes().map_or_else(|| Instant::now().0, u64::from_ne_bytes)
}
