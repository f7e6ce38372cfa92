//! Everything that one end of a connection shows the other. A release that changes any of it raises [`VERSION`].

mod address;
pub mod atomic;
pub mod folder;
pub mod inspect;
pub mod iwarp;
pub mod networks;
pub mod rdma;
mod reason;
mod record;
pub mod shm;
mod status;
#[cfg(test)]
mod tests;

pub use address::{WireAddress, WireIp};
pub use reason::Reason;
pub use record::{Nonce, Record};
pub use status::{Flags, Status};

/// Part of every rendezvous, so ends of different versions never meet, and stay on TCP.
pub const VERSION: u8 = 2;

/// The ring sizes that an end accepts from its peer.
pub fn is_ring_size(size: usize) -> bool {
    size.is_power_of_two() && (16 << 10..=2 << 20).contains(&size)
}
