//! Wraps payload in TCP segments, so that dissectors can follow and reassemble the streams.

use std::collections::HashMap;
use std::io::Write;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use etherparse::{PacketBuilder, TcpHeader, TcpOptionElement};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use sidelane_core::wire::inspect::Packet;

const HOP_LIMIT: u8 = 64;
/// The largest window, so that a long stream in one direction is not marked as filling it.
const WINDOW_SCALE: u8 = 14;

pub struct Capture<W: Write> {
    file: PcapWriter<W>,
    /// The latest connection between each pair of addresses.
    known: HashMap<(SocketAddr, SocketAddr), u64>,
    frame: Vec<u8>,
}

/// One end of a connection, and the sequence number of its next byte.
type End = (SocketAddr, u32);

impl<W: Write> Capture<W> {
    pub fn new(output: W) -> Result<Self> {
        let file = PcapWriter::with_header(output, PcapHeader { datalink: DataLink::RAW, ..PcapHeader::default() })?;
        Ok(Self { file, known: HashMap::new(), frame: Vec::new() })
    }

    /// A dropped packet leaves a gap in the sequence numbers, which Wireshark shows as a segment not captured.
    pub fn write(&mut self, packet: &Packet, payload: &[u8]) -> Result<()> {
        // Each connection has its own first sequence number, or a reused port would look like a retransmission.
        let first = (packet.connection as u32).wrapping_mul(0x9e37_79b9);
        let (from, to) = if packet.is_sent { (packet.local, packet.peer) } else { (packet.peer, packet.local) };
        let from = (from, first.wrapping_add(packet.offset as u32));
        let to = (to, first.wrapping_add(packet.other_offset as u32));
        let time = Duration::from_nanos(packet.time);
        if self.known.insert((packet.local, packet.peer), packet.connection) != Some(packet.connection) {
            let (client, server) = if packet.is_sent == packet.is_client { (from, to) } else { (to, from) };
            self.handshake(time, client, server)?;
        }
        let mut header = header(from, to);
        header.psh = true;
        self.segment(time, from, to, header, payload)
    }

    /// Writes a made-up TCP handshake, which tells dissectors which end is the server.
    fn handshake(&mut self, time: Duration, client: End, server: End) -> Result<()> {
        for (from, to, acknowledges) in [(client, server, false), (server, client, true)] {
            let mut syn = header((from.0, from.1.wrapping_sub(1)), if acknowledges { to } else { (to.0, 0) });
            syn.syn = true;
            syn.ack = acknowledges;
            syn.set_options(&[TcpOptionElement::WindowScale(WINDOW_SCALE)])?;
            self.segment(time, from, to, syn, &[])?;
        }
        self.segment(time, client, server, header(client, server), &[])
    }

    fn segment(&mut self, time: Duration, from: End, to: End, header: TcpHeader, payload: &[u8]) -> Result<()> {
        let builder = match (from.0.ip(), to.0.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT),
            (from, to) => PacketBuilder::ipv6(widen(from).octets(), widen(to).octets(), HOP_LIMIT),
        };
        self.frame.clear();
        builder.tcp_header(header).write(&mut self.frame, payload)?;
        self.file.write_packet(&PcapPacket::new(time, self.frame.len() as u32, &self.frame[..])?)?;
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.file.flush()?)
    }
}

fn header(from: End, to: End) -> TcpHeader {
    let mut header = TcpHeader::new(from.0.port(), to.0.port(), from.1, u16::MAX);
    header.ack = true;
    header.acknowledgment_number = to.1;
    header
}

fn widen(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}
