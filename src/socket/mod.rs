//! What each call on a descriptor means.
