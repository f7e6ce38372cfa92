//! The time of day, as the log and the report give it.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Serialize, Serializer};

/// Displays in RFC 3339, with microseconds. It takes no lock: gmtime_r would take glibc's time zone lock, which a
/// forked child may find held.
pub struct Utc(pub(super) SystemTime);

impl Utc {
    /// A faked clock may be before 1970 or after 9999, which humantime cannot show.
    pub fn now() -> Self {
        const END_OF_9999: u64 = 253_402_300_799;
        Self(SystemTime::now().clamp(UNIX_EPOCH, UNIX_EPOCH + Duration::from_secs(END_OF_9999)))
    }
}

impl fmt::Display for Utc {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_micros(self.0).fmt(out)
    }
}

impl Serialize for Utc {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}
