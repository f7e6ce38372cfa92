//! Turns a bad address of the program's into EFAULT.
//!
//! The program's memory is reached through [`copy`], a routine in assembly. If one of its instructions faults, the
//! library's handler for SIGSEGV and SIGBUS resumes it at a failing return. So a good address pays for no test.

mod catcher;
mod check;
mod routine;

pub use catcher::{
    SIGNALS, Unblocked, arm, exchange_action, hides_ignored_signal, retire, reveal_action, with_ignored_signals,
};
pub use check::{check_readable, check_writable, read, write};
pub use routine::{CAN_STREAM, copy, stream};
