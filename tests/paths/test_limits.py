"""Lanes live within the program's limits, and cost nothing once their connections are idle or gone."""

import mmap
import re
import resource

import pytest

from harness import KIB, MIB, Mode, eventually
from harness.workloads import NO_LEARNING, PROBE, number_after

DESCRIPTORS = 1024
NO_REPORT = {"SIDELANE_REPORT": "/dev/null"}

either_memlock = pytest.mark.parametrize("memlock", [64 * KIB, 8 * MIB], ids=["64k", "8m"])


def start_echo(bed, mode=Mode.EAGER, port=None, wrapper="", env=None):
    """Gives the server and the words by which talk reaches it."""
    port = port or bed.port
    target = f"{bed.address} {port}"
    return bed.server.start(f"{wrapper} talk listen {target} serve", mode, port=port, env=env), target


def memory(process):
    """Touched or pinned bytes, without those of files. Pinned pages are resident, so the greater count has both."""
    status = process.end.shell(f"cat /proc/{process.pid}/status")
    anonymous, shared, pinned = (number_after(f"{name}:", status) for name in ("RssAnon", "RssShmem", "VmPin"))
    return max(anonymous + shared, pinned) * KIB


def holdings(process):
    """How many descriptors and mappings it has."""
    counts = process.end.shell(f"ls /proc/{process.pid}/fd | wc -l; wc -l </proc/{process.pid}/maps")
    return [int(count) for count in counts.split()]


def count_under_limits(bed, memlock, steps):
    """Runs the client's steps on TCP and then under Sidelane, and gives the two counts that they post."""
    limits, counts = f"prlimit --memlock={memlock} --nofile={DESCRIPTORS}", []
    for port, mode in enumerate((Mode.PLAIN, Mode.LAZY), bed.port):
        server, target = start_echo(bed, mode, port, limits)
        # The first connection has every chance of a lane. The listeners match the server's two other descriptors.
        first = f"listen 127.0.0.1 0 listen 127.0.0.1 0 connect {target}"
        probe = PROBE if mode is Mode.LAZY and (bed.lane == "shm" or memlock > MIB) else ""
        client = bed.client.start(f"{limits} talk {first} {probe} {steps.format(target=target)} post {port}", mode)
        client.wait(seconds=300)
        assert server.status() is None
        counts.append(bed.client.posted(str(port))["count"])
    if probe:
        bed.assert_probed_lane(bed.client)
    return counts


@pytest.mark.slow
@either_memlock
def test_as_many_connections_work_as_on_tcp(bed, memlock):
    on_tcp, ours = count_under_limits(bed, memlock, f"crowd {{target}} {DESCRIPTORS} 100 crowd-echo 100 crowd-close")
    assert ours == on_tcp > DESCRIPTORS - 10


@either_memlock
def test_files_can_be_opened_up_to_the_limit(bed, memlock):
    steps = f"crowd {{target}} {bed.size(shm=300, rdma=20)} {128 * KIB} files crowd-echo {KIB}"
    on_tcp, ours = count_under_limits(bed, memlock, steps)
    assert ours == on_tcp


@pytest.mark.slow
def test_thousands_of_connections_are_live_at_once(bed):
    total, size = bed.size(shm=10_000, rdma=500), 8 * KIB
    # A lane takes a descriptor beside the socket's, and the library keeps to half of the limit.
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1] if bed.lane == "shm" else 20_000
    pairs = 1 if limit > 3 * total else 4
    # Pinning 500 full rings would take a guest minutes.
    env = {"SIDELANE_RING_SIZE": str(bed.size(shm=256, rdma=16) * KIB), "SIDELANE_SHARED_MEMORY": "1G"}
    wrapper, clients = f"prlimit --nofile={limit}", []
    for port in range(bed.port, bed.port + pairs):
        _, target = start_echo(bed, port=port, wrapper=wrapper, env=env)
        script = f"crowd {target} {total // pairs} {size} post {port} await go crowd-echo 100 crowd-close"
        clients.append(bed.client.start(f"{wrapper} talk {script}", env=env))
    assert sum(bed.client.posted(str(bed.port + pair), seconds=300)["count"] for pair in range(pairs)) == total
    bed.assert_left_tcp(2 * size * total, connections=total)
    bed.client.write("go", "")
    for client in clients:
        client.wait()
    assert [line["lane"] for line in bed.client.report()] == [bed.lane] * total


