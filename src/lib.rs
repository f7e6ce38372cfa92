//! The logic behind `libsidelane.so`. It exports no libc name: the shim does that, and calls in here.
//!
//! A module uses only those below it. docs/architecture.md describes each, and follows a send, a receive and a switch.
//!
//! | Module | Job |
//! |---|---|
//! | [`process`] | Fork, exec, exit, signal handlers, and changes of credentials. |
//! | [`socket`] | What each call on a descriptor means. |
//! | [`readiness`] | poll, select and epoll, and the loop of a call that waits. |
//! | [`service`] | The background thread. |
//! | [`connection`] | One socket's state, and the operations on it. None of them waits. |
//! | [`setup`] | What is the same for all of a process's connections. |
//! | [`raw_calls`] | The scan for code that makes system calls past the hooks. |
//! | [`stream`] | The protocol: switch, hand-back and close. It has no descriptor and no clock. |
//! | [`transport`] | How two ends find each other and make a lane: shm, then rdma. |
//! | [`lane`] | One stream's rings. |
//! | [`link`] | What is known of one peer. |
//! | [`device`] | Verbs behind a trait. |
//! | [`config`], [`rules`] | The variables and the rule file. |
//! | [`observe`] | Counters, the log, the report and the tap. |
//! | [`wire`] | Every message, reason and shared-memory layout. |
//! | [`sys`] | System calls, locks, and the library's own descriptors and threads. |
//! | [`durations`] | Every fixed duration, with its reason. |

#![deny(unsafe_code)]

pub mod config;
pub mod connection;
pub mod device;
pub mod durations;
pub mod lane;
pub mod link;
pub mod observe;
pub mod process;
pub mod raw_calls;
pub mod readiness;
pub mod rules;
pub mod service;
pub mod setup;
pub mod socket;
pub mod stream;
pub mod sys;
pub mod transport;
pub mod wire;
