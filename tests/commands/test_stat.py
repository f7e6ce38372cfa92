"""`sidelane stat` shows each live connection's lane or reason, and only to those who may see the process."""

import json
import os
import shlex
import signal

import pytest

from harness import KIB, MIB, Mode, eventually
from harness.workloads import PROBE, start_talk

shm_only = pytest.mark.lanes("shm")
ODD_NAME = 'a"b\\c\nd\x1b[31m\x9b\u202e'
ESCAPED_NAME = r'a"b\c\nd\u{1b}[31m\u{9b}\u{202e}'
# Connects to the one background thread in the namespace, asks for its rows, and reads them or does not.
CALLER = """
import re, socket, sys, time
name = re.search(rf"@(sidelane/inspect/1/{sys.argv[1]}/\\w+)", open("/proc/net/unix").read())[1]
if len(sys.argv) > 3:
    import os; os.setuid(int(sys.argv[3]))
caller = socket.socket(socket.AF_UNIX)
caller.connect("\\0" + name)
try:
    caller.send(b"\\0")
    print(len(caller.recv(int(sys.argv[2]))), flush=True)
except ConnectionError:
    print(0, flush=True)
time.sleep(60)
"""


def stat(end, options="", **more):
    return end.run(f"sidelane stat {options}", Mode.PLAIN, **more)


def rows(bed, options="", end=None):
    return stat(end or bed.client, f"--json --port {bed.port} {options}").json()


def hold_connection(bed, **options):
    processes = start_talk(bed, "recv 100 post ready await never", "send 100 await never", **options)
    bed.server.posted("ready")
    return processes


def call(bed, process, arguments, **options):
    caller = bed.client.start(f"python3 -c {shlex.quote(CALLER)} {process.pid} {arguments}", Mode.PLAIN, **options)
    assert eventually(lambda: caller.stdout, 10)
    return int(caller.stdout)


def test_a_row_has_the_lane_the_bytes_and_the_queue(bed):
    scripts = f"answer recv {MIB} post ready await never", f"{PROBE} send {MIB} send {KIB} post ready await never"
    server, client = start_talk(bed, *scripts)
    bed.server.posted("ready")
    bed.client.posted("ready")
    bed.assert_probed_lane(bed.client)
    [ours], [theirs] = (rows(bed, f"--pid {process.pid}", process.end) for process in (client, server))
    assert (ours["program"], ours["lane"], ours["reason"]) == ("talk", bed.lane, None)
    assert ours["peer"] == theirs["local"] == f"{bed.address}:{bed.port}"
    assert sum(ours["sent"].values()) == sum(theirs["received"].values()) + KIB
    assert ours["sent"]["bcopy"] + ours["sent"]["zcopy"] > MIB
    assert (theirs["unread"], ours["unread"]) == (KIB, 0)
    assert ours["sent"]["zcopy"] == 0 or sum(ours["cache"].values()) > 0


@shm_only
@pytest.mark.parametrize(
    ("rules", "reason"),
    [("use tcp server * *:*\nuse tcp client * *:*", "rule"), ("use both client x *:*", "no-rule"), ("x", "bad-config")],
)
def test_a_process_with_no_background_thread_still_has_its_reason(bed, rules, reason):
    hold_connection(bed, env={"SIDELANE_CONFIG": bed.client.write("rules.conf", rules)})
    assert [(row["lane"], row["reason"]) for row in rows(bed)] == [("tcp", reason)] * 2


@shm_only
def test_filters_select_rows(bed):
    hold_connection(bed, modes=(Mode.PLAIN, Mode.LAZY))
    counts = {
        **{"--lane tcp": 2, "--lane shm": 0, "--program talk": 2, "--program tal": 0},
        **{"--address 127.0.0.1": 2, "--address ::1": 0, "--reason no-library": 1, "--preloaded": 1},
    }
    assert {options: len(rows(bed, options)) for options in counts} == counts


