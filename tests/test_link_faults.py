"""A two-way stream between the guests stays whole when RDMA fails, and returns to it when it heals."""

import pytest

from harness import KIB, eventually
from harness.workloads import PROBE, start_talk, talk

pytestmark = pytest.mark.lanes("rdma")

CUTS = 20
RETURN_SECONDS = 60
TURN = 16 * KIB
# So much traffic on one path, with none on the other, shows where the stream is.
WINDOW = 4 * TURN
RDMA_MTU = 4096

CUT = (
    "tc filter add dev eth0 ingress pref 3 protocol ip u32"
    " match ip protocol 17 0xff match ip dport 4791 0xffff action drop"
)
HEAL = "tc filter del dev eth0 ingress pref 3"
ADD_DEVICE = "[ -e /sys/class/infiniband/rxe0 ] || rdma link add rxe0 type rxe netdev eth0; chmod 666 /dev/infiniband/*"


def start_stream(bed):
    return start_talk(bed, *[f"duplex {TURN} stop post end"] * 2)


def await_stream_on_tcp(bed):
    before = bed.traffic().tcp_bytes
    # A hand-back repeats up to one turn each way, even if the stream then stands still.
    assert eventually(lambda: bed.traffic().tcp_bytes - before > 2 * WINDOW, bed.server.seconds), "TCP stays idle"


def reaches_rdma(bed):
    start = bed.traffic()

    def window_has_passed():
        nonlocal start
        now = bed.traffic()
        if now.tcp_bytes - start.tcp_bytes > KIB:
            start = now
        return (now.rdma_packets - start.rdma_packets) * RDMA_MTU > 2 * WINDOW

    return eventually(window_has_passed, RETURN_SECONDS)


def assert_ends_whole(bed, processes):
    bed.client.write("stop", "")
    server, client = (process.wait().end.posted("end") for process in processes)
    assert (server["received"], server["ending"]) == (client["sent"], "eof")
    assert (client["received"], client["ending"]) == (server["sent"], "eof")


@pytest.mark.slow
def test_the_stream_survives_cuts_and_returns_to_rdma_after_each(bed):
    """The cuts alternate between the directions. Either stops the acknowledgements of the other."""
    for end in (bed.server, bed.client):
        bed.alter(end, "true", f"{HEAL} || true")
    processes = start_stream(bed)
    assert reaches_rdma(bed)
    for end in [bed.server, bed.client] * (CUTS // 2):
        end.shell(CUT, privileged=True)
        await_stream_on_tcp(bed)
        end.shell(HEAL, privileged=True)
        assert reaches_rdma(bed)
    assert_ends_whole(bed, processes)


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
