//! The time of day, as the log and the report give it.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

/// Displays in RFC 3339, with microseconds. It takes no lock: gmtime_r would take glibc's time zone lock, which a
/// forked child may find held.
pub struct Utc(pub(super) SystemTime);

impl Utc {
    /// humantime panics before 1970, where a faked clock can be.
    pub fn now() -> Self {
        Self(SystemTime::now().max(UNIX_EPOCH))
    }
}

impl fmt::Display for Utc {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_micros(self.0).fmt(out)
    }
}
