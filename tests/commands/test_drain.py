"""`sidelane drain` moves a running process to TCP, `resume` lets it back, and no byte is lost."""

import os
import re
import signal
import time
from functools import partial

import pytest

from harness import KIB, MIB, Mode, eventually
from harness.links import STREAM, assert_ends_whole
from harness.servers import start_nginx, start_redis, wrk
from harness.workloads import PROBE, start_talk, talk

shm_only = pytest.mark.lanes("shm")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
LAZY = (Mode.LAZY, Mode.LAZY)
# So long a probe finds any lane that is allowed.
FUTILE_PROBE = "probe 2"


def order(end, words, **options):
    return end.run(f"sidelane {words}", Mode.PLAIN, **options)


def tcp_share(bed, moved, least):
    """Waits until `moved()` has grown by `least`, and gives the kernel's count of TCP bytes as a share of that."""
    tcp, start = bed.traffic().tcp_bytes, moved()
    assert eventually(lambda: moved() - start >= least, bed.server.seconds), "the load has stopped"
    payload = moved() - start
    return (bed.traffic().tcp_bytes - tcp) / payload


@pytest.mark.lanes("shm", "mlx5", "bridge")
@pytest.mark.slow
def test_redis_under_load_is_drained_and_resumed_twenty_times(bed):
    target = start_redis(bed, Mode.LAZY, f"--unixsocket {bed.server.folder}/redis.sock")
    load = bed.client.start(f"redis-benchmark {target} -q -t set -d 4000 -c 8 -n 2000000000", Mode.LAZY)

    def figure(name):
        return int(re.search(rf"{name}:(\d+)", bed.server.shell("redis-cli -s redis.sock info stats"))[1])

    def share():
        return tcp_share(bed, lambda: figure("total_net_input_bytes"), 4 * MIB)

    pid = bed.server.processes[0].pid
    assert eventually(lambda: share() < 0.01, 20)
    for _ in range(20):
        assert order(bed.server, f"drain {pid}").stdout == f"{pid} redis-server: drained\n"
        assert share() > 0.99
        assert order(bed.server, f"resume {pid}").stdout == f"{pid} redis-server: resumed\n"
        assert eventually(lambda: share() < 0.01, 20)
    assert (load.status(), load.stderr, figure("total_error_replies")) == (None, "", 0)
    [totals] = order(bed.server, f"stat --totals --json -p {pid}").json()
    assert totals["hand_backs"] >= 20 * 8


@pytest.mark.variants("shm-churn", "mlx5-churn", "iwarp")
def test_a_stream_in_both_directions_loses_no_byte_whichever_end_is_drained(bed):
    processes = start_talk(bed, STREAM, STREAM, LAZY)

    def is_on_lane(process):
        return bed.lane in {row["lane"] for row in order(process.end, f"stat --json -p {process.pid}").json()}

    for process in processes * bed.size(shm=10, rdma=1):
        assert bed.variant.has_churn or eventually(partial(is_on_lane, process), process.end.seconds)
        time.sleep(bed.size(shm=30, rdma=2000) / 1000)
        order(process.end, f"drain {process.pid}")
        order(process.end, f"resume {process.pid}")
    assert_ends_whole(bed, processes)
    if not bed.variant.has_churn:
        bed.assert_left_tcp(sum(bed.client.posted("end")[way] for way in ("sent", "received")), tcp_share=0.98)


def test_a_drained_end_leaves_its_lane_and_both_ends_say_why(bed):
    scripts = "answer answer await go answer eof", f"{PROBE} post ready await drained {FUTILE_PROBE} post done {PROBE}"
    server, client = start_talk(bed, *scripts)
    bed.client.posted("ready")
    order(bed.server, f"drain {server.pid}")
    bed.client.write("drained", "")
    bed.client.posted("done")
    rows = [order(process.end, f"stat --json -p {process.pid}").json()[0] for process in (server, client)]
    assert [(row["lane"], row["reason"], row["detail"]) for row in rows] == [
        ("tcp", "drained", None),
        ("tcp", "drained", "at the other end"),
    ]
    order(bed.server, f"resume {server.pid}")
    bed.server.write("go", "")
    client.wait()
    assert bed.client.read("probes").split() == ["lane", "tcp", "lane"]


@shm_only
def test_a_server_that_has_had_no_connection_is_drained_too_and_so_are_its_later_workers(bed):
    bed.server.random_file("file", 16 * KIB)
    master = start_nginx(bed, mode=Mode.LAZY)
    order(bed.server, f"drain --port {bed.port}")
    bed.server.shell(f"kill -HUP {master.pid}")

    def load():
        bed.forget_traffic()
        return int(re.search(r"(\d+) requests in", wrk(bed, "-c 4 -d 1s", Mode.LAZY).wait().stdout)[1]) * 16 * KIB

    bed.assert_on_tcp(load())
    order(bed.server, f"resume --program nginx --port {bed.port}")
    bed.assert_left_tcp(load(), connections=5, tcp_share=0.5)


