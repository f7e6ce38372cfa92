//! The kernel's random numbers.

use std::io::Read;

use rustix::rand::{GetRandomFlags, getrandom};

use super::clock::Instant;
use super::thread::without_cancellation;

pub fn bytes<const N: usize>() -> Option<[u8; N]> {
    let mut bytes = [0; N];
    let mut fill = || getrandom(&mut bytes[..], GetRandomFlags::NONBLOCK) == Ok(N);
    // Soon after boot, a read of this device makes the kernel gather entropy, and unlike getrandom never waits for ever.
    let stir = || without_cancellation(|| std::fs::File::open("/dev/urandom")?.read(&mut [0])).is_ok();
    (fill() || (stir() && fill())).then_some(bytes)
}

/// A number for a socket's name, which must differ from others' and need not be secret.
pub fn name_part() -> u64 {
    bytes().map_or_else(|| Instant::now().0, u64::from_ne_bytes)
}