@shm_only
def test_watch_gives_rates_from_its_second_look(bed):
    start_talk(bed, "answer drain", f"{PROBE} post ready flood")
    bed.client.posted("ready")
    looks = stat(bed.client, f"--json --port {bed.port} --watch 0.3 --count 2").stdout.splitlines()
    first, second = (json.loads(look)[1] for look in looks)
    assert first["sent_per_second"] is None
    assert 0 < second["sent_per_second"] < 10 * (second["sent"]["bcopy"] - first["sent"]["bcopy"])


@shm_only
def test_an_odd_program_name_stays_text_in_every_output(bed):
    bed.server.start(f"talk listen {bed.address} {bed.port} serve", port=bed.port)
    odd = f"{bed.client.folder}/{ODD_NAME}"
    bed.client.shell(shlex.join(["ln", "-s", f"{bed.client.stage}/talk", odd]))
    command = f"{shlex.quote(odd)} connect {bed.address} {bed.port} {PROBE} post ready await go"
    run = bed.client.start(f"sidelane run --summary --report report -- {command}", Mode.PLAIN)
    pid = bed.client.posted("ready")["pid"]
    table, as_json, metrics = (stat(bed.client, f"-p {pid} {form}").stdout for form in ("", "--json", "--prometheus"))
    bed.client.write("go", "")
    summary, report = run.wait().stderr, bed.client.read("report")
    assert all(text.replace("\n", "").isprintable() for text in (table, as_json, metrics, summary, report))
    assert table.splitlines()[1].split()[:2] == [str(pid), ESCAPED_NAME]
    assert json.loads(as_json)[0]["program"] == json.loads(report)["program"] == ODD_NAME
    assert f"program={json.dumps(ESCAPED_NAME)}," in metrics
    assert all(line.startswith(("# ", "sidelane_connection_", "sidelane_process_")) for line in metrics.splitlines())
    assert f"shm: 1 connection of {ESCAPED_NAME}," in summary


@shm_only
def test_a_stopped_process_is_still_listed(bed):
    _, client = hold_connection(bed)
    client.send_signal(signal.SIGSTOP)
    listing = stat(bed.client, f"--json --pid {client.pid}")
    assert [row["reason"] for row in listing.json()] == ["untracked"]
    assert "does not answer" in listing.stderr


@shm_only
def test_a_caller_that_stops_reading_holds_nobody_up(bed):
    server = bed.server.start(f"talk listen {bed.address} {bed.port} serve", Mode.LAZY, port=bed.port)
    for index in range(2):
        bed.client.start(f"talk crowd {bed.address} {bed.port} 450 1 post {index} await never", Mode.PLAIN)
        bed.client.posted(str(index))
    assert call(bed, server, "1") == 1
    assert sum(row["sent"] is not None for row in rows(bed, f"--pid {server.pid}")) == 900


@shm_only
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
def test_root_sees_a_process_and_another_user_does_not(bed):
    _, client = hold_connection(bed)
    assert [row["lane"] for row in stat(bed.client, f"--json -p {client.pid}", privileged=True).json()] == ["shm"]
    assert call(bed, client, "100 12345", privileged=True) == 0
    stranger = "setpriv --reuid 12345 --regid 12345 --clear-groups sidelane"
    assert bed.client.run(f"{stranger} stat --json", Mode.PLAIN, privileged=True).json() == []
    tap = bed.client.run(f"{stranger} tap {client.pid}", Mode.PLAIN, privileged=True, status=1)
    assert "Permission denied" in tap.stderr


@pytest.mark.lanes("bridge")
@pytest.mark.parametrize(
    ("options", "meant"),
    [("--reason no-anwser", "no-answer"), ("--reason NO_RULE", "no-rule"), ("--totals --program Tlak", "talk")],
)
def test_a_misspelt_filter_gets_a_warning_with_the_nearest_right_value(bed, options, meant):
    hold_connection(bed)
    assert stat(bed.server, options).stderr.endswith(f"did you mean `{meant}`?\n")
    assert stat(bed.server, f"{options.rpartition(' ')[0]} {meant}").stderr == ""