@shm_only
@pytest.mark.parametrize("off", ["sidelane run --lane off", "env SIDELANE_LANE=OFF", "env SIDELANE_CONFIG=off.conf"])
def test_lane_off_starts_a_program_drained_until_it_is_resumed(bed, off):
    bed.client.write("off.conf", "use both client * *:*\nset lane off\n")
    bed.server.start(f"talk listen {bed.address} {bed.port} accept answer answer eof", Mode.LAZY, port=bed.port)
    client = bed.client.start(f"{off} talk connect {bed.address} {bed.port} {FUTILE_PROBE} post done await go {PROBE}")
    bed.client.posted("done")
    assert [row["reason"] for row in order(bed.client, f"stat --json -p {client.pid}").json()] == ["drained"]
    order(bed.client, f"resume {client.pid}")
    bed.client.write("go", "")
    client.wait()
    assert bed.client.read("probes").split() == ["tcp", "lane"]


@shm_only
def test_drained_ends_use_tcp_even_where_a_rule_requires_a_lane(bed):
    talk(bed, f"recv {MIB} eof", f"send {MIB}", env={"SIDELANE_LANE": "off", "SIMPLE_LIBSDP": "1"})
    bed.assert_on_tcp(MIB)
    assert bed.server.reasons() == bed.client.reasons() == {"drained"}


@shm_only
def test_a_stopped_process_follows_once_it_runs_again(bed):
    _, client = start_talk(bed, "answer answer eof", f"{PROBE} post ready await go {FUTILE_PROBE}")
    bed.client.posted("ready")
    client.send_signal(signal.SIGSTOP)
    assert "will follow once it runs again" in order(bed.client, f"drain {client.pid}", status=1).stderr
    client.send_signal(signal.SIGCONT)
    assert eventually(lambda: order(bed.client, f"stat --json -p {client.pid} --reason drained").json(), 10)
    bed.client.write("go", "")
    client.wait()
    assert bed.client.read("probes").split() == ["lane", "tcp"]


@pytest.mark.lanes("bridge")
def test_filters_pick_the_processes(bed):
    """The server's container has no other processes."""
    for port in (bed.port, bed.port + 1):
        bed.server.start(f"talk listen 0.0.0.0 {port} accept answer await never", port=port)
    busy, idle = (f"{process.pid} talk: drained" for process in bed.server.processes)
    bed.client.start(f"talk connect {bed.address} {bed.port} {PROBE} post ready await never")
    bed.client.posted("ready")
    picks = {
        "--lane shm": [busy],
        "--reason drained": [busy],
        "--address 10.0.0.3": [busy],
        f"--port {bed.port + 1}": [idle],
        "--program talk": [busy, idle],
        "--preloaded": [busy, idle],
    }
    assert {filters: order(bed.server, f"drain {filters}").stdout.splitlines() for filters in picks} == picks
    assert "did you mean `talk`?" in order(bed.server, "drain --program tlak", status=1).stderr


@shm_only
def test_it_refuses_to_guess_and_names_a_process_without_the_library(bed):
    plain = bed.client.start("talk await never", Mode.PLAIN)
    assert "Usage" in order(bed.client, "drain", status=2).stderr
    assert "does not have the library" in order(bed.client, f"drain {plain.pid}", status=1).stderr


@shm_only
@needs_root
def test_root_may_drain_another_users_process_and_a_stranger_may_not(bed):
    _, client = start_talk(bed, "answer await never", f"{PROBE} post ready await never")
    bed.client.posted("ready")

    def lanes():
        return [row["lane"] for row in order(bed.client, f"stat --json -p {client.pid}").json()]

    stranger = f"setpriv --reuid 12345 --regid 12345 --clear-groups sidelane drain {client.pid}"
    assert "Permission denied" in bed.client.run(stranger, Mode.PLAIN, privileged=True, status=1).stderr
    assert lanes() == ["shm"]
    order(bed.client, f"drain {client.pid}", privileged=True)
    assert lanes() == ["tcp"]


@shm_only
def test_a_process_that_the_command_cannot_call_finds_the_mark_by_itself(bed):
    _, client = start_talk(bed, "answer await never", f"{PROBE} post ready await never")
    bed.client.posted("ready")
    bed.client.shell(f"prlimit --pid {client.pid} --locks={2**64 - 2}:")
    assert eventually(lambda: order(bed.client, f"stat --json -p {client.pid} --reason drained").json(), 20)
