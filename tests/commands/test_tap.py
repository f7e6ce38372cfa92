"""`sidelane tap` writes what tshark can decode, and costs the program no wait."""

import base64
import re
import signal
import subprocess

import pytest

from harness import KIB, MIB, Mode, eventually
from harness.lending import start_lend, zcopy_bytes
from harness.workloads import PROBE, start_talk


def start_tap(process, options=""):
    tap = process.end.start(f"sidelane tap {process.pid} -w capture {options}", Mode.PLAIN)
    assert eventually(lambda: "listening" in tap.stderr, process.end.seconds)
    return tap


def tshark(end, *arguments):
    """It runs here, since it would take minutes to start in a guest."""
    capture = base64.b64decode(end.shell("base64 capture"))
    return subprocess.run(["tshark", "-r", "-", *arguments], input=capture, capture_output=True, check=True).stdout


def fields(end, shown, *names):
    output = tshark(end, "-o", "tcp.check_checksum:TRUE", "-Y", shown, "-Tfields", *(f"-e{name}" for name in names))
    return [line.split() for line in output.decode().splitlines()]


def tally(tap):
    return [int(number) for number in re.findall(r"\d+", tap.stderr.splitlines()[-1])]


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_tshark_decodes_an_http_exchange(bed, family):
    address, host = (bed.address, bed.address) if family == "ipv4" else (bed.address6, f"[{bed.address6}]")
    checksum = bed.server.random_file("page", 300 * KIB)
    server = bed.server.start(f"python3 -m http.server --bind {address} {bed.port}", port=bed.port)
    fetch = f"curl --silent --fail --output page http://{host}:{bed.port}/page"
    # The first connection starts the thread that a tap calls.
    bed.client.run(fetch)
    tap = start_tap(server)
    bed.client.run(fetch)
    bed.assert_left_tcp(600 * KIB, connections=2)
    tap.stop(signal.SIGINT).wait()
    assert bed.client.checksum("page") == checksum
    assert fields(bed.server, "http.request", "http.request.method", "http.request.uri") == [["GET", "/page"]]
    assert fields(bed.server, "http.response", "http.response.code", "http.content_length") == [["200", str(300 * KIB)]]
    assert fields(bed.server, "tcp.analysis.flags || tcp.checksum.status != 1", "frame.number") == []


def assert_taps_hold_one_stream(bed, processes, size):
    """The scripts post `ready` at the server, and await `go` at the client."""
    bed.server.posted("ready")
    taps = [start_tap(process) for process in processes]
    bed.client.write("go", "")
    assert [tally(tap.wait())[1:] for tap in taps] == [[0, 0]] * 2
    bed.assert_probed_lane(bed.client)
    received, sent = (
        "".join(payload for [payload] in fields(end, f"tcp.dstport == {bed.port} && tcp.len > 0", "tcp.payload"))
        for end in (bed.server, bed.client)
    )
    assert len(sent) == 2 * size
    assert received == sent


def test_both_ends_taps_hold_the_same_whole_stream(bed):
    processes = start_talk(bed, f"answer post ready recv {MIB} eof", f"{PROBE} await go send {MIB}")
    assert_taps_hold_one_stream(bed, processes, MIB)


@pytest.mark.lanes("shm", "mlx5")
def test_bad_buffers_under_a_tap_leave_no_trace(bed):
    steps = f"{PROBE} await go send 100 bad-buffers recv 1 send 100"
    assert_taps_hold_one_stream(bed, start_talk(bed, "answer post ready recv 100 send 1 recv 100 eof", steps), 200)


@pytest.mark.lanes("rdma")
def test_taps_hold_asynchronous_zero_copy(bed):
    size = 256 * KIB
    server, client = f"post ready aio libaio stream-reads {size}", f"await go aio libaio writes 4 {size} reap"
    assert_taps_hold_one_stream(bed, start_lend(bed, server, client), 4 * size)
    assert zcopy_bytes(bed.client) > 0


@pytest.mark.lanes("shm")
def test_a_stopped_tap_drops_and_counts_while_the_program_goes_on(bed):
    _, client = start_talk(bed, f"answer recv {8 * MIB} eof", f"{PROBE} post ready await go send {8 * MIB}")
    bed.client.posted("ready")
    tap = start_tap(client, "--buffer 256k")
    tap.send_signal(signal.SIGSTOP)
    bed.client.write("go", "")
    client.wait()
    tap.send_signal(signal.SIGCONT)
    packets, _, dropped_bytes = tally(tap.wait())
    lengths = [int(length) for [length] in fields(bed.client, "tcp.len > 0", "tcp.len")]
    assert 0 < sum(lengths) <= 256 * KIB
    assert (len(lengths), sum(lengths) + dropped_bytes) == (packets, 8 * MIB)


@pytest.mark.lanes("shm")
def test_one_tap_at_a_time_and_a_killed_one_makes_room(bed):
    _, client = start_talk(bed, "answer drain", f"{PROBE} post ready await go fork-idle flood")
    bed.client.posted("ready")
    first = start_tap(client)
    assert "has a tap already" in bed.client.run(f"sidelane tap {client.pid}", Mode.PLAIN, status=1).stderr
    first.stop(signal.SIGKILL)
    second = start_tap(client, "--count 3")
    bed.client.write("go", "")
    assert tally(second.wait())[0] == 3
    assert client.status() is None


@pytest.mark.lanes("shm")
def test_a_forked_child_of_a_tapped_process_runs_untapped(bed):
    server, client = start_talk(bed, f"answer recv {MIB} eof", f"{PROBE} post ready await go fork send {MIB}")
    bed.client.posted("ready")
    tap = start_tap(client)
    bed.client.write("go", "")
    server.wait()
    assert tally(tap.wait()) == [0, 0, 0]
