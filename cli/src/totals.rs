//! Asks a process's library for its totals.

use std::io;

use serde::ser::{Serialize, SerializeMap, Serializer};
use sidelane_core::observe::totals::Totals;
use sidelane_core::wire::inspect::ASK_TOTALS;

use crate::process::{Network, Process};

pub struct ProcessTotals {
    /// As the command sees it. A process in a container knows itself by another.
    pub pid: i32,
    pub totals: Totals,
}

/// `stat --totals --json` has `memory` before `connections`, and the library's answer has it after.
impl Serialize for ProcessTotals {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Totals { program, drained, sent, received, switches, hand_backs, connections, memory } = &self.totals;
        let mut object = out.serialize_map(None)?;
        object.serialize_entry("pid", &self.pid)?;
        object.serialize_entry("program", program)?;
        object.serialize_entry("drained", drained)?;
        object.serialize_entry("sent", sent)?;
        object.serialize_entry("received", received)?;
        object.serialize_entry("switches", switches)?;
        object.serialize_entry("hand_backs", hand_backs)?;
        object.serialize_entry("memory", memory)?;
        object.serialize_entry("connections", connections)?;
        object.end()
    }
}

impl ProcessTotals {
    /// `None` if the process has no background thread.
    pub fn of(process: &Process, network: &Network) -> io::Result<Option<Self>> {
        let mut totals = None;
        process.ask(network, ASK_TOTALS, |line| {
            totals = Some(serde_json::from_str(line)?);
            Ok(())
        })?;
        Ok(totals.map(|totals| Self { pid: process.pid, totals }))
    }
}
