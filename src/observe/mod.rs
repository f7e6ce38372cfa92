//! What the library tells the outside world.

mod counts;
pub mod json;
pub mod logger;
pub mod report;
pub mod report_file;
pub mod tap;
pub mod text;
pub mod time;
pub mod totals;

pub use counts::Counts;
