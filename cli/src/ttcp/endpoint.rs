//! Makes connections. Every call goes through libc, where the library sees it.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};

use anyhow::{Context, Result, ensure};
use socket2::{Domain, Socket, Type};

use super::Args;

pub fn connect(args: &Args) -> Result<TcpStream> {
    let host = args.host.as_deref().context("-t needs a host")?;
    TcpStream::connect(&resolve(host, args)?[..]).map_err(|error| {
        let hint = match error.kind() {
            io::ErrorKind::ConnectionRefused => "; is `sidelane ttcp -r` running there?",
            _ => "",
        };
        anyhow::anyhow!("cannot connect to {host} port {}: {error}{hint}", args.port)
    })
}

pub fn listener(args: &Args) -> Result<TcpListener> {
    let any_v4 = (Ipv4Addr::UNSPECIFIED, args.port).into();
    let any_v6 = (Ipv6Addr::UNSPECIFIED, args.port).into();
    let listener = match &args.host {
        Some(host) => listen(resolve(host, args)?[0], args.ipv6),
        None if args.ipv4 => listen(any_v4, false),
        None => match listen(any_v6, args.ipv6) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) && !args.ipv6 => listen(any_v4, false),
            outcome => outcome,
        },
    };
    let listener = listener.with_context(|| format!("cannot listen on port {}", args.port))?;
    // One write, so that a script that waits for this line never reads half of it.
    let ready = format!("ttcp-r: listening on {}\n", listener.local_addr()?);
    eprint!("{ready}");
    Ok(listener)
}

fn listen(address: SocketAddr, only_v6: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(only_v6)?;
    }
    socket.bind(&address.into())?;
    socket.listen(1)?;
    Ok(socket.into())
}

/// Gives at least one address.
fn resolve(host: &str, args: &Args) -> Result<Vec<SocketAddr>> {
    ensure!(host.parse::<SocketAddr>().is_err(), "{host} has a port in it; give the port with -p");
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    let found = (bare, args.port).to_socket_addrs().with_context(|| format!("cannot resolve {host}"))?;
    let wanted: Vec<_> = found.filter(|address| if address.is_ipv4() { !args.ipv6 } else { !args.ipv4 }).collect();
    ensure!(!wanted.is_empty(), "{host} has no {} address", if args.ipv6 { "IPv6" } else { "IPv4" });
    Ok(wanted)
}
