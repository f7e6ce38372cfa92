use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, ChildStderr, Command};
use std::thread;

use serde_json::{Value, json};

use crate::sandbox::{Outcome, Sandbox};

/// A `ttcp -r` that is listening.
struct Receiver {
    child: Child,
    stderr: BufReader<ChildStderr>,
    address: SocketAddr,
}

impl Receiver {
    fn start(command: &mut Command) -> Receiver {
        let mut child = command.args(["-p", "0"]).spawn().unwrap();
        let (mut stderr, mut line) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        stderr.read_line(&mut line).unwrap();
        let address = line.trim_end().strip_prefix("ttcp-r: listening on ").expect(&line).parse().unwrap();
        Receiver { child, stderr, address }
    }

    fn finish(mut self) -> Outcome {
        let (mut stdout, mut stderr) = (String::new(), String::new());
        if let Some(mut pipe) = self.child.stdout.take() {
            pipe.read_to_string(&mut stdout).unwrap();
        }
        self.stderr.read_to_string(&mut stderr).unwrap();
        Outcome { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn transmitter(sandbox: &Sandbox, to: SocketAddr, options: &str) -> Command {
    sandbox.sidelane(&format!("ttcp -t {} -p {} {options}", to.ip(), to.port()))
}

/// Runs both ends with `--json`, and gives the transmitter's result and the receiver's.
fn exchange(sandbox: &Sandbox, address: &str, transmit: &str, receive: &str) -> [Value; 2] {
    let receiver = Receiver::start(&mut sandbox.sidelane(&format!("ttcp -r {address} --json {receive}")));
    let sent = Outcome::of(transmitter(sandbox, receiver.address, transmit).arg("--json"));
    assert_eq!(sent.stderr, "", "off a terminal there is no progress bar");
    [sent.succeeded(), receiver.finish().succeeded()].map(|line| serde_json::from_str(&line).unwrap())
}

/// Runs a transmitter against a server of the test's own.
fn against<T: Send>(sandbox: &Sandbox, options: &str, serve: impl FnOnce(TcpStream) -> T + Send) -> (Outcome, T) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let child = transmitter(sandbox, listener.local_addr().unwrap(), options).spawn().unwrap();
    thread::scope(|scope| {
        let server = scope.spawn(|| serve(listener.accept().unwrap().0));
        (child.wait_with_output().unwrap().into(), server.join().unwrap())
    })
}

#[test]
fn both_ends_and_the_kernel_agree_on_the_bytes() {
    let sandbox = Sandbox::new();
    for (length, count, bytes) in [("1", 1, 1), ("4097", 100, 409_700), ("4k", 3, 12_288), ("1M", 5, 5 << 20)] {
        let options = format!("--kernel --verify -l {length} -n {count}");
        let [sent, received] = exchange(&sandbox, "127.0.0.1", &options, "--kernel --verify");
        assert_eq!((&sent["bytes"], &received["bytes"]), (&json!(bytes), &json!(bytes)));
        assert_eq!(sent["kernel_tcp"], json!({"sent": bytes, "received": 0}));
        assert_eq!(received["kernel_tcp"], json!({"sent": 0, "received": bytes}));
        assert_eq!((&sent["buffers"], &received["verified"]), (&json!(count), &json!(true)));
    }
}

#[test]
fn omitted_bytes_count_as_moved_and_not_as_timed() {
    let sandbox = Sandbox::new();
    let [sent, received] =
        exchange(&sandbox, "127.0.0.1", "--kernel -s -l 4k -n 10 --omit 9k", "--kernel -s --omit 1M");
    assert_eq!((&sent["bytes"], &sent["omitted_bytes"]), (&json!(10 * 4096), &json!(3 * 4096)));
    let timed = sent["bytes_per_second"].as_f64().unwrap() * sent["seconds"].as_f64().unwrap();
    assert_eq!(timed.round(), 7.0 * 4096.0);
    assert_eq!((&received["omitted_bytes"], &received["bytes_per_second"]), (&json!(10 * 4096), &json!(0.0)));
}

#[test]
fn ipv6_works_where_the_host_has_it() {
    if TcpListener::bind("[::1]:0").is_ok() {
        let [sent, _] = exchange(&Sandbox::new(), "[::1]", "-6 -s -n 1", "-s");
        assert!(sent["peer"].as_str().unwrap().starts_with("[::1]:"));
    }
}

#[test]
fn the_lane_and_its_shares_come_from_the_library() {
    let [sent, _] = exchange(&Sandbox::new(), "127.0.0.1", "-s -n 1 --lane rdma", "-s");
    assert_eq!((&sent["lane"], &sent["reason"]), (&json!("rdma"), &Value::Null));
    assert_eq!((&sent["bcopy_share"], &sent["zcopy_share"]), (&json!(0.3), &json!(0.6)));
}

#[test]
fn kernel_runs_without_the_library_even_when_it_is_preloaded() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.sidelane("ttcp -r -s --kernel 127.0.0.1");
    let receiver = Receiver::start(command.env("LD_PRELOAD", sandbox.path("bin/libsidelane.so")));
    TcpStream::connect(receiver.address).unwrap().write_all(b"hello").unwrap();
    let summary = receiver.finish().succeeded();
    assert!(summary.starts_with("ttcp-r: 5 bytes from 127.0.0.1:"), "{summary}");
    assert!(summary.contains("lane tcp (no-library): 0.0% bcopy, 0.0% zcopy, 100.0% tcp"), "{summary}");
}

#[test]
fn without_s_stdin_arrives_on_stdout_and_nothing_else_does() {
    let sandbox = Sandbox::new();
    let data: Vec<u8> = (0..300_000u32).map(|index| (index % 251) as u8).collect();
    sandbox.write("in", &data);
    let receiver = Receiver::start(
        sandbox.sidelane("ttcp -r 127.0.0.1 --json").stdout(File::create(sandbox.path("out")).unwrap()),
    );
    Outcome::of(transmitter(&sandbox, receiver.address, "").stdin(File::open(sandbox.path("in")).unwrap())).succeeded();
    let result: Value = serde_json::from_str(&receiver.finish().stderr).unwrap();
    assert_eq!(result["bytes"], data.len());
    assert!(fs::read(sandbox.path("out")).unwrap() == data);
}

#[test]
fn round_trips_are_reported_as_percentiles() {
    let [sent, echoed] =
        exchange(&Sandbox::new(), "127.0.0.1", "--round-trip --verify -n 200", "--round-trip --verify");
    let times = ["min", "p50", "p90", "p99", "p999", "max"].map(|name| sent["round_trip_us"][name].as_f64().unwrap());
    assert!(times[0] > 0.0 && times.is_sorted(), "{times:?}");
    assert_eq!((&sent["buffers"], &echoed["bytes"]), (&json!(200), &json!(200 * 64)));
}

#[test]
fn round_trips_larger_than_the_socket_buffers_do_not_deadlock() {
    let options = "--round-trip --verify -l 16M -n 2";
    assert_eq!(exchange(&Sandbox::new(), "127.0.0.1", options, options)[0]["bytes"], 32 << 20);
}

#[test]
fn verify_fails_on_a_wrong_or_missing_byte() {
    let sandbox = Sandbox::new();
    let (_, good) = against(&sandbox, "--verify -l 1000 -n 3", |mut stream| {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).map(|_| bytes).unwrap()
    });
    let replay = |bytes: &[u8]| {
        let receiver = Receiver::start(&mut sandbox.sidelane("ttcp -r --verify 127.0.0.1"));
        TcpStream::connect(receiver.address).unwrap().write_all(bytes).unwrap();
        receiver.finish()
    };
    assert!(replay(&good).succeeded().contains("every byte verified"));
    replay(&good[..2000]).failed(1, "bytes are missing: the stream stops at offset 2000");
    let mut damaged = good;
    damaged[1234] ^= 1;
    replay(&damaged).failed(1, "wrong byte at offset 1234");
}

