"""With no options, an shm lane's memory serves the next connection of the same two processes. None of its bytes do."""

import signal

import pytest

from harness import KIB, Mode, eventually
from harness.workloads import PROBE

pytestmark = pytest.mark.lanes("shm")
either_end = pytest.mark.parametrize("end", ["server", "client"])

COUNT = 20
SIZE = 8 * KIB
EXCHANGES = 50
# Each is the server's steps and the client's. So many exchanges pay for a new lane.
DISTINCT = "distinct", "distinct"
EXCHANGE = "recv 100 send 100", "send 100 recv 100"
OPENING = "distinct answer", f"distinct {PROBE} note-memories"
WORK = f"times {EXCHANGES} recv {SIZE} send {SIZE} done", f"times {EXCHANGES} send {SIZE} recv {SIZE} done"
ENDINGS = {
    "client_closes": ("eof close", "close"),
    "server_closes": ("close", "eof close"),
    "both_close": ("close", "close"),
    "client_leaves_bytes_unread": ("send 5000 drain close", "recv 1 close"),
    "server_leaves_bytes_unread": ("recv 1 close", "send 5000 drain close"),
    "both_leave_bytes_unread": ("recv 1 send 5000 close", "send 5000 recv 1 close"),
    "client_resets": ("drain close", "send 5000 reset"),
    "server_resets": ("send 5000 reset", "drain close"),
    "client_half_closes": ("recv 5000 eof send 5000 close", "send 5000 shutdown recv 5000 eof close"),
    "server_half_closes": ("send 5000 shutdown recv 5000 eof close", "recv 5000 eof send 5000 close"),
    "server_reads_after_the_close": ("pause 2000 2000 recv 5000 eof close", "send 5000 close"),
}


def target(bed):
    return f"{bed.address} {bed.port}"


def connection(bed, *parts):
    """Both ends' steps for one connection."""
    return joined(("accept", f"connect {target(bed)}"), *parts)


def series(bed, count=COUNT, ending=ENDINGS["client_closes"]):
    """Connections in a row, each with a probe."""
    return times(count, connection(bed, OPENING, WORK, ending))


def joined(*parts):
    return tuple(" ".join(steps) for steps in zip(*parts, strict=True))


def times(count, *parts):
    return tuple(f"times {count} {steps} done" for steps in joined(*parts))


def at(end, steps):
    return (steps, "") if end == "server" else ("", steps)


def start_server(bed, steps, mode=Mode.LAZY, wrapper="", **options):
    return bed.server.start(f"{wrapper} talk listen {target(bed)} {steps}", mode, port=bed.port, **options)


def start(bed, *parts, **options):
    server, client = joined(*parts)
    return start_server(bed, server, **options), bed.client.start(f"talk {client}", Mode.LAZY)


def run(bed, *parts, **options):
    for process in reversed(start(bed, *parts, **options)):
        process.wait()


def memories(bed):
    """How many lanes' files the client has been seen with."""
    return len(set(bed.client.read("memories").split()))


def assert_reused(bed, count):
    """So many connections have had lanes, and most of those were not new."""
    bed.assert_probed_lane(bed.client, times=count)
    assert 0 < memories(bed) <= count / 2


def lanes_mapped(process):
    return process.end.shell(f"cat /proc/{process.pid}/maps").count("/memfd:sidelane ")


def descriptors(process):
    return len(process.end.shell(f"ls /proc/{process.pid}/fd").split())


