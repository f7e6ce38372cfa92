"""Large writes are zcopy and reused buffers stay registered."""

import pytest

from harness import KIB, MIB
from lending import FORCED, zcopy_bytes
from test_ttcp import ttcp

pytestmark = pytest.mark.lanes("rdma")


def test_nearly_all_bytes_of_mebibyte_writes_are_zcopy(bed):
    count = 64
    for result in ttcp(bed, MIB, count):
        assert result["zcopy_share"] > 0.95
    bed.assert_on_lane(count * MIB)


def test_a_reused_buffer_nearly_always_hits_the_cache(bed):
    # The first uses must miss, so it takes hundreds to show the rate.
    size, count = 64 * KIB, 400
    for result in ttcp(bed, size, count, env=FORCED):
        assert result["cache"]["hits"] > 99 * result["cache"]["misses"] > 0
    bed.assert_on_lane(size * count)


@pytest.mark.parametrize("options", ["", "--async 4"])
def test_fresh_buffers_miss_the_cache_and_arrive_intact(bed, options):
    count = 16
    sender, _ = ttcp(bed, MIB, count, f"--fresh {options}", env=FORCED)
    assert sender["zcopy_share"] > 0.5
    assert sender["cache"]["misses"] >= sender["sent"]["zcopy"] // MIB
    bed.assert_on_lane(count * MIB)


@pytest.mark.parametrize(("threshold", "count"), [("auto", 12), ("64k", 24)])
def test_the_large_writes_of_iperf3_are_zcopy(bed, threshold, count):
    """Its buffer is a mapped file, so every write misses. After a dozen, `auto` goes by the measured costs."""
    env, common = {"SIDELANE_ZCOPY_THRESHOLD": threshold}, f"--port {bed.port} --interval 0"
    server = bed.server.start(f"iperf3 --server --one-off {common}", port=bed.port, env=env)
    bed.client.run(f"iperf3 --client {bed.address} {common} --length 1M --bytes {count}M", env=env)
    server.wait()
    # The server stops reading when the client says that it is done.
    bed.assert_on_lane((count - 1) * MIB, connections=2)
    assert zcopy_bytes(bed.client) > count * MIB / 2
