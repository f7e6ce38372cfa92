"""Large writes are zcopy and reused buffers stay registered."""

import pytest

from harness import KIB, LIBRARY, MIB
from harness.copying import copy_routine
from harness.lending import FORCED, zcopy_bytes
from harness.workloads import ttcp

pytestmark = [pytest.mark.lanes("rdma"), pytest.mark.cards]

# After this many misses in a row, `auto` goes by the measured costs.
HOPEFUL_MISSES = 12


@pytest.mark.parametrize("env", [{}, FORCED], ids=["auto", "forced"])
def test_nearly_all_bytes_of_mebibyte_writes_are_zcopy(bed, env):
    count = 64
    has_tails = bed.card and not bed.is_iwarp and not env
    for result in ttcp(bed, MIB, count, env=env):
        assert result["zcopy_share"] > (0.8 if has_tails else 0.95)
    bed.assert_on_lane(count * MIB)


def test_a_reused_buffer_nearly_always_hits_the_cache(bed):
    # The first uses must miss, so it takes hundreds to show the rate.
    size, count = 64 * KIB, 400
    sender, receiver = (result["cache"] for result in ttcp(bed, size, count, env=FORCED))
    assert sender["hits"] > 99 * sender["misses"] > 0
    # On iWARP a reader's registration is the peer's key, and so must end with each call.
    assert receiver["hits"] == 0 if bed.is_iwarp else receiver["hits"] > 99 * receiver["misses"] > 0
    bed.assert_on_lane(size * count)


@pytest.mark.parametrize("options", ["", "--async 4"])
def test_fresh_buffers_miss_the_cache_and_arrive_intact(bed, options):
    count = 16
    sender, _ = ttcp(bed, MIB, count, f"--fresh {options}", env=FORCED)
    assert sender["zcopy_share"] > 0.5
    assert sender["cache"]["misses"] >= sender["sent"]["zcopy"] // MIB
    bed.assert_on_lane(count * MIB)


def iperf3_zcopy_writes(bed, count, env, senders_env=None):
    """Gives how many of `count` mebibyte writes were zcopy. Their buffer is a mapped file, so each misses the cache."""
    # With no reports to wake it, iperf3 3.18 never notices that its count of bytes is reached.
    common = f"--port {bed.port} --interval 1"
    server = bed.server.start(f"iperf3 --server --one-off {common}", port=bed.port, env=env)
    bed.client.run(f"iperf3 --client {bed.address} {common} --length 1M --bytes {count}M", env=senders_env or env)
    server.wait()
    # The server stops reading when the client says that it is done.
    bed.assert_on_lane((count - 1) * MIB, connections=2)
    return zcopy_bytes(bed.client) / MIB


def slow(bed, way):
    stage = bed.client.stage
    preload = f"{stage / LIBRARY.name} {stage}/libslow.so"
    return {"SIDELANE_ZCOPY_THRESHOLD": "auto", "LD_PRELOAD": preload, "SLOW": way} | copy_routine()


@pytest.mark.parametrize(("threshold", "count"), [("auto", HOPEFUL_MISSES), ("64k", 24)])
def test_the_large_writes_of_iperf3_are_zcopy(bed, threshold, count):
    assert iperf3_zcopy_writes(bed, count, {"SIDELANE_ZCOPY_THRESHOLD": threshold}) > count / 2


def test_auto_goes_on_with_zcopy_where_a_copy_is_measured_dearer(bed):
    count = 5 * HOPEFUL_MISSES
    assert iperf3_zcopy_writes(bed, count, slow(bed, "copy")) > count / 2


def test_auto_turns_to_copying_where_a_registration_is_measured_dearer(bed):
    count = 5 * HOPEFUL_MISSES
    assert HOPEFUL_MISSES / 2 < iperf3_zcopy_writes(bed, count, {}, slow(bed, "registration")) < 2 * HOPEFUL_MISSES
