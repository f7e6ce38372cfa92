"""A process's totals outlive its connections, never fall, and agree with its report lines."""

import re
from collections import Counter
from datetime import UTC, datetime

import pytest

from harness import KIB, MIB, Mode, eventually
from harness.links import STREAM
from harness.servers import NGINX_WORKERS, start_nginx
from harness.workloads import PROBE, start_talk

shm_only = pytest.mark.lanes("shm")
WAYS = [(direction, path) for direction in ("sent", "received") for path in ("tcp", "bcopy", "zcopy")]


def stat(end, options):
    return end.run(f"sidelane stat {options}", Mode.PLAIN)


def totals_of(process):
    [totals] = stat(process.end, f"--totals --json -p {process.pid}").json()
    return totals


def assert_agree(totals, lines):
    lines = [line for line in lines if line["pid"] == totals["pid"]]
    closed = {(group["lane"], group["reason"]): group["closed"] for group in totals["connections"]}
    assert closed == Counter((line["lane"], line["reason"]) for line in lines)
    assert [totals[way][path] for way, path in WAYS] == [sum(line[way][path] for line in lines) for way, path in WAYS]


def assert_promtool_accepts(end, options):
    metrics = stat(end, options).stdout
    assert end.run("promtool check metrics", Mode.PLAIN, stdin=end.write("metrics", metrics)).stderr == ""
    return metrics


@shm_only
@pytest.mark.slow
def test_they_agree_with_the_report_after_ten_thousand_connections_under_nginx(bed):
    short, long, size = 9_900, 100, 8 * KIB
    bed.server.random_file("file", size)
    start_nginx(bed, "reuseport", Mode.LAZY)
    client = bed.client.start(
        f"python3 {bed.client.stage}/http_mix.py {bed.address} {bed.port} {short} {long}", Mode.LAZY
    )
    while client.status(0.2) is None:
        stat(bed.server, f"--totals --port {bed.port}")
    client.wait()
    assert eventually(lambda: len(bed.server.report()) == short + long, 10)

    def ask():
        return stat(bed.server, f"--totals --json --port {bed.port}").json()

    # A spare lane stays for a second.
    eventually(lambda: not any(totals["memory"]["shared"] for totals in ask()), 3)
    workers, lines = ask(), bed.server.report()
    assert len(workers) == NGINX_WORKERS
    for totals in workers:
        assert_agree(totals, lines)
        assert totals["memory"] == {"shared": 0, "locked": 0}
    assert sum(totals["switches"] for totals in workers) >= sum(line["lane"] == "shm" for line in lines) > long / 2
    bed.assert_left_tcp(sum(sum(line["sent"].values()) for line in lines), tcp_share=0.9)

    metrics = assert_promtool_accepts(bed.server, f"--totals --prometheus --port {bed.port}")
    assert str(bed.port) not in re.sub(r'pid="\d+"| \d+$', "", metrics, flags=re.MULTILINE)
    closed = re.findall(r"^sidelane_process_closed_connections_total{.*} (\d+)$", metrics, re.MULTILINE)
    assert sum(map(int, closed)) == short + long


@pytest.mark.lanes("shm", "mlx5", "rdma")
def test_they_count_a_connection_that_goes_on_and_the_memory_of_its_lane(bed):
    server, _ = start_talk(bed, f"answer recv {MIB} post ready await never", f"{PROBE} send {MIB} await never")
    bed.server.posted("ready")
    totals = totals_of(server)
    assert totals["received"]["bcopy"] + totals["received"]["zcopy"] >= MIB
    assert totals["connections"] == [{"lane": bed.lane, "reason": None, "open": 1, "closed": 0}]
    assert (totals["program"], totals["drained"], totals["switches"], totals["hand_backs"]) == ("talk", False, 1, 0)
    assert [kind for kind, held in totals["memory"].items() if held] == ["shared" if bed.lane == "shm" else "locked"]
    bed.assert_left_tcp(MIB)
    table = stat(bed.server, f"--totals -p {server.pid}").stdout
    assert re.search(rf"{server.pid} +talk +on .* 1 +0 .*{server.pid} +talk +{bed.lane} +- +1 +0$", table, re.DOTALL)
    if not bed.is_in_lab:
        metrics = assert_promtool_accepts(bed.server, f"--prometheus -p {server.pid}")
        assert f'sidelane_process_switches_total{{pid="{server.pid}",program="talk"}} 1\n' in metrics


@pytest.mark.lanes("shm", "mlx5")
def test_no_counter_falls_at_a_hand_back_and_each_ends_at_the_reports_figure(bed):
    server, client = start_talk(bed, f"answer {STREAM}", f"{PROBE} post ready {STREAM} close post closed await never")
    bed.client.posted("ready")
    looks = []
    for word in ["drain", "resume"] * 10:
        looks.append(totals_of(client))
        bed.server.run(f"sidelane {word} {server.pid}", Mode.PLAIN)
    bed.client.write("stop", "")
    bed.client.posted("closed")
    assert eventually(bed.client.report, 10)
    looks.append(totals_of(client))
    for way, path in WAYS:
        figures = [look[way][path] for look in looks]
        assert figures == sorted(figures)
    assert looks[-1]["hand_backs"] > 0
    assert_agree(looks[-1], bed.client.report())


@shm_only
def test_a_forked_child_starts_from_nothing(bed):
    start_talk(bed, f"answer recv {MIB} recv 5 await never", f"{PROBE} send {MIB} fork send 5 post ready await never")
    pid = bed.client.posted("ready")["pid"]
    [totals] = stat(bed.client, f"--totals --json -p {pid}").json()
    assert sum(totals["sent"].values()) <= 5


@shm_only
def test_a_report_line_has_its_time_and_its_duration(bed):
    before = datetime.now(UTC)
    _, client = start_talk(bed, "eof", "post ready await go")
    bed.client.posted("ready")
    opened = datetime.now(UTC)
    bed.client.shell("sleep 0.1")
    closing = datetime.now(UTC)
    bed.client.write("go", "")
    client.wait()
    [line], after = bed.client.report(), datetime.now(UTC)
    assert closing <= datetime.fromisoformat(line["time"]) <= after
    assert (closing - opened).total_seconds() <= line["duration"] <= (after - before).total_seconds()
