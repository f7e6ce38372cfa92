"""What is measured, against what, and the targets. A new row is one entry in a list here."""

from dataclasses import replace
from functools import partial

from harness import KIB, MIB, Mode
from harness.workloads import iperf3, netpipe

from . import apps, card, costs, cuts, sdp, speeds
from .model import Better, Measure, Path, Row, Side, Unit

TIME = Unit("µs", Better.LESS)
THROUGHPUT = Unit("MB/s", Better.MORE)
RATE = Unit("/s", Better.MORE)
LOAD = Unit("% of a core", Better.LESS)
SHARE = Unit("of its speed alone", Better.MORE)
MEMORY = Unit("MB", Better.LESS)
COUNT = Unit("", Better.LESS)
ADDED_COUNT = Unit("", Better.LESS_ADDED)
ADDED_TIME = Unit("µs", Better.LESS_ADDED)

DEFAULT = Side("Sidelane", Mode.LAZY)
# For runs that are too short to outlast the switch, as all are in the lab.
EAGER = Side("Sidelane", Mode.EAGER)
UNCONNECTED = replace(DEFAULT, path=Path.NOWHERE)
ON_EITHER_PATH = replace(DEFAULT, path=Path.EITHER)


def tcp(target: str = "", processor_target: str = "") -> Side:
    return Side("TCP", Mode.PLAIN, Path.TCP, target=target, processor_target=processor_target)


def libc(target: str) -> Side:
    return Side("no preload", Mode.PLAIN, Path.NOWHERE, target=target)


def unix(measure: Measure) -> Side:
    return Side("unix socket", Mode.PLAIN, measure=measure)


def unix_and_ring(work: str, figure: str, size: int = speeds.MESSAGE) -> tuple[Side, Side]:
    bare = partial(speeds.bare, work=work, figure=figure, size=size)
    return unix(partial(bare, channel="unix")), Side("bare ring", Mode.PLAIN, measure=partial(bare, channel="ring"))


def smc(target: str = "") -> Side:
    return Side("SMC-R", Mode.SMC, target=target)


def rdma_peers(target: str = "") -> tuple[Side, Side]:
    return Side("rsockets", Mode.RSOCKETS, target=target), smc(target)


def verbs(test: str, size: int, target: str = "") -> Side:
    return Side("bare verbs", Mode.PLAIN, measure=partial(speeds.verbs, test=test, size=size), target=target)


def shm(name: str, title: str, unit: Unit, measure: Measure, *peers: Side, ours: Side = DEFAULT) -> Row:
    return Row(f"shm-{name}", title, unit, measure, ours, peers)


def between_containers(name: str, title: str, unit: Unit, measure: Measure) -> Row:
    within = replace(DEFAULT, name="one namespace", bed="shm", target="0.9x")
    return Row(f"bridge-{name}", title, unit, measure, DEFAULT, (tcp(), within))


def rdma(name: str, title: str, unit: Unit, measure: Measure, *peers: Side) -> Row:
    return Row(f"rdma-{name}", title, unit, measure, EAGER, peers)


def sdp_row(name: str, title: str, measure: Measure, *peers: Side, verbs_target: str = "") -> Row:
    bare = Side("bare verbs", Mode.PLAIN, measure=sdp.verbs, target=verbs_target)
    return Row(f"sdp-{name}", title, THROUGHPUT, measure, EAGER, (*peers, bare))


def size_name(size: int) -> str:
    return f"{size // MIB}m" if size >= MIB else f"{size // KIB}k" if size >= KIB else str(size)


def card_rows(profile: str) -> list[Row]:
    def row(name: str, title: str, unit: Unit, measure: Measure, *peers: Side, ours: Side = EAGER) -> Row:
        return Row(f"card-{profile}-{name}", title, unit, measure, ours, peers)

    def bare(target: str, work: str, size: int = speeds.MESSAGE) -> Side:
        return Side("bare verbs", Mode.PLAIN, measure=partial(card.bare, work=work, size=size), target=target)

    def stream(size: int, target: str) -> Row:
        measure = partial(card.ours, work="stream", size=size)
        return row(size_name(size), f"{size:,} B writes", THROUGHPUT, measure, bare(target, "stream", size))

    bcopy = replace(EAGER, name="bcopy only", measure=partial(card.copying, threshold="0"), target="5x")
    asleep = replace(EAGER, target="0")
    return [
        row("blocking", "64 B round trip", TIME, partial(card.ours, work="round-trip"), bare("0.8x", "round-trip")),
        row("epoll", "the same by epoll", TIME, partial(card.ours, work="epoll"), bare("0.8x", "round-trip")),
        *(stream(size * KIB, "0.93x") for size in (16, 64, 128, 256, 512)),
        *(stream(size * MIB, "0.95x") for size in (1, 4)),
        *(
            replace(stream(size, ""), name=f"card-{profile}-400g-{size_name(size)}", gigabits=400)
            for size in (64 * KIB, MIB, 4 * MIB)
        ),
        row("copying", "time in copies, 1 MiB", TIME, card.copying, bcopy),
        row("feed", "wake-ups a second, paced", COUNT, partial(card.wake_ups, work="feed"), ours=asleep),
        row("header", "the same, header and body", COUNT, partial(card.wake_ups, work="header"), ours=asleep),
    ]


