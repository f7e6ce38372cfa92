//! Echoes on one connection: async-echo PORT. Its reads and writes go through libc, and its waits do not.

use std::net::{Ipv4Addr, TcpListener};

use async_io::Async;

fn main() -> std::io::Result<()> {
    let port = std::env::args().nth(1).and_then(|port| port.parse().ok()).expect("the argument is a port");
    async_io::block_on(async {
        let (stream, _) = Async::new(TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?)?.accept().await?;
        futures_lite::io::copy(&stream, &mut &stream).await.map(drop)
    })
}
