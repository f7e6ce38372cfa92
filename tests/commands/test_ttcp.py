"""`sidelane ttcp --verify` checks every byte, for writes on both sides of each of the library's limits."""

import pytest

from harness import KIB, MIB, Mode
from harness.workloads import ttcp

ZCOPY_THRESHOLD = 64 * KIB
RING_SIZE = 256 * KIB
SIZES = [1, 7, 4 * KIB, *(limit + step for limit in (ZCOPY_THRESHOLD, RING_SIZE) for step in (-1, 0, 1)), MIB, 16 * MIB]


@pytest.mark.parametrize("size", SIZES)
def test_writes_of_any_size_arrive_intact(bed, size):
    count = min(max(bed.size(shm=64, rdma=4) * MIB // size, 2), bed.size(shm=100_000, rdma=4000))
    for result in ttcp(bed, size, count):
        assert (result["lane"], result["reason"], result["bytes"]) == (bed.lane, None, size * count)
    bed.assert_on_lane(size * count)


def test_writes_far_larger_than_a_small_ring_arrive_intact(bed):
    size, count = 50_001, 20
    _, receiver = ttcp(bed, size, count, env={"SIDELANE_RING_SIZE": str(16 * KIB)})
    assert receiver["bytes"] == size * count
    bed.assert_on_lane(size * count)


def test_round_trips_stay_on_the_lane(bed):
    size, count = 64, bed.size(shm=20_000, rdma=500)
    ttcp(bed, size, count, "--round-trip")
    bed.assert_on_lane(2 * size * count)


@pytest.mark.lanes("rdma")
def test_small_writes_are_bcopy(bed):
    sender, _ = ttcp(bed, 4 * KIB, 512)
    assert sender["sent"] == {"tcp": 0, "bcopy": 2 * MIB, "zcopy": 0}
    bed.assert_on_lane(2 * MIB)


@pytest.mark.lanes("rdma")
def test_large_writes_are_zcopy(bed):
    sender, _ = ttcp(bed, MIB, 32)
    assert sender["sent"]["zcopy"] > 0.9 * 32 * MIB
    bed.assert_on_lane(32 * MIB)


@pytest.mark.lanes("shm")
def test_the_kernel_option_measures_tcp(bed):
    sender, _ = ttcp(bed, 64 * KIB, 64, "--kernel", Mode.PLAIN)
    assert sender["lane"] == "tcp"
    bed.assert_on_tcp(4 * MIB)
