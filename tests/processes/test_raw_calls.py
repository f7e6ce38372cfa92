"""A process whose code can reach a socket by its own system call instructions has no lane, and works as on TCP."""

import signal

import pytest

from harness import KIB, Mode, Variant
from harness.workloads import PROBE, start_talk, talk


def plugin(bed, build=""):
    return f"{bed.server.stage}/libraw{build}.so"


def verdicts(end):
    return {(line["reason"], line["detail"]) for line in end.report()}


@pytest.mark.parametrize("way", ["raw-poll", "raw-busy-poll", "raw-select", "raw-epoll", "raw-read"])
@pytest.mark.variants("shm-default", "shm-churn")
def test_a_plugin_with_raw_calls_finds_the_stream_on_tcp(bed, way):
    steps = f"answer raw-plugin {plugin(bed)} {way} {'recv 100 send 100 ' * 20} eof"
    talk(bed, steps, f"{PROBE} {'send 100 recv 100 ' * 20}")
    bed.assert_probed_lane(bed.client)
    assert bed.variant.has_churn or verdicts(bed.server) == {("raw-calls", plugin(bed))}


@pytest.mark.variants("shm-default", "shm-churn")
def test_a_rust_program_on_async_io_stays_on_tcp(bed):
    server = bed.server.start(f"async-echo {bed.port}", port=bed.port)
    turns = f"send {KIB} recv {KIB} " * 300
    bed.client.run(f"talk connect {bed.address} {bed.port} {turns} shutdown eof", env={"SIDELANE_EAGER_WAIT": "50ms"})
    server.wait()
    bed.assert_on_tcp(600 * KIB)
    assert bed.variant is Variant.CHURN or verdicts(bed.server) == {("raw-calls", f"{bed.server.stage}/async-echo")}


@pytest.mark.parametrize(("build", "is_path"), [("", True), ("", False), ("-bare", True)], ids=["path", "name", "bare"])
def test_a_constructors_raw_write_keeps_its_place_behind_unread_bytes(bed, build, is_path):
    name = plugin(bed, build) if is_path else "libraw.so"
    steps = f"{PROBE} send 100 raw-greeting {name} send 1 raw-send 1 send 1"
    talk(bed, "answer recv 104 eof", steps, env={"LD_LIBRARY_PATH": str(bed.client.stage)})
    bed.assert_probed_lane(bed.client)
    assert verdicts(bed.client) == {("raw-calls", plugin(bed, build))}


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("mode", [Mode.LAZY, Mode.EAGER], ids=["lazy", "eager"])
def test_stat_names_the_file(bed, mode):
    bed.server.start(f"talk listen {bed.address} {bed.port} accept answer eof", Mode.LAZY, port=bed.port)
    steps = f"raw-plugin {plugin(bed)} connect {bed.address} {bed.port} probe 2 post probed await never"
    client = bed.client.start(f"talk {steps}", mode)
    bed.client.posted("probed")
    [row] = bed.client.run(f"sidelane stat --json -p {client.pid}", Mode.PLAIN).json()
    assert (row["reason"], row["detail"], bed.client.read("probes")) == ("raw-calls", plugin(bed), "tcp\n")


@pytest.mark.lanes("shm")
@pytest.mark.parametrize(("build", "env"), [("-harmless", {}), ("", {"SIDELANE_TRUST_RAW_CALLS": "on"})])
def test_harmless_or_trusted_code_costs_no_lane(bed, build, env):
    talk(bed, "answer answer eof", f"{PROBE} raw-plugin {plugin(bed, build)} probe 0", env=env)
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("fate", ["deleted", "replaced", "out_of_reach"])
@pytest.mark.parametrize(("build", "other"), [("-large", "-harmless"), ("-harmless", "-large")])
def test_the_code_that_is_loaded_counts_whatever_becomes_of_its_file(bed, build, other, fate):
    bed.client.shell(f"cp {plugin(bed, build)} copy.so; cp {plugin(bed, other)} other.so")
    bed.server.start(f"talk listen {bed.address} {bed.port} accept answer eof", Mode.LAZY, port=bed.port)
    copy, is_risky = f"{bed.client.folder}/copy.so", build == "-large"
    steps = f"raw-plugin {copy} post loaded await go {'chroot .' if fate == 'out_of_reach' else ''}"
    steps += f" connect {bed.address} {bed.port} {'probe 0' if is_risky else PROBE}"
    client = bed.client.start(f"talk {steps}", privileged=True)
    bed.client.posted("loaded")
    bed.client.shell({"deleted": "rm copy.so", "replaced": "mv other.so copy.so"}.get(fate, "true"))
    bed.client.write("go", "")
    client.wait()
    assert bed.client.read("probes") == ("tcp\n" if is_risky else "lane\n")
    assert verdicts(bed.client) == {("raw-calls", copy) if is_risky else (None, None)}