@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_of_a_connection_reaches_the_next(bed, ending):
    """A lane that ends with bytes in its ring need not be kept, so plain endings come between."""
    run(bed, times(COUNT // 4, series(bed, 1, ENDINGS[ending]), series(bed, 3)))
    assert_reused(bed, COUNT)
    bed.assert_on_lane(COUNT * EXCHANGES * 2 * SIZE, connections=COUNT)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_connection_may_end_at_any_step_of_its_switch_to_a_spare(bed, ending):
    """The connections between pay for the lanes, and leave a spare."""
    cut_short = [connection(bed, DISTINCT, times(count, EXCHANGE), ENDINGS[ending]) for count in range(6)]
    run(bed, times(3, *(joined(series(bed, 3), steps) for steps in cut_short)))
    bed.assert_probed_lane(bed.client, times=3 * 3 * len(cut_short))


@pytest.mark.parametrize("way", ["", "epoll", "splice"], ids=["blocking", "epoll", "splice"])
def test_downloads_of_many_sizes_follow_each_other(bed, way):
    sizes = [1, 4 * KIB + 1, 64 * KIB, 256 * KIB - 1, 256 * KIB + 1, 3000 * KIB]
    downloads = [
        connection(bed, OPENING, (f"{way} send {size} eof close", f"{way} recv {size} close")) for size in sizes
    ]
    run(bed, series(bed, 4), times(5, *downloads))
    assert_reused(bed, 4 + 5 * len(sizes))
    bed.assert_on_lane(5 * sum(sizes), connections=4 + 5 * len(sizes))


@either_end
@pytest.mark.parametrize(
    "change", ["fork-and-wait", "child exit reap 0", "system-idle", "setuid", "unshare", "closefrom"]
)
def test_lanes_go_on_after_a_change_between_connections(bed, end, change):
    run(bed, series(bed), at(end, change), series(bed))
    assert_reused(bed, 2 * COUNT)


@either_end
@pytest.mark.parametrize("change", ["fork-idle", "child recv,100,send,100 reap 0 skip 100 100", "system-idle"])
@pytest.mark.parametrize("exchanges", [0, 1, 10])
def test_a_connection_that_is_getting_a_spare_can_be_shared(bed, end, change, exchanges):
    reply = "send 100 recv 100" if "recv" in change else ""
    sharing = (change, reply) if end == "server" else (reply, change)
    before = times(exchanges, EXCHANGE)
    shared = connection(bed, DISTINCT, before, sharing, WORK, ENDINGS["client_closes"])
    run(bed, times(5, series(bed, 3), shared), series(bed, 1))
    bed.assert_probed_lane(bed.client, times=16)


@either_end
def test_a_forked_child_has_no_spare(bed, end):
    start(bed, series(bed), at(end, "child post,forked,await,never reap 0"))
    side = getattr(bed, end)
    assert "/memfd:sidelane " not in side.shell(f"cat /proc/{side.posted('forked')['pid']}/maps")
    assert_reused(bed, COUNT)


def test_a_parent_and_its_child_both_go_on_connecting(bed):
    server, client = series(bed)
    start_server(bed, f"times 3 {server} done")
    bed.client.run(f"talk {client} child {client.replace(' ', ',')} {client} reap 0", Mode.LAZY)
    assert_reused(bed, 3 * COUNT)


def test_several_processes_serve_one_port(bed):
    start_server(bed, f"workers 3 {series(bed, 1000)[0]}")
    bed.client.run(f"talk workers 2 {series(bed, 3 * COUNT)[1]}", Mode.LAZY)
    assert_reused(bed, 6 * COUNT)


@pytest.mark.parametrize("successor", [Mode.LAZY, Mode.PLAIN], ids=["sidelane", "plain"])
def test_another_server_takes_over_the_port_of_one_that_lives_on(bed, successor):
    """The successor is started beforehand, so it comes while the spares are young."""
    server, client = series(bed)
    probed = successor is Mode.LAZY
    later = series(bed) if probed else times(COUNT, connection(bed, DISTINCT, WORK, ENDINGS["client_closes"]))
    start_server(bed, f"{server} close-listener post free await never")
    second = bed.server.start(f"talk await free listen {target(bed)} post {bed.server.folder}/up {later[0]}", successor)
    bed.client.run(f"talk {client} await {bed.server.folder}/up {later[1]}", Mode.LAZY)
    second.wait()
    assert_reused(bed, 2 * COUNT if probed else COUNT)
    if not probed:
        bed.assert_on_tcp(COUNT * EXCHANGES * 2 * SIZE)


@pytest.mark.parametrize("moment", ["", "accept", "accept recv 1", "accept answer"])
def test_a_killed_server_is_followed_by_another(bed, moment):
    server, client = series(bed)
    steps = {"": "", "accept": "", "accept recv 1": "send 1", "accept answer": PROBE}[moment]
    last = f"connect {target(bed)} {steps} drain close" if moment else ""
    first = f"{server} {moment} kill".replace(" ", ",")
    survivor = start_server(bed, f"child {first} reap {128 + signal.SIGKILL} {server}")
    bed.client.run(f"talk {client} {last} {client}", Mode.LAZY)
    survivor.wait()
    assert_reused(bed, 2 * COUNT + (steps == PROBE))


@pytest.mark.parametrize("moment", ["", "send 1", PROBE])
def test_a_killed_client_is_followed_by_another(bed, moment):
    server, client = series(bed)
    steps = "answer" if moment == PROBE else ""
    survivor = start_server(bed, f"{server} accept {steps} drain close {server}")
    first = f"{client} connect {target(bed)} {moment} kill".replace(" ", ",")
    bed.client.run(f"talk child {first} reap {128 + signal.SIGKILL} {client}", Mode.LAZY)
    survivor.wait()
    assert_reused(bed, 2 * COUNT + (moment == PROBE))


@pytest.mark.parametrize("exchanges", [0, 1, 2, 10])
def test_a_stopped_server_holds_up_no_connection_and_misses_no_byte(bed, exchanges):
    before = times(exchanges, EXCHANGE)
    upload = f"recv {SIZE} eof close", f"send {SIZE} close"
    stop = "post stopping stop", f"await {bed.server.folder}/stopping"
    first = connection(bed, DISTINCT, before, stop, upload)
    others = times(5, connection(bed, DISTINCT, upload))
    server, client = start(bed, series(bed), first, others, at("client", "post sent"), series(bed))
    bed.client.posted("sent")
    assert eventually(lambda: "T (stopped)" in bed.server.shell(f"cat /proc/{server.pid}/status"), bed.server.seconds)
    server.send_signal(signal.SIGCONT)
    client.wait()
    server.wait()
    assert_reused(bed, 2 * COUNT)


@either_end
def test_a_drained_process_keeps_and_takes_no_spare(bed, end):
    unprobed = times(5, connection(bed, DISTINCT, WORK, ENDINGS["client_closes"]))
    pauses = [at("client", f"post {name} await {name}-seen") for name in ("warm", "drained")]
    server, client = start(bed, series(bed), pauses[0], unprobed, pauses[1], series(bed))
    process = server if end == "server" else client
    bed.client.posted("warm")
    process.end.run(f"sidelane drain {process.pid}", Mode.PLAIN)
    assert lanes_mapped(process) == 0
    bed.forget_traffic()
    bed.client.write("warm-seen", "")
    bed.client.posted("drained")
    bed.assert_on_tcp(5 * EXCHANGES * 2 * SIZE)
    process.end.run(f"sidelane resume {process.pid}", Mode.PLAIN)
    bed.client.write("drained-seen", "")
    client.wait()
    server.wait()
    assert_reused(bed, 2 * COUNT)


def test_a_server_that_drops_root_keeps_no_memory_from_before(bed):
    run(bed, series(bed), at("server", "setuid note-memories"), series(bed), privileged=True)
    assert bed.server.read("memories") == ""
    assert_reused(bed, 2 * COUNT)


def test_spares_cost_a_program_none_of_its_descriptors(bed):
    limit, (server, client) = "prlimit --nofile=128", series(bed)
    start_server(bed, f"times 2 {server} done", wrapper=limit)
    bed.client.run(f"{limit} talk files post plain", Mode.PLAIN)
    bed.client.run(f"{limit} talk {client} files post ours {client}", Mode.LAZY)
    assert bed.client.posted("ours")["count"] == bed.client.posted("plain")["count"]
    assert_reused(bed, 2 * COUNT)


@pytest.mark.parametrize("idle", [0, 400_000], ids=["closed_at_once", "closed_after_a_pause"])
def test_spare_memory_and_descriptors_are_gone_soon(bed, idle):
    last = connection(bed, OPENING, WORK, ("eof close", f"pause {idle} {idle} close"))
    first = joined(series(bed, 1), ("post first",) * 2, at("client", "await go"))
    processes = start(bed, first, series(bed), last, ("post last await never",) * 2)
    for process in processes:
        process.end.posted("first")
    assert eventually(lambda: not any(map(lanes_mapped, processes)), 3)
    usual = [descriptors(process) for process in processes]
    bed.client.write("go", "")
    for process in processes:
        process.end.posted("last")
    assert eventually(lambda: not any(map(lanes_mapped, processes)), 3)
    assert eventually(lambda: all(descriptors(it) <= most for it, most in zip(processes, usual, strict=True)), 3)
    assert_reused(bed, COUNT + 2)


def test_no_memory_is_kept_once_the_user_says_when_to_switch(bed):
    server, client = series(bed)
    env = {"SIDELANE_SWITCH_CALLS": "4"}
    start_server(bed, server, env=env)
    bed.client.run(f"talk {client}", Mode.LAZY, env=env)
    bed.assert_probed_lane(bed.client, times=COUNT)
    assert memories(bed) == COUNT


@either_end
def test_a_plugin_with_raw_calls_that_is_loaded_between_connections_gets_no_spare(bed, end):
    raw = ("raw-send 100", "recv 100") if end == "server" else ("recv 100", "raw-send 100")
    last = connection(bed, DISTINCT, times(10, EXCHANGE), raw, EXCHANGE)
    run(bed, series(bed), at(end, f"raw-plugin {bed.server.stage}/libraw.so"), last)
    assert_reused(bed, COUNT)
    assert getattr(bed, end).report()[-1]["lane"] == "tcp"


@pytest.mark.parametrize("way", ["poll", "select", "epoll"])
def test_a_nested_set_is_readable_just_when_a_connection_on_a_spare_is(bed, way):
    """The pauses outlast a spin, so that the other end sleeps."""
    nest = (f"distinct nest {way}",) * 2
    slow = times(3, ("recv 100 pause 0 300 send 100", "pause 0 300 send 100 recv 100"))
    run(bed, series(bed, 4), times(COUNT, connection(bed, nest, slow, WORK, slow, ENDINGS["client_closes"])))
    bed.assert_on_lane((4 + COUNT) * EXCHANGES * 2 * SIZE, connections=4 + COUNT, tcp_share=0.5)
