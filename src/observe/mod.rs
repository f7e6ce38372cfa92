//! What the library tells the outside world.

pub mod log;
pub mod text;