@pytest.mark.lanes("shm")
@pytest.mark.parametrize(
    ("env", "scans"), [({}, 1), ({"SIDELANE_LANE": "off"}, 0), ({"SIDELANE_CONFIG": "rules"}, 0)], ids=str
)
def test_a_server_is_scanned_once_for_all_its_workers_and_only_if_it_may_have_lanes(bed, env, scans):
    bed.server.write("rules", "use tcp server * *:*\n")
    variables = " ".join(f"-E {name}={value}" for name, value in (bed.server.environment(Mode.EAGER) | env).items())
    steps = f"raw-plugin {plugin(bed, '-harmless')} listen {bed.address} {bed.port} post ready fork accept answer eof"
    server = bed.server.start(f"strace -f -o trace -e trace=openat {variables} talk {steps}", Mode.PLAIN)
    bed.server.posted("ready")
    bed.client.run(f"talk connect {bed.address} {bed.port} probe {20 if scans else 1}", Mode.LAZY)
    server.wait()
    assert bed.client.read("probes") == ("lane\n" if scans else "tcp\n")
    _by_the_loader, *by_scans = (line for line in bed.server.read("trace").splitlines() if "libraw" in line)
    assert [line.split()[0] for line in by_scans] == [str(bed.server.posted("ready")["pid"])] * scans


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("change", ["true", "rm copy.so"], ids=["of_a_file", "of_memory"])
def test_a_child_inherits_no_lock_from_a_scan(bed, change):
    bed.server.shell(f"cp {plugin(bed, '-harmless')} copy.so")
    process = bed.server.start("talk raw-plugin ./copy.so post loaded await go fork-during-listen")
    bed.server.posted("loaded")
    bed.server.shell(f"{change}; touch go")
    process.wait()


@pytest.mark.parametrize("step", ["stdio", "shutdown", "close", "exit"])
def test_a_write_that_the_scan_has_missed_ends_in_a_reset_and_no_wrong_byte(bed, step):
    scripts = "answer drain post end", f"{PROBE} post ready await go send 1 raw-send 1 {step}"
    server, client = start_talk(bed, *scripts)
    bed.client.posted("ready")
    # Its background thread would find the stray byte first.
    server.send_signal(signal.SIGSTOP)
    bed.client.write("go", "")
    client.wait(status=None)
    server.send_signal(signal.SIGCONT)
    server.wait()
    bed.assert_probed_lane(bed.client)
    assert bed.server.posted("end")["ending"] == "ECONNRESET"
    assert bed.client.reasons() == {"untracked-io"}


@pytest.mark.parametrize("step", ["stdio", "close", "drain"])
def test_the_library_does_nothing_to_a_socket_that_has_taken_the_number_unseen(bed, step):
    steps = f"{PROBE} recv 1 send 100 raw-replace socket post replaced await go"
    steps += f" {'' if step == 'drain' else step} replacement-works"
    _, client = start_talk(bed, "answer send 2 await never", steps)
    bed.client.posted("replaced")
    if step == "drain":
        bed.client.run(f"sidelane drain {client.pid}", Mode.PLAIN)
    bed.client.write("go", "")
    client.wait()
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("kind", ["socket", "pipe"])
@pytest.mark.parametrize("before", ["", "probe 1"], ids=["before_the_scan", "after_it"])
def test_a_number_that_raw_calls_have_reused_serves_its_new_file(bed, before, kind):
    bed.server.start(f"talk listen {bed.address} {bed.port} serve", Mode.LAZY, port=bed.port)
    steps = f"raw-plugin {plugin(bed)} connect {bed.address} {bed.port} {before} raw-replace {kind} replacement-works"
    bed.client.run(f"talk {steps}", Mode.LAZY, env={"SIDELANE_SWITCH_AGE": "60s"} if not before else {})
    assert bed.client.reasons() == {"raw-calls" if before else "short-lived"}