def pattern_row(kind: str, arguments: str, ours: Side, peer: Side) -> Row:
    name, measure = arguments.replace(" ", "-"), partial(speeds.pattern, arguments=arguments)
    return Row(f"{kind}-pattern-{name}", arguments, RATE, measure, ours, (peer,))


def shm_pattern(name: str, sizes: str) -> Row:
    arguments = f"{name} {sizes}"
    peer = PATTERN_TARGETS.get(arguments) or PATTERN_TARGETS.get(name) or tcp("0.95x", "≤1.1")
    return pattern_row("shm", arguments, DEFAULT if name in STREAMS else ON_EITHER_PATH, peer)


def card_pattern(name: str, sizes: str) -> Row:
    peer = tcp(processor_target="≤1.15" if name in ("requests", "download") else "")
    return pattern_row("card", f"{name} {sizes}", ON_EITHER_PATH, peer)


def netpipe_row(size: int, repeats: int, target: str, verbs_target: str = "") -> Row:
    name = size_name(size)
    measure, peers = partial(netpipe, size=size, repeats=repeats), rdma_peers(target)
    return rdma(f"netpipe-{name}", f"{size:,} B one way", TIME, measure, *peers, verbs("rc_lat", size, verbs_target))


def siw_row(size: int, repeats: int, target: str) -> Row:
    measure, peers = partial(netpipe, size=size, repeats=repeats), (rdma_peers(target)[0], verbs("rc_lat", size))
    return Row(f"siw-netpipe-{size_name(size)}", f"{size:,} B one way", TIME, measure, EAGER, peers)


# What Soft-RoCE calls once for each. At 64 bytes, a work request is one packet for the peer's responder.
DEVICE_FUNCTIONS = {
    "requests": "rxe_resp_queue_pkt",
    "doorbells": "rxe_post_send",
    "completions": "rxe_cq_post",
    "packets": "rxe_xmit_packet",
}
ONE_CORE = speeds.on_cores(1)
median = partial(speeds.round_trip, percentile=50)
bcopy_only = partial(sdp.stream, threshold="0")

# The table at the end of programs/patterns.c says what the numbers mean.
PATTERN_SIZES = {
    "echo": ["64", "4096", "100000", "1000000", "64 50", "64 1000"],
    "hogs": ["64", "100000"],
    "user": ["64", "16384"],
    "worker": ["64 5", "4096 20", "65536 200"],
    "stream": ["64 65536", "1500 1500", "65536 512", "65536 65536", "4000000 65536"],
    "hogs-stream": ["64 65536", "65536 65536"],
    "splice": ["4096 4096", "65536 65536", "1000000 65536"],
    "sendfile": ["4096 65536", "65536 65536", "10000000 65536"],
    "writev": ["4 65536", "64 65536", "1024 65536"],
    "requests": ["1", "3", "10", "20", "30", "50", "100", "1000"],
    "download": ["1000", "30000", "100000", "300000", "1000000", "3000000", "10000000", "100000000"],
    "poll": ["10", "100", "1000"],
    "select": ["10", "500"],
    "epoll": ["10", "1000", "4000"],
    "epoll-all": ["10", "1000"],
    "nested": ["10", "1000", "4000"],
    "re-add": ["10", "1000"],
    "oneshot": ["10 2", "100 8"],
    "paced": ["1 50", "100 200", "100 5000"],
    "threads": ["4 0", "16 10", "200 50"],
    "crowd": ["500 20000", "5000 600000"],
    "open": ["10", "1000"],
    "fork": ["10", "100", "1000"],
    "system": ["10", "100", "1000"],
    "signal": ["10", "1000"],
    "pipe": ["10", "1000"],
}
# One busy connection for the whole run, which must get a lane.
STREAMS = ("stream", "splice", "sendfile", "writev")
# Where the target is other than to keep up with TCP.
PATTERN_TARGETS = {
    "requests 30": tcp("1.5x", "≤1.1"),
    "requests 100": tcp("4x", "≤1.1"),
    "download 1000000": tcp("1.3x", "≤1.1"),
    "download 10000000": tcp("2x", "≤1.1"),
    "splice": tcp("2x"),
    "nested 1000": tcp("2x"),
    "crowd 5000 600000": tcp("1x"),
    "fork 1000": tcp("0.5x"),
    "system 100": tcp("0.9x"),
}

