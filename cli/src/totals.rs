//! A process's totals, as its library gives them.

use std::io;

use serde::{Deserialize, Serialize};
use sidelane_core::wire::inspect::ASK_TOTALS;

use crate::account::Bytes;
use crate::process::{Network, Process};

#[derive(Deserialize, Serialize)]
pub struct Totals {
    #[serde(skip_deserializing)]
    pub pid: i32,
    pub program: String,
    pub drained: bool,
    pub sent: Bytes,
    pub received: Bytes,
    pub switches: u64,
    pub hand_backs: u64,
    pub memory: Memory,
    pub connections: Vec<Connections>,
}

/// The bytes that its lanes hold now.
#[derive(Deserialize, Serialize)]
pub struct Memory {
    pub shared: u64,
    pub locked: u64,
}

/// Those with one lane and one reason.
#[derive(Deserialize, Serialize)]
pub struct Connections {
    pub lane: String,
    pub reason: Option<String>,
    pub open: u64,
    pub closed: u64,
}

impl Totals {
    /// `None` if the process has no background thread.
    pub fn of(process: &Process, network: &Network) -> io::Result<Option<Self>> {
        let mut totals = None;
        process.ask(network, ASK_TOTALS, |line| {
            totals = Some(serde_json::from_str::<Self>(line)?);
            Ok(())
        })?;
        Ok(totals.map(|totals| Self { pid: process.pid, ..totals }))
    }
}
