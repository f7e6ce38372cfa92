"""A reason names the real cause, with its detail, where a likely one would point at the wrong cure."""

import json
import os
import re

import pytest

from harness import MIB, Mode, eventually
from harness.obstacles import BAD_RULES
from harness.workloads import PROBE, start_talk, talk

shm_only = pytest.mark.lanes("shm")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can drop root")
LAZY = (Mode.LAZY, Mode.LAZY)
NO_DEVICE = "hide.sh '/dev/infiniband/*'"


def verdicts(end):
    return [(line["lane"], line["reason"], line["detail"]) for line in end.report()]


def live_rows(process):
    return process.end.run(f"sidelane stat --json -p {process.pid}", Mode.PLAIN).json()


@pytest.mark.lanes("bridge")
def test_containers_without_the_folder_are_told_of_the_folder_and_it_cures_them(bed):
    talk(bed, "answer eof", "probe 2", LAZY, {"SIDELANE_SHARED_DIR": "/absent"}, NO_DEVICE)
    assert verdicts(bed.server) == verdicts(bed.client) == [("tcp", "no-shared-dir", "/absent does not exist")]
    bed.start_over()
    talk(bed, "answer eof", PROBE, LAZY, wrapper=NO_DEVICE)
    bed.assert_probed_lane(bed.client)


@shm_only
@pytest.mark.parametrize("change", ["fork", "fork exec", "pass", "unload exec", "unshare", "daemon", "activate"])
def test_a_loopback_connection_that_changes_hands_never_blames_a_link(bed, change):
    talk(bed, f"answer send {MIB} recv {MIB} eof", f"{PROBE} {change} recv {MIB} send {MIB}", LAZY)
    assert not (bed.server.reasons() | bed.client.reasons()) & {"link-down", "short-lived"}


@shm_only
def test_an_shm_peer_that_lets_go_without_a_word_has_left(bed):
    mock = f"python3 {bed.server.stage}/mock_peer.py vanish {bed.address} {bed.port}"
    bed.server.start(mock, Mode.PLAIN, port=bed.port)
    bed.client.run(f"talk connect {bed.address} {bed.port} drain")
    assert bed.client.reasons() == {"peer-left"}


@shm_only
@pytest.mark.parametrize("peer", [Mode.LAZY, Mode.PLAIN], ids=["preloaded", "plain"])
@pytest.mark.parametrize("manner", ["send {0}", "send {0} fork-idle", "send {0} fork send 1 shutdown", "fork send {0}"])
def test_a_transfer_of_a_hundred_mebibytes_is_not_short_lived(bed, peer, manner):
    talk(bed, "drain", manner.format(100 * MIB), (peer, Mode.LAZY))
    lines = [line for end in (bed.server, bed.client) for line in end.report()]
    large = [line for line in lines if sum([*line["sent"].values(), *line["received"].values()]) >= 100 * MIB]
    assert large
    assert "short-lived" not in {line["reason"] for line in large}


@shm_only
@pytest.mark.parametrize(
    ("prelude", "step", "reason", "detail"),
    [
        ("hidden-ring", "", "io-uring", "a ring whose requests cannot be seen"),
        ("", "ring by-ring", "io-uring", "the socket was given to a ring"),
        ("", "stdio", "stdio", None),
    ],
)
def test_stat_gives_the_reason_that_the_report_gives(bed, prelude, step, reason, detail):
    bed.server.start(f"talk listen {bed.address} {bed.port} serve", port=bed.port)
    client = bed.client.start(
        f"talk {prelude} connect {bed.address} {bed.port} {step} send 1 recv 1 post ready await go"
    )
    bed.client.posted("ready")
    assert [(row["reason"], row["detail"]) for row in live_rows(client)] == [(reason, detail)]
    bed.client.write("go", "")
    client.wait()
    assert [verdict[1:] for verdict in verdicts(bed.client)] == [(reason, detail)]


@shm_only
@pytest.mark.parametrize(
    ("step", "later", "reason"), [("seccomp-by-prctl", "", "seccomp"), ("", "libcounter.so", "interposed")]
)
def test_stat_knows_why_a_process_with_no_background_thread_is_on_tcp(bed, step, later, reason):
    preload = f"{bed.client.stage}/libsidelane.so" + (f" {bed.client.stage}/{later}" if later else "")
    bed.server.start(f"talk listen {bed.address} {bed.port} accept recv 5 post ready await never", port=bed.port)
    client = bed.client.start(f"talk connect {bed.address} {bed.port} {step} send 5 eof", env={"LD_PRELOAD": preload})
    bed.server.posted("ready")
    assert [row["reason"] for row in live_rows(client)] == [reason]


