//! A real `Stream` whose peer does whatever the fuzzer says, on TCP and on the lane.

mod socket;
mod subject;

pub use subject::{Input, PAYLOAD, Peer, RING_SIZE, Subject};
