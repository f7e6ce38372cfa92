"""Measures of what Sidelane costs: instructions, start-up, idle time, and work for the RDMA device."""

import re
import resource
import time
from dataclasses import replace
from statistics import median

from harness import Bed, Mode, Process
from harness.servers import start_redis
from harness.workloads import NETPIPE_TRIALS, Result, netpipe, number_after

from .speeds import MESSAGE, REDIS_GET_BYTES, pair_result

CALLS = 20_000
# Round trips that NetPIPE makes before its trials.
NETPIPE_WARM_UP = 100
WATCHED_SECONDS = 3
# Long enough for every new connection to have settled.
SETTLING_SECONDS = 2
TRACING = "/sys/kernel/tracing"
CROWD = 10_000
# The library keeps idle lanes only while its descriptors fit above the program's soft limit.
SOFT_LIMIT = CROWD + 100
MORE_DESCRIPTORS = f"prlimit --nofile={SOFT_LIMIT}:"
RAISED_LIMITS = f"env SIDELANE_SHARED_MEMORY=1G {MORE_DESCRIPTORS}"
CROWD_TURNS = 9


def profile(bed: Bed, mode: Mode, channel: str, call: str, count: int = CALLS) -> str:
    """Gives callgrind's account of programs/calls.c's calls whose names match."""
    options = f"--toggle-collect=measured_{call} --collect-systime=yes --compress-strings=no --callgrind-out-file=out"
    bed.client.run(f"valgrind --tool=callgrind --fair-sched=yes {options} calls {channel} {count}", mode)
    return bed.client.read("out")


def instructions(bed: Bed, mode: Mode, channel: str, call: str) -> Result:
    return Result(number_after("totals:", profile(bed, mode, channel, call)) / CALLS, CALLS * MESSAGE)


def system_calls(bed: Bed, mode: Mode) -> Result:
    """The value is for one send and its recv."""
    totals = re.findall(r"totals: (.*)", profile(bed, mode, "socket", "*"))[0].split()
    return Result(int([*totals, "0"][1]) / CALLS, CALLS * MESSAGE)


def allocations(bed: Bed, mode: Mode) -> Result:
    """The value is for one send and its recv. callgrind also lists the start-up's calls, which the difference drops."""

    def total(count: int) -> int:
        account = profile(bed, mode, "socket", "*", count)
        return sum(map(int, re.findall(r"^cfn=.*alloc.*\ncalls=(\d+)", account, re.MULTILINE)))

    return Result((total(2 * CALLS) - total(CALLS)) / CALLS, 3 * CALLS * MESSAGE, 2)


def start_up(bed: Bed, mode: Mode) -> Result:
    """The value is the microseconds that /bin/true takes."""
    return Result(float(bed.client.run("calls start 500", mode).stdout), 0)


def vfork(bed: Bed, mode: Mode) -> Result:
    """The value is the microseconds that /bin/true takes, from a large process with a connection."""
    count = 500
    return Result(float(bed.client.run(f"calls vfork {count}", mode).stdout), 100 * count * MESSAGE)


def redis_memory(bed: Bed, mode: Mode) -> Result:
    """The value is the most megabytes that Redis has had resident, with 1,000 busy clients."""
    clients, requests = 1000, 1_000_000
    target = start_redis(bed, mode, wrapper=MORE_DESCRIPTORS)
    bed.client.run(f"{MORE_DESCRIPTORS} redis-benchmark {target} -q -t get -n {requests} -c {clients}", mode)
    status = bed.server.shell(f"cat /proc/{bed.server.processes[0].pid}/status")
    return Result(number_after("VmHWM:", status) * 1024 / 1e6, requests * REDIS_GET_BYTES, clients)


def connect_burst(bed: Bed, mode: Mode) -> Result:
    """The value is in microseconds."""
    bed.server.start(f"{MORE_DESCRIPTORS} talk listen {bed.address} {bed.port} serve", mode, port=bed.port)
    return Result(float(bed.client.run(f"{MORE_DESCRIPTORS} burst {bed.address} {bed.port} {CROWD}", mode).stdout), 0)