# fmt: off
SHM_ROWS = [
    shm("sockperf", "64 B round trip, median", TIME, median, tcp("20x"), *unix_and_ring("round-trip", "p50")),
    shm("sockperf-p99", "the same, 99th percentile", TIME, partial(speeds.round_trip, percentile=99),
        tcp("10x"), *unix_and_ring("round-trip", "p99")),
    shm("messages", "64 B messages, one way", RATE, speeds.message_rate,
        tcp("25x"), *unix_and_ring("stream", "messages")),
    shm("iperf3", "one stream", THROUGHPUT, partial(iperf3, options="--time 2"),
        tcp("3x"), *unix_and_ring("stream", "MB", 128 * KIB)),
    shm("single-copy", "128 KiB writes", THROUGHPUT, partial(speeds.plain_stream, size=128 * KIB, figure="MB"),
        Side("single copy", Mode.PLAIN,
             measure=partial(speeds.bare, channel="single-copy", work="stream", figure="MB", size=128 * KIB))),
    shm("redis-1", "GET, 1 client", RATE, partial(speeds.redis_get, clients=1),
        tcp("5x"), unix(partial(speeds.redis_get, clients=1, unix=True))),
    shm("redis-50", "GET, 50 clients", RATE, partial(speeds.redis_get, clients=50),
        tcp("3x"), unix(partial(speeds.redis_get, clients=50, unix=True))),
    shm("nginx", "1 KiB file, keep-alive", RATE, speeds.nginx, tcp("1.5x")),
    shm("zeromq", "REQ/REP round trip", TIME, speeds.zeromq, tcp("1.5x"), unix(partial(speeds.zeromq, unix=True))),
    shm("one-core", "round trip on one core", TIME, partial(median, wrapper=ONE_CORE),
        tcp("1x"), unix(partial(speeds.bare, channel="unix", work="round-trip", figure="p50", wrapper=ONE_CORE))),
    shm("16-pairs", "round trips on two cores", RATE, partial(speeds.busy_pairs, count=16),
        tcp("1x"), unix(partial(speeds.busy_pairs, count=16, channel="unix"))),
    # Such connections end before they seek a lane, so this measures what the hooks add.
    shm("connections", "one request a connection", RATE, partial(speeds.nginx, options="--header 'Connection: close'"),
        tcp("0.9x"), ours=replace(DEFAULT, path=Path.TCP)),
    shm("short", "GET, one a connection", RATE, speeds.redis_connections,
        tcp("0.95x"), ours=replace(DEFAULT, path=Path.TCP)),
    # At such a rate --eager stops waiting for lanes.
    shm("short-eager", "the same under --eager", RATE, speeds.redis_connections,
        tcp("0.8x"), ours=replace(EAGER, path=Path.TCP)),
    shm("short-eager-plain", "and with a plain server", RATE, partial(speeds.redis_connections, server_mode=Mode.PLAIN),
        tcp("0.8x"), ours=replace(EAGER, path=Path.TCP)),
    shm("burst", "10,000 connects at once", TIME, costs.connect_burst, tcp("0.77x"), ours=UNCONNECTED),
]

BRIDGE_ROWS = [
    between_containers("sockperf", "64 B round trip, median", TIME, median),
    between_containers("redis-1", "GET, 1 client", RATE, partial(speeds.redis_get, clients=1)),
    between_containers("redis-50", "GET, 50 clients", RATE, partial(speeds.redis_get, clients=50)),
]

APP_ROWS = [
    shm("app-pgbench", "selects, 4 clients", RATE, apps.pgbench, tcp("1.5x")),
    shm("app-mariadb", "point selects, 4 clients", RATE, apps.sysbench, tcp("1.5x")),
    shm("app-node", "1 KiB answers, 16 clients", RATE, apps.node, tcp("1.5x")),
    shm("app-grpc", "1 KiB echoes in Python", RATE, apps.grpc, tcp("1.5x")),
    *(shm(f"app-{upstream.__name__}-{size_name(size)}", f"behind nginx, {size // KIB} KiB", RATE,
          partial(apps.behind_nginx, upstream=upstream, size=size), tcp("0.97x"), ours=ON_EITHER_PATH)
      for upstream in (apps.gunicorn, apps.puma) for size in (KIB, 256 * KIB)),
    shm("app-samba", "fetching 4 KiB files", RATE, apps.samba, tcp("0.97x"), ours=ON_EITHER_PATH),
]

