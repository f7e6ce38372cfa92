//! The time of day, as the log and the report give it.

use std::fmt;

use crate::sys::clock;

/// An RFC 3339 time. gmtime_r would take glibc's time zone lock, which a forked child may find held.
pub struct Utc {
    pub(super) seconds: i64,
    pub(super) micros: u32,
}

impl Utc {
    pub fn now() -> Self {
        let now = clock::time_of_day();
        Self { seconds: now.tv_sec, micros: now.tv_nsec as u32 / 1000 }
    }
}

impl fmt::Display for Utc {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let leap_days = |year: i64| i64::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0));
        let (mut day, second) = (self.seconds / 86_400, self.seconds % 86_400);
        let mut year = 1970;
        while day >= 365 + leap_days(year) {
            day -= 365 + leap_days(year);
            year += 1;
        }
        let mut month = 1;
        for length in [31, 28 + leap_days(year), 31, 30, 31, 30, 31, 31, 30, 31, 30] {
            if day < length {
                break;
            }
            day -= length;
            month += 1;
        }
        let (hour, minute, second) = (second / 3600, second / 60 % 60, second % 60);
        write!(out, "{year}-{month:02}-{:02}T{hour:02}:{minute:02}:{second:02}.{:06}Z", day + 1, self.micros)
    }
}
