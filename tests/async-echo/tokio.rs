//! Echoes on one connection: tokio-echo PORT. All its calls go through libc.

use std::net::Ipv4Addr;

use tokio::net::TcpListener;

fn main() -> std::io::Result<()> {
    let port = std::env::args().nth(1).and_then(|port| port.parse().ok()).expect("the argument is a port");
    tokio::runtime::Builder::new_multi_thread().enable_io().build()?.block_on(async {
        let (mut stream, _) = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await?.accept().await?;
        stream.set_nodelay(true)?;
        let (mut reader, mut writer) = stream.split();
        tokio::io::copy(&mut reader, &mut writer).await.map(drop)
    })
}
