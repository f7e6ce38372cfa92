//! The library's account of a connection, as a report line gives it.

use std::net::SocketAddr;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
pub struct Account {
    pub program: String,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub lane: String,
    pub fabric: Option<String>,
    pub reason: Option<String>,
    pub detail: Option<String>,
    pub sent: Bytes,
    pub received: Bytes,
    pub cache: Cache,
}

/// How many zero-copy buffers were found registered already, and how many were not.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Cache {
    pub hits: u64,
    pub misses: u64,
}

/// Bytes by the way that they went.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Bytes {
    pub tcp: u64,
    pub bcopy: u64,
    pub zcopy: u64,
}

impl Bytes {
    pub fn by_path(self) -> [(&'static str, u64); 3] {
        [("tcp", self.tcp), ("bcopy", self.bcopy), ("zcopy", self.zcopy)]
    }

    pub fn total(self) -> u64 {
        self.tcp.saturating_add(self.bcopy).saturating_add(self.zcopy)
    }
}

impl AddAssign for Bytes {
    fn add_assign(&mut self, more: Self) {
        self.tcp = self.tcp.saturating_add(more.tcp);
        self.bcopy = self.bcopy.saturating_add(more.bcopy);
        self.zcopy = self.zcopy.saturating_add(more.zcopy);
    }
}