@shm_only
@pytest.mark.parametrize("option", ["SO_TIMESTAMP", "SO_RCVLOWAT", "O_ASYNC", "MSG_ZEROCOPY", "TCP_INQ"])
def test_a_socket_option_is_named_unless_the_lane_serves_it(bed, option):
    bed.client.run(f"python3 {bed.client.stage}/provoke.py use_option {bed.port} {option}")
    expected = {("socket-option", option), ("socket-option", "at the other end")}
    assert {verdict[1:] for verdict in verdicts(bed.client)} == ({(None, None)} if option == "TCP_INQ" else expected)


@pytest.mark.parametrize(
    ("bed", "wrapper", "limit"),
    [
        ("shm", "env SIDELANE_SHARED_MEMORY=0", "the shared-memory setting"),
        ("shm", "prlimit --nofile=24", "descriptors: ulimit -n"),
        ("shm", "prlimit --nproc=1", "threads: ulimit -u"),
        ("shm", "prlimit --fsize=9999", "file size: ulimit -f"),
        ("mlx5", "env SIDELANE_LOCKED_MEMORY=0", "locked memory: ulimit -l"),
    ],
    indirect=["bed"],
)
def test_a_shortage_names_its_limit(bed, wrapper, limit):
    bed.server.start(f"talk listen {bed.address} {bed.port} accept answer eof", Mode.LAZY, port=bed.port)
    bed.client.run(f"{wrapper} talk connect {bed.address} {bed.port} probe 2", Mode.LAZY)
    [(lane, reason, detail)] = verdicts(bed.client)
    assert (lane, reason, detail[: len(limit)]) == ("tcp", "no-resources", limit)


@shm_only
@pytest.mark.parametrize(
    ("rules", "reason", "detail"),
    [("\nuse tcp client * *:*", "rule", r":2"), ("", "no-rule", ""), (BAD_RULES, "bad-config", r":3:\d+: .*65535")],
)
def test_a_rule_files_reason_names_the_place_in_stat_and_in_the_report(bed, rules, reason, detail):
    file = bed.client.write("rules", rules)
    _, client = start_talk(bed, "eof", "post ready await go", env={"SIDELANE_CONFIG": file})
    bed.client.posted("ready")
    [row] = live_rows(client)
    bed.client.write("go", "")
    client.wait()
    assert verdicts(bed.client) == [("tcp", reason, row["detail"])]
    assert re.fullmatch(re.escape(file) + detail, row["detail"])


@pytest.mark.lanes("shm", "mlx5")
def test_a_lane_that_has_carried_nothing_is_not_reported_as_one(bed):
    processes = start_talk(bed, "send 5 await go eof", "recv 5 await go", LAZY)
    assert eventually(lambda: all([row["lane"] for row in live_rows(it)] == [bed.lane] for it in processes), 20)
    for process in reversed(processes):
        process.end.write("go", "")
        process.wait()
    lines = bed.server.report() + bed.client.report()
    assert [(line["lane"], line["reason"]) for line in lines if line["sent"]["tcp"] + line["received"]["tcp"] == 5] == [
        ("tcp", "unused")
    ] * 2


@shm_only
def test_the_advice_to_be_eager_names_its_cost(bed):
    target = f"{bed.address} {bed.port}"
    run = bed.client.run(
        f"sidelane run --summary talk listen {target} connect {target} send 5 accept recv 5", Mode.PLAIN
    )
    assert re.search(r"short-lived: .*\n.*cure: .*--eager.*\n.*cost: .*200 ms", run.stderr)


@pytest.mark.lanes("rdma")
@pytest.mark.parametrize(
    ("wrapper", "cure"),
    [
        ("hide.sh '/usr/lib/*/libibverbs/librxe*'", "Install the device's provider"),
        ("unshare -rn", "Give the device's"),
    ],
    ids=["no_provider", "no_address"],
)
def test_a_device_that_gives_no_lane_is_a_fault_under_lane_rdma_with_the_cure_that_is_lacking(bed, wrapper, cure):
    result = json.loads(bed.client.run(f"{wrapper} sidelane doctor --lane rdma --json", Mode.PLAIN, status=1).stdout)
    [fault] = [finding for finding in result["findings"] if finding["grade"] == "fault"]
    assert fault["cure"].startswith(cure)


@shm_only
@needs_root
@pytest.mark.parametrize(
    "steps",
    [
        "setuid {connect}",
        "{connect} setuid",
        "setuid fork {connect}",
        "setuid {connect} closefrom",
        "chroot . {connect}",
    ],
)
def test_report_lines_keep_coming_in_a_folder_of_roots_after_a_server_drops_root(bed, steps):
    bed.client.shell("mkdir -m 700 private", privileged=True)
    server = bed.server.start(f"talk listen {bed.address} {bed.port} accept recv {MIB} eof", port=bed.port)
    steps = steps.format(connect=f"connect {bed.address} {bed.port}")
    bed.client.run(f"sidelane run --report private/report talk {steps} send {MIB}", privileged=True)
    server.wait()
    assert eventually(lambda: bed.client.read("private/report"), 5)
    assert sum(json.loads(bed.client.read("private/report"))["sent"].values()) == MIB