COST_ROWS = [
    *(shm(f"cost-{call}", f"instructions, 64 B {call}", ADDED_COUNT,
          partial(costs.instructions, channel="socket", call=call), tcp("+300"), ours=EAGER)
      for call in ("send", "recv")),
    shm("cost-syscalls", "system calls in both", COUNT, costs.system_calls, ours=replace(EAGER, target="0")),
    shm("cost-allocations", "allocations in both", COUNT, costs.allocations, ours=replace(EAGER, target="0")),
    *(shm(f"cost-{call}", f"instructions, pipe {call}", ADDED_COUNT,
          partial(costs.instructions, channel="pipe", call=call), libc("+30"), ours=UNCONNECTED)
      for call in ("write", "read")),
    shm("cost-start", "starting /bin/true", ADDED_TIME, costs.start_up, libc("+300"), ours=UNCONNECTED),
    shm("cost-vfork", "the same by vfork", ADDED_TIME, costs.vfork, tcp(), ours=EAGER),
    shm("cost-memory", "Redis, 1,000 busy clients", MEMORY, costs.redis_memory, tcp("0.5x")),
    shm("cost-rules", "loading 10,000 rules", ADDED_TIME, partial(costs.rule_loading, rules=10_000),
        replace(UNCONNECTED, name="one rule", measure=partial(costs.rule_loading, rules=1), target="+20,000"),
        ours=UNCONNECTED),
    shm("cost-idle", "1,000 idle in epoll_wait", LOAD, costs.idle, ours=replace(EAGER, target="0.2")),
    shm("cost-light", "100 requests a second", LOAD, costs.light_load, tcp("0.67x"), ours=EAGER),
    shm("cost-crowd", "one busy, 10,000 idle", SHARE, costs.busy_among_idle, ours=replace(EAGER, target="0.9")),
]

RDMA_ROWS = [
    netpipe_row(64, 300, "1.1x"),
    *(netpipe_row(size * KIB, repeats, "1x") for size, repeats in [(1, 200), (4, 200), (16, 100), (64, 40), (256, 15)]),
    netpipe_row(MIB, 5, "1.3x", verbs_target="0.85x"),
    rdma("messages", "64 B messages, one way", RATE, partial(speeds.plain_stream, size=64, figure="messages"),
         *rdma_peers("2x"), verbs("rc_bw", 64)),
    rdma("redis-50", "GET, 50 clients", RATE, partial(speeds.redis_get, clients=50), smc("1.1x")),
    *(rdma(f"cost-{name}", f"{name} a message", COUNT, partial(costs.device_work, function=function), *rdma_peers())
      for name, function in DEVICE_FUNCTIONS.items()),
    Row("rdma-cuts-time", "longest time on TCP", Unit("s", Better.LESS), partial(cuts.cuts, figure="longest"),
        replace(EAGER, path=Path.EITHER, target="1"), ()),
    Row("rdma-cuts-share", "bytes off TCP", Unit("of all", Better.MORE), partial(cuts.cuts, figure="share"),
        replace(EAGER, path=Path.EITHER, target="0.9"), ()),
    rdma("sockperf", "64 B round trip, median", TIME, median, tcp()),
    rdma("iperf3", "one stream", THROUGHPUT, partial(iperf3, options="--time 3"), tcp()),
]

SIW_ROWS = [siw_row(64, 300, "1x"), siw_row(MIB, 5, "1.3x")]

SDP_ROWS = [
    sdp_row("bcopy", "1 MiB writes, bcopy only", bcopy_only),
    sdp_row("sync", "synchronous zcopy", sdp.stream),
    sdp_row("async-hits", "asynchronous, cache hits", partial(sdp.stream, options="--async 8"),
            replace(EAGER, name="bcopy only", measure=bcopy_only, target="1.25x"), verbs_target="0.95x"),
    # Left to itself, the library would turn to copying wherever that is cheaper than a miss.
    sdp_row("async-misses", "asynchronous, misses", partial(sdp.stream, options="--async 8 --fresh", threshold="64k")),
    # Its buffer is a mapped file, so every write misses.
    Row("sdp-iperf3", "iperf3, 1 MiB writes", THROUGHPUT, sdp.iperf3_stream, EAGER, (
        replace(EAGER, name="bcopy only", measure=partial(sdp.iperf3_stream, threshold="0")),
        replace(EAGER, name="zcopy only", measure=partial(sdp.iperf3_stream, threshold="64k")))),
]
# fmt: on

CARD_ROWS = card_rows("mlx5") + card_rows("bnxt_re")
PATTERN_ROWS = [
    row(name, sizes) for row in (shm_pattern, card_pattern) for name, cases in PATTERN_SIZES.items() for sizes in cases
]
ROWS = SHM_ROWS + BRIDGE_ROWS + APP_ROWS + COST_ROWS + RDMA_ROWS + SIW_ROWS + SDP_ROWS + CARD_ROWS + PATTERN_ROWS
