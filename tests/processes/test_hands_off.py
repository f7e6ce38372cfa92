"""With no lane, the program's epoll sets and descriptor numbers are as they would be without the library."""

import re

import pytest

from harness import LIBRARY, Mode, eventually
from harness.workloads import PROBE, start_talk

pytestmark = pytest.mark.lanes("shm", "mlx5")

# talk's `epoll` step asks for input, output and edges, with zero as its data. The kernel adds errors and hang-ups.
PROGRAMS_ENTRY = ("8000001d", "0")
TRAFFIC = "send 1000 recv 1000 " * 100, "recv 1000 send 1000 " * 100


def entries(process):
    """The events and the data of each entry in the program's set, which has the lowest number of all."""
    sets = f"grep -l ^tfd /proc/{process.pid}/fdinfo/* | sort -V | head -1 | xargs cat"
    return re.findall(r"events: +(\w+) data: +(\w+)", process.end.shell(sets))


@pytest.mark.parametrize(
    ("peer", "env"), [(Mode.PLAIN, {}), (Mode.LAZY, {"SIDELANE_LANE": "off"})], ids=["plain_peer", "off"]
)
def test_the_set_is_the_programs_own_until_a_lane_is_found(bed, peer, env):
    scripts = f"{TRAFFIC[1]} await never", f"epoll {TRAFFIC[0]} post ready await never"
    _, client = start_talk(bed, *scripts, (peer, Mode.LAZY), env)
    bed.client.posted("ready")
    assert entries(client) == [PROGRAMS_ENTRY]


@pytest.mark.parametrize("cause", ["drain", "stdio"])
def test_the_set_is_the_programs_own_again_once_the_lane_is_gone_for_good(bed, cause):
    leave = "await never" if cause == "drain" else "await go stdio post left await never"
    _, client = start_talk(bed, "answer await never", f"{PROBE} epoll post ready {leave}", (Mode.LAZY, Mode.LAZY))
    bed.client.posted("ready")
    bed.assert_probed_lane(bed.client)
    assert PROGRAMS_ENTRY not in entries(client)
    if cause == "drain":
        bed.client.run(f"sidelane drain {client.pid}", Mode.PLAIN)
    else:
        bed.client.write("go", "")
        bed.client.posted("left")
    assert eventually(lambda: entries(client) == [PROGRAMS_ENTRY], bed.client.seconds), entries(client)


@pytest.mark.lanes("mlx5")
def test_opens_get_the_lowest_number_however_long_the_rdma_libraries_take_to_load(bed):
    """An open that waited for the load would give up before its end, and then get another number."""
    server = bed.server.start(f"talk listen {bed.address} {bed.port} accept answer eof", Mode.LAZY, port=bed.port)
    stage = bed.client.stage
    env = {"LD_PRELOAD": f"{stage / LIBRARY.name} {stage}/libslow-loader.so"}
    bed.client.run(f"talk connect {bed.address} {bed.port} meddling-probe opening 60", Mode.LAZY, env=env)
    server.wait()
    bed.client.shell("test -e loaded")
    bed.assert_probed_lane(bed.client)
