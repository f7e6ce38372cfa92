//! The logic behind `libsidelane.so`.

pub mod config;
pub mod observe;
pub mod rules;
