"""A two-way stream between the guests stays whole when RDMA fails, and returns to it when it heals."""

import pytest

from harness import KIB
from harness.links import (
    ADD_DEVICE,
    RDMA_MTU,
    TURN,
    assert_ends_whole,
    await_stream_on_tcp,
    cut_and_heal,
    reaches_rdma,
    start_stream,
)
from harness.workloads import PROBE, talk

pytestmark = pytest.mark.lanes("rdma")

CUTS = 20


@pytest.mark.slow
def test_the_stream_survives_cuts_and_returns_to_rdma_after_each(bed):
    cut_and_heal(bed, CUTS)


def test_the_stream_survives_one_percent_of_loss(bed):
    for end in (bed.server, bed.client):
        queue = "tc qdisc replace dev eth0 root"
        bed.alter(end, f"{queue} netem loss 1% limit 100000", f"{queue} pfifo limit 100000")
    # Small turns go by bcopy and large ones by zcopy.
    sizes = [TURN] * 32 + [512 * KIB] * 4
    server, client = (
        " ".join(turn.format(size) for size in sizes) for turn in ("recv {0} send {0}", "send {0} recv {0}")
    )
    talk(bed, f"answer {server} answer eof", f"{PROBE} {client} {PROBE}")
    bed.assert_probed_lane(bed.client, times=2)
    assert bed.traffic().rdma_packets * RDMA_MTU > sum(sizes)
    assert "(dropped 0," not in bed.client.shell("tc -s qdisc show dev eth0 root")


@pytest.mark.parametrize("side", ["server", "client"])
def test_the_stream_survives_the_removal_of_its_device(bed, side):
    end = getattr(bed, side)
    processes = start_stream(bed)
    assert reaches_rdma(bed)
    # The kernel finishes the removal only when the library has let go of the device.
    bed.alter(end, "rdma link delete rxe0", ADD_DEVICE)
    await_stream_on_tcp(bed)
    end.shell(ADD_DEVICE, privileged=True)
    returned = reaches_rdma(bed)
    assert_ends_whole(bed, processes)
    assert returned, f"it stayed on TCP: {bed.server.reasons() | bed.client.reasons()}"
