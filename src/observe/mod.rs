//! What the library tells the outside world.

mod counts;
pub mod logger;
pub mod report;
pub mod tap;
pub mod text;

pub use counts::Counts;
