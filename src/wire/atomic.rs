//! The atomics of memory shared with a peer. `tests/loom` puts loom's in this module's place.

pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};
