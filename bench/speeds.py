"""Measures of latency and throughput. Each runs one tool once, between a bed's two ends."""

import os
from dataclasses import replace

from harness import KIB, Bed, Mode, Process
from harness.servers import start_nginx, start_redis, wrk
from harness.workloads import Result, number_after, qperf, sockperf_output

from .model import TimedResult

MESSAGE = 64
SMALL_FILE = KIB
# A GET of redis-benchmark's key, and the reply with its three-byte value.
REDIS_GET_BYTES = 36 + 9


def on_cores(count: int) -> str:
    return f"taskset --cpu-list {','.join(map(str, sorted(os.sched_getaffinity(0))[:count]))}"


def round_trip(bed: Bed, mode: Mode, percentile: int, wrapper: str = "") -> Result:
    output = sockperf_output(bed, mode, f"ping-pong -m {MESSAGE} -t {bed.size(shm=1, rdma=2)} --full-rtt", wrapper)
    exchanges = int(number_after("ReceivedMessages=", output))
    return Result(number_after(f"percentile {percentile}.000 =", output), 2 * MESSAGE * exchanges)


def message_rate(bed: Bed, mode: Mode) -> Result:
    output = sockperf_output(bed, mode, f"throughput -m {MESSAGE} -t 1")
    return Result(number_after("Message Rate is", output), MESSAGE * int(number_after("Total of", output)))


def pair_result(work: str, size: int, figure: str, found: dict[str, float]) -> Result:
    """`figure` is a percentile of the round trip, "messages" a second, or "MB" a second."""
    rate = found["count"] / found["seconds"]
    figures = found | {"messages": rate, "MB": rate * size / 1e6}
    return Result(figures[figure], int(found["count"]) * size * (2 if work == "round-trip" else 1))


def bare(bed: Bed, mode: Mode, channel: str, work: str, figure: str, size: int = MESSAGE, wrapper: str = "") -> Result:
    """The standard tools cannot use a unix socket or a bare ring, so programs/pair.c stands in."""
    return pair_result(work, size, figure, bed.client.run(f"{wrapper} pair {work} {size} 1 {channel}", mode).json())


def plain_stream(bed: Bed, mode: Mode, size: int, figure: str) -> Result:
    """programs/pair.c stands in where a peer cannot run the standard tool, as rsockets cannot run sockperf."""
    command, target = f"pair stream {size} {bed.size(shm=1, rdma=3)}", f"{bed.address} {bed.port}"
    bed.server.start(f"{command} listen {target}", mode, port=bed.port)
    return pair_result("stream", size, figure, bed.client.run(f"{command} connect {target}", mode).json())


def busy_pairs(bed: Bed, mode: Mode, count: int, channel: str = "tcp") -> Result:
    """The value is round trips a second, of all pairs together on two cores."""
    command = f"{on_cores(2)} pair round-trip {MESSAGE} 2"
    ports = range(bed.port, bed.port + count)
    if channel == "tcp":
        for port in ports:
            bed.server.start(f"{command} listen {bed.address} {port}", mode, port=port)
    ends = [f"connect {bed.address} {port}" if channel == "tcp" else channel for port in ports]
    leaders = [bed.client.start(f"{command} {end}", mode) for end in ends]
    results = [pair_result("round-trip", MESSAGE, "messages", leader.wait().json()) for leader in leaders]
    return Result(sum(result.value for result in results), sum(result.payload for result in results), count)


def pattern(bed: Bed, mode: Mode, arguments: str) -> Result:
    """The value is operations a second, of a pattern in programs/patterns.c."""
    found = bed.client.run(f"patterns {bed.address} {bed.port} {arguments}", mode).json()
    count = found["count"]
    if count == 0:
        raise AssertionError("the pattern made no progress")
    return TimedResult(
        count / found["seconds"],
        found["payload"],
        found["connections"],
        processor=1e6 * found["processor_seconds"] / count,
        tcp_bytes=bed.traffic().tcp_bytes,
    )


def redis_get(bed: Bed, mode: Mode, clients: int, unix: bool = False) -> Result:
    """The value is requests a second."""
    path, requests = f"{bed.server.folder}/redis.sock", bed.size(shm=50_000 if clients == 1 else 300_000, rdma=10_000)
    # A guest needs longer than the usual time-out to set up 50 lanes at once.
    env = {"SIDELANE_HANDSHAKE_TIMEOUT": "60s"} if bed.lane == "rdma" else {}
    target = start_redis(bed, mode, f"--unixsocket {path}", env)
    target = f"-s {path}" if unix else target
    bed.client.run(f"redis-cli {target} set key:__rand_int__ xxx", mode)
    output = bed.client.run(f"redis-benchmark {target} --csv -t get -n {requests} -c {clients}", mode, env=env).stdout
    return Result(number_after('"GET","', output), requests * REDIS_GET_BYTES, clients + 2)


def redis_connections(bed: Bed, mode: Mode, server_mode: Mode | None = None) -> Result:
    """The value is requests a second, each on a connection of its own. The waits are the library's defaults."""
    requests, env = 20_000, {"SIDELANE_EAGER_WAIT": "", "SIDELANE_STALL_TIME": ""}
    target = start_redis(bed, server_mode or mode, env=env)
    output = bed.client.run(f"redis-benchmark {target} --csv -t get -k 0 -n {requests}", mode, env=env).stdout
    return Result(number_after('"GET","', output), requests * REDIS_GET_BYTES, requests)


def nginx(bed: Bed, mode: Mode, options: str = "") -> Result:
    """The value is requests a second."""
    bed.server.random_file("file", SMALL_FILE)
    start_nginx(bed, mode=mode, workers=1)
    return wrk_result(wrk(bed, f"--connections 16 --duration 2s {options}", mode), SMALL_FILE)


def wrk_result(load: Process, size: int) -> Result:
    """For 16 connections that fetch `size` bytes each time."""
    output = load.wait().stdout
    if "Socket errors" in output or "Non-2xx" in output:
        raise AssertionError("some requests failed")
    requests = int(number_after(r"\n +(?=\d+ requests in)", output))
    return Result(number_after("Requests/sec:", output), requests * size, 17)


def zeromq(bed: Bed, mode: Mode, unix: bool = False) -> Result:
    """The value is the mean round trip in microseconds."""
    count, url = 20_000, f"ipc://{bed.server.folder}/zmq.sock" if unix else f"tcp://{bed.address}:{bed.port}"
    bed.server.start(f"reqrep rep {url} {count}", mode, port=None if unix else bed.port)
    return Result(float(bed.client.run(f"reqrep req {url} {count}", mode).stdout), 2 * MESSAGE * count)


def verbs(bed: Bed, mode: Mode, test: str, size: int, seconds: int = 2) -> Result:
    """The value is rc_lat's one-way time in microseconds, or rc_bw's messages a second."""
    output = qperf(bed, mode, test, f"--use_cm 1 --msg_size {size} --time {seconds}")
    result = Result(number_after("msg_rate +=", output), int(number_after("recv_bytes +=", output)))
    return replace(result, value=number_after("latency +=", output) / 1000) if test == "rc_lat" else result