def rule_loading(bed: Bed, mode: Mode, rules: int) -> Result:
    """The value is the microseconds that a program takes to start, open one socket and end."""
    lines = (f"use both client app{n}* 2001:db8:{n:x}::/48:{n}-20000\n" for n in range(rules))
    env = {"SIDELANE_CONFIG": bed.client.write("rules.conf", "".join(lines))}
    return Result(float(bed.client.run("calls start-socket 50", mode, env=env).stdout), 0)


def start_echo(bed: Bed, mode: Mode, port: int) -> Process:
    return bed.server.start(f"{RAISED_LIMITS} talk listen {bed.address} {port} serve", mode, port=port)


def start_idlers(bed: Bed, mode: Mode, count: int, size: int) -> None:
    steps = f"crowd {bed.address} {bed.port} {count} {size} post idle await never"
    bed.client.start(f"{RAISED_LIMITS} talk {steps}", mode)
    if bed.client.posted("idle", seconds=120)["count"] != count:
        raise AssertionError(f"the limit on descriptors is too low for {count} connections")
    time.sleep(SETTLING_SECONDS)


def processor_share(*processes: Process) -> float:
    """Watches all their threads for a while, and gives the percentage of one core that they use."""
    files = " ".join(f"/proc/{process.pid}/task/*/schedstat" for process in processes)

    def used() -> float:
        return sum(int(line.split()[0]) for line in processes[0].end.shell(f"cat {files}").splitlines()) / 1e9

    before, started = used(), time.monotonic()
    time.sleep(WATCHED_SECONDS)
    return 100 * (used() - before) / (time.monotonic() - started)


def idle(bed: Bed, mode: Mode) -> Result:
    count, size = 1000, 8192
    server = start_echo(bed, mode, bed.port)
    start_idlers(bed, mode, count, size)
    return Result(processor_share(server), 2 * count * size, count)


def light_load(bed: Bed, mode: Mode) -> Result:
    """talk's `duplex` step makes a request every 10 ms."""
    server = start_echo(bed, mode, bed.port)
    client = bed.client.start(f"talk connect {bed.address} {bed.port} duplex {MESSAGE} stop post end", mode)
    time.sleep(SETTLING_SECONDS)
    share = processor_share(server, client)
    bed.client.write("stop", "")
    return Result(share, 2 * bed.client.posted("end")["sent"])


def busy_among_idle(bed: Bed, mode: Mode) -> Result:
    """The value is the rate of round trips with a crowded epoll server, over that with an empty one.

    They take short turns, since the speed of shared memory changes whenever the system moves a process.
    """
    ports = crowded, empty = bed.port, bed.port + 1
    for port in ports:
        start_echo(bed, mode, port)
    room_for_lanes = resource.getrlimit(resource.RLIMIT_NOFILE)[1] - SOFT_LIMIT - 100
    if room_for_lanes < 0.95 * CROWD:
        raise AssertionError(f"the hard limit on descriptors is too low for {CROWD} lanes")
    start_idlers(bed, mode, min(CROWD, room_for_lanes), MESSAGE)
    bed.forget_traffic()

    def turn(port: int) -> Result:
        found = bed.client.run(f"pair round-trip {MESSAGE} 0.3 connect {bed.address} {port}", mode).json()
        return pair_result("round-trip", MESSAGE, "messages", found)

    turns = [(turn(crowded), turn(empty)) for _ in range(CROWD_TURNS)]
    ratio = median(among.value / alone.value for among, alone in turns)
    return Result(ratio, sum(among.payload + alone.payload for among, alone in turns), 2 * CROWD_TURNS)


def device_work(bed: Bed, mode: Mode, function: str) -> Result:
    """The value is how often both guests' kernels enter a function of Soft-RoCE, for each 64-byte message."""
    repeats, ends = 300, (bed.server, bed.client)
    switch = f"{TRACING}/events/kprobes/counted/enable"
    for end in ends:
        probe = f"mountpoint -q {TRACING} || mount -t tracefs none {TRACING}; echo p:counted {function} >"
        bed.alter(
            end, f"{probe}{TRACING}/kprobe_events; echo 1 >{switch}", f"echo 0 >{switch}; >{TRACING}/kprobe_events"
        )
    result = netpipe(bed, mode, MESSAGE, repeats)
    hits = sum(number_after("counted", end.shell(f"cat {TRACING}/kprobe_profile", privileged=True)) for end in ends)
    return replace(result, value=hits / (2 * (repeats * NETPIPE_TRIALS + NETPIPE_WARM_UP)))
