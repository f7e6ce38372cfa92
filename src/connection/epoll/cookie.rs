//! What the library puts in the kernel's epoll sets in place of the program's data.

use crate::sys::fd::Fd;
/// The data of an event that is the library's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cookie {
    Wake,
    Socket(Fd),
    /// The connection's index.
    Bell(u32),
    /// The index of a connection whose registration has outlived its descriptor.
    Detached(u32),
}

impl Cookie {
    // Bits 22..64 the tag, which is no address and no small number; 20..22 the kind; 0..20 the value.
    const TAG: u64 = 0xa51d_e1a9_e5c0_0000;

    pub fn encode(self) -> u64 {
        Self::TAG
            | match self {
                Self::Wake => 0,
                Self::Socket(fd) => 1 << 20 | fd.0 as u64,
                Self::Bell(index) => 2 << 20 | u64::from(index),
                Self::Detached(index) => 3 << 20 | u64::from(index),
            }
    }

    #[inline]
    pub fn decode(data: u64) -> Option<Self> {
        let value = data as u32 & 0xf_ffff;
        match (data ^ Self::TAG) >> 20 {
            0 => Some(Self::Wake),
            1 => Some(Self::Socket(Fd(value as i32))),
            2 => Some(Self::Bell(value)),
            3 => Some(Self::Detached(value)),
            _ => None,
        }
    }
}
