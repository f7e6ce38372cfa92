//! The `sidelane` command, run as a user would run it.

mod rules;
mod run;
mod sandbox;
mod ttcp;