@pytest.mark.slow
def test_memory_and_descriptors_are_flat_after_many_connections(bed):
    total, every = bed.size(shm=200_000, rdma=1000), bed.size(shm=100, rdma=25)
    env = NO_REPORT | NO_LEARNING
    server, target = start_echo(bed, Mode.LAZY, env=env)
    steps = (
        f"churn {target} {total // 10} {every} post warm await go churn {target} {total} {every} post end await never"
    )
    processes = server, bed.client.start(f"talk {steps}", Mode.LAZY, env=env)

    def usage():
        return [amount for process in processes for amount in (memory(process), *holdings(process))]

    bed.client.posted("warm")
    # The allocator's own swings are far smaller than a leak of ten bytes a connection, or a page a lane.
    allowed = [
        amount + slack for amount, slack in zip(usage(), [bed.size(shm=MIB, rdma=128 * KIB), 0, 8] * 2, strict=True)
    ]
    bed.client.write("go", "")
    bed.client.posted("end", seconds=300)
    is_flat = eventually(lambda: all(now <= most for now, most in zip(usage(), allowed, strict=True)), 10)
    assert is_flat, f"{usage()} is not within {allowed}"
    bed.assert_probed_lane(bed.client, times=2)


def test_an_idle_connection_holds_little_memory(bed):
    count, size = bed.size(shm=64, rdma=8), 512 * KIB
    server, target = start_echo(bed)
    # The first connection pays for what a process needs only once. Each of the others fills its rings.
    steps = f"connect {target} {PROBE} close post ready await go crowd {target} {count} {size} post idle await wake"
    processes = server, bed.client.start(f"talk {steps} crowd-echo {KIB} crowd-close")
    bed.client.posted("ready")
    allowed = [memory(process) + count * 64 * KIB for process in processes]
    bed.client.write("go", "")
    bed.client.posted("idle")
    traffic = bed.traffic()

    def excess():
        return max(memory(process) - most for process, most in zip(processes, allowed, strict=True))

    assert eventually(lambda: excess() <= 0, bed.client.seconds), f"each holds {excess() / count:.0f} bytes too many"
    bed.client.write("wake", "")
    processes[1].wait()
    assert bed.client.reasons() <= {None, "idle"}
    assert traffic.tcp_bytes < count * size / 10


def test_memory_that_is_mostly_untouched_gets_no_huge_pages(bed):
    server, target = start_echo(bed)
    client = bed.client.start(f"talk connect {target} {PROBE} post ready await go close")
    bed.client.posted("ready")
    for process in (server, client):
        smaps = process.end.shell(f"cat /proc/{process.pid}/smaps")
        anonymous = re.findall(r"rw-p 0+ 00:00 0 *\n(.*?VmFlags:[^\n]*)", smaps, re.DOTALL)
        large = [mapping for mapping in anonymous if number_after("Size:", mapping) * KIB >= 2 * MIB]
        assert [mapping for mapping in anonymous if " nh" in mapping]
        assert [mapping for mapping in large if number_after("Rss:", mapping) and " nh" not in mapping] == []
    bed.client.write("go", "")
    client.wait()
    bed.assert_probed_lane(bed.client)


def shared_memory(process):
    return number_after("RssShmem:", process.end.shell(f"cat /proc/{process.pid}/status")) * KIB


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("capped", ["server", "client"])
@pytest.mark.parametrize(("count", "size"), [(250, 4 * KIB), (16, MIB)], ids=["many_lanes", "full_rings"])
def test_a_process_keeps_within_its_shared_memory(bed, capped, count, size):
    env = {capped: {"SIDELANE_SHARED_MEMORY": "2M"}}
    short_wait = {"SIDELANE_EAGER_WAIT": "200ms"}
    server, target = start_echo(bed, env=env.get("server", short_wait))
    steps = f"crowd {target} {count} 1 crowd-push {size} post full await go crowd-echo {KIB} crowd-close"
    client = bed.client.start(f"talk connect {target} {PROBE} {steps}", env=env.get("client", short_wait))
    bed.client.posted("full")
    # The table of silent peers takes a page.
    assert MIB < shared_memory(server if capped == "server" else client) <= 2 * MIB + mmap.PAGESIZE
    bed.client.write("go", "")
    client.wait()
    bed.assert_probed_lane(bed.client)
    assert eventually(lambda: "no-resources" in getattr(bed, capped).reasons(), bed.client.seconds)


@pytest.mark.lanes("shm")
def test_the_shared_memory_of_a_closed_connection_serves_the_next(bed):
    env = {"SIDELANE_SHARED_MEMORY": "1M"}
    _, target = start_echo(bed, env=env)
    steps = f"connect {target} {PROBE} send {128 * KIB} recv {128 * KIB} shutdown eof close "
    bed.client.run("talk " + steps * 20, env=env)
    bed.assert_probed_lane(bed.client, times=20)
    bed.assert_left_tcp(20 * 256 * KIB, connections=20)
