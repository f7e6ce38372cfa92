//! The loops that move the bytes: one write for each buffer.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::Args;
use super::aio::Pipeline;
use super::buffer::Buffer;
use super::meter::Meter;
use super::pattern::{Checker, Pattern};

/// What this end does with the connection.
enum Mode {
    SendInput(File),
    ReceiveOutput(File),
    Source,
    Sink,
    AsyncSource(Pipeline),
    AsyncSink(Pipeline),
    Ping,
    /// Echoing half a message while the peer still writes the rest deadlocks once messages outgrow the socket's
    /// buffers. So an echo that was given a length waits for whole messages.
    Echo {
        whole_messages: bool,
    },
}

/// Everything is prepared before the connection is made, so that no set-up is timed.
pub struct Job {
    mode: Mode,
    count: u64,
    buffer: Buffer,
    /// With `--verify`, the sender makes each buffer afresh: a lane that reads it late then delivers wrong bytes.
    pattern: Option<Pattern>,
    checker: Option<Checker>,
}

impl Job {
    pub fn new(args: &Args) -> Result<Job> {
        // A `File`, because std's own handles would cut the data into lines or small reads.
        let unbuffered = |stream: &dyn AsFd| stream.as_fd().try_clone_to_owned().map(File::from);
        let buffer = || Buffer::new(args.length(), args.fresh);
        let pipeline = || Pipeline::new((0..args.depth.unwrap_or(1)).map(|_| buffer()).collect::<Result<_>>()?);
        let mode = match (args.transmit, args.round_trip, args.uses_pattern()) {
            (true, ..) if args.depth.is_some() => Mode::AsyncSource(pipeline()?),
            (false, ..) if args.depth.is_some() => Mode::AsyncSink(pipeline()?),
            (true, true, _) => Mode::Ping,
            (false, true, _) => Mode::Echo { whole_messages: args.has_length() },
            (true, _, true) => Mode::Source,
            (false, _, true) => Mode::Sink,
            (true, ..) => Mode::SendInput(unbuffered(&io::stdin()).context("cannot use stdin")?),
            (false, ..) => Mode::ReceiveOutput(unbuffered(&io::stdout()).context("cannot use stdout")?),
        };
        let pattern = (args.verify && args.transmit).then(Pattern::new);
        let checker = (args.verify && (args.receive || args.round_trip)).then(Checker::new);
        Ok(Job { mode, count: args.count(), buffer: buffer()?, pattern, checker })
    }

    pub fn run(&mut self, stream: &mut TcpStream, meter: &mut Meter) -> Result<()> {
        let buffer = &mut self.buffer;
        let mut refill = |buffer: &mut Buffer, remaining: u64| {
            buffer
                .renew()
                .map(|()| self.pattern.iter_mut().for_each(|pattern| pattern.fill(buffer.bytes(), remaining == 0)))
        };
        let mut check = |bytes: &[u8]| self.checker.as_mut().map_or(Ok(()), |checker| checker.check(bytes));
        match &mut self.mode {
            Mode::SendInput(input) => {
                drain(input, buffer, false, meter, |bytes| stream.write_all(bytes).context("cannot send"))?;
                await_close(stream)?;
            }
            Mode::ReceiveOutput(output) => {
                drain(stream, buffer, false, meter, |bytes| output.write_all(bytes).context("cannot write to stdout"))?;
            }
            Mode::Source => {
                for remaining in (0..self.count).rev() {
                    refill(buffer, remaining)?;
                    stream.write_all(buffer.bytes()).context("cannot send")?;
                    meter.count(buffer.bytes().len());
                }
                await_close(stream)?;
            }
            Mode::AsyncSource(pipeline) => {
                pipeline.send(stream, self.count, refill, |length| meter.count(length))?;
                await_close(stream)?;
            }
            Mode::AsyncSink(pipeline) => {
                pipeline.receive(stream, |bytes| check(bytes).map(|()| meter.count(bytes.len())))?
            }
            Mode::Sink => drain(stream, buffer, false, meter, check)?,
            Mode::Ping => {
                for remaining in (0..self.count).rev() {
                    refill(buffer, remaining)?;
                    ping(stream, buffer.bytes(), meter)?;
                    check(buffer.bytes())?;
                }
                await_close(stream)?;
            }
            Mode::Echo { whole_messages } => drain(&*stream, buffer, *whole_messages, meter, |bytes| {
                check(bytes)?;
                (&*stream).write_all(bytes).context("cannot send")
            })?,
        }
        self.checker.as_ref().map_or(Ok(()), Checker::finish)
    }
}

/// Hands what `source` gives to `consume` until it ends: each read, or with `whole` each full buffer.
fn drain(
    mut source: impl Read,
    buffer: &mut Buffer,
    whole: bool,
    meter: &mut Meter,
    mut consume: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    loop {
        let least = if whole { buffer.bytes().len() } else { 1 };
        let length = read_at_least(&mut source, buffer.bytes(), least).context("cannot read")?;
        if length == 0 {
            return Ok(());
        }
        consume(&buffer.bytes()[..length])?;
        buffer.renew()?;
        meter.count(length);
    }
}

fn ping(stream: &mut TcpStream, buffer: &mut [u8], meter: &mut Meter) -> Result<()> {
    let sent_at = Instant::now();
    stream.write_all(buffer).context("cannot send")?;
    let echoed = read_at_least(stream, buffer, buffer.len()).context("cannot read the echo")?;
    meter.record_round_trip(sent_at.elapsed());
    ensure!(echoed == buffer.len(), "the receiver closed the connection before it had echoed everything");
    meter.count(echoed);
    Ok(())
}

/// Gives fewer than `least` bytes only at the end of the stream.
fn read_at_least(source: &mut impl Read, buffer: &mut [u8], least: usize) -> io::Result<usize> {
    let mut filled = 0;
    while filled < least {
        match source.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(length) => filled += length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}

/// Waits for the receiver to close, so that the time covers delivery and not just buffering.
fn await_close(stream: &mut TcpStream) -> Result<()> {
    let closed = stream.shutdown(Shutdown::Write).and_then(|()| io::copy(stream, &mut io::sink()));
    closed.map(drop).context("the receiver did not take everything")
}
