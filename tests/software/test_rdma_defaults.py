"""With no options, iperf3 and Redis get an rdma lane between the guests, and both ways of moving bytes serve them."""

import pytest

from harness import KIB, MIB, Mode, eventually
from harness.servers import start_redis

pytestmark = pytest.mark.lanes("rdma", "rdma_siw")
PACKETS = 4000


def traffic_after(bed, packets):
    assert eventually(lambda: bed.traffic().rdma_packets > packets, bed.client.seconds)
    return bed.traffic()


def assert_runs_on_lane(bed, command, way):
    """The connection starts on TCP, so the witness is a stretch that begins once the lane is busy."""
    client = bed.client.start(command, Mode.LAZY)
    before = traffic_after(bed, PACKETS)
    after = traffic_after(bed, before.rdma_packets + PACKETS)
    assert client.status() is None
    client.stop()
    assert after.tcp_bytes - before.tcp_bytes < 64 * KIB
    assert eventually(lambda: sum(line["received"][way] for line in bed.server.report()) > 4 * MIB, bed.server.seconds)


@pytest.mark.parametrize(("way", "length"), [("bcopy", 16 * KIB), ("zcopy", MIB)])
def test_iperf3(bed, way, length):
    common = f"iperf3 --port {bed.port} --interval 0"
    bed.server.start(f"{common} --server --one-off", Mode.LAZY, port=bed.port)
    assert_runs_on_lane(bed, f"{common} --client {bed.address} --time 0 --bitrate 128M --length {length}", way)


@pytest.mark.parametrize(("way", "size"), [("bcopy", 8 * KIB), ("zcopy", 4 * MIB)])
def test_redis(bed, way, size):
    target = start_redis(bed, Mode.LAZY)
    assert_runs_on_lane(bed, f"redis-benchmark {target} -q -t set -n 100000000 -d {size} -c 1", way)