#[test]
fn the_transmitter_fails_when_the_receiver_drops_its_bytes() {
    let (outcome, _) = against(&Sandbox::new(), "-s -n 1", |mut stream| stream.read_exact(&mut [0]).unwrap());
    outcome.failed(1, "the receiver did not take everything");
}

#[test]
fn a_wrong_echo_fails_the_round_trip() {
    let (outcome, _) = against(&Sandbox::new(), "--round-trip --verify", |mut stream| {
        stream.read_exact(&mut [0; 64]).and_then(|()| stream.write_all(&[0; 64])).unwrap();
    });
    outcome.failed(1, "wrong byte at offset 0");
}

#[test]
fn bad_arguments_are_refused_with_the_cause() {
    let sandbox = Sandbox::new();
    let refusal = |args: &str| Outcome::of(&mut sandbox.sidelane(&format!("ttcp {args}")));
    refusal("-t").failed(2, "<HOST>");
    refusal("-t -r 127.0.0.1").failed(2, "cannot be used with");
    refusal("-r -l 0").failed(2, "from 1 byte to 1G");
    refusal("-r -l 4q").failed(2, "`4096`, `64k`, `1M`");
    refusal("-r -n 0").failed(2, "above 0");
    refusal("-r --kernel --lane shm").failed(2, "cannot be used with");
    refusal("-t 127.0.0.1:5001").failed(1, "give the port with -p");
    refusal("-t -6 127.0.0.1").failed(1, "has no IPv6 address");
}
