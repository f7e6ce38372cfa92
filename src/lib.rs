//! The logic behind `libsidelane.so`. It exports no libc name: the shim does that, and calls in here.
//!
//! A module uses only those below it.
//!
//! | Module | Job |
//! |---|---|
//! | [`process`] | Fork, exec, exit, signal handlers, and changes of credentials. |
//! | [`socket`] | What each call on a descriptor means: creating, blocking transfers, options, closing, escapes. |
//! | [`readiness`] | poll, select and epoll; spin, then sleep. |
//! | [`driver`] | Joins a stream to its TCP socket, its descriptors and the background thread. |
//! | [`stream`] | One connection's state machine: switch, hand-back, close. No descriptors, no clock. |
//! | [`lane`] | The transport trait, with rdma and shm. |
//! | [`config`], [`rules`] | The rule file and the variables. |
//! | [`observe`] | Counters, the log and the report. |
//! | [`wire`] | Every message, reason and shared-memory layout. |
//! | [`sys`] | Raw system calls, locks, and lazily loaded verbs. |

pub mod config;
pub mod device;
pub mod driver;
pub mod lane;
pub mod link;
pub mod observe;
pub mod process;
pub mod readiness;
pub mod rules;
pub mod socket;
pub mod stream;
pub mod sys;
pub mod transport;
pub mod wire;
