//! rdma-sys builds its bindings with bindgen 0.59, which panics under libclang 16 and later.
//!
//! Cargo patches a dependency only with a version that matches, so this crate has the old number and the new code.

pub use current::*;
