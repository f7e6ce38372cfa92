"""Linux AIO on a lane: requests are asynchronous, and keep the stream's order."""

import pytest

from harness import KIB, MIB
from harness.lending import finish, lend, start_lend, zcopy_bytes
from harness.workloads import ttcp

pytestmark = pytest.mark.cards

SIZE = 256 * KIB
SMALL = 1000
REST = f"anonymous {SIZE} get-rest"


@pytest.fixture(params=["libaio", "syscall"])
def aio(request):
    return f"aio {request.param}"


def assert_zcopy_on_rdma(bed):
    assert (zcopy_bytes(bed.client) > 0) == (bed.lane == "rdma")


@pytest.mark.parametrize("manner", ["", "aio-vectored aio-eventfd"], ids=["plain", "vectored-with-eventfd"])
def test_requests_in_flight_keep_the_order_of_the_stream_up_to_its_end(bed, aio, manner):
    writes = f"stream-writes 8 {SIZE} stream-writes 8 {SMALL} writes 2 {SMALL} writes 2 {SIZE} writes 2 {SMALL} reap"
    bed.assert_on_lane(lend(bed, f"{aio} {manner} stream-reads {SIZE}", f"{aio} {manner} {writes}"))
    assert_zcopy_on_rdma(bed)


def test_both_ends_may_have_reads_and_writes_in_flight(bed):
    server = f"aio libaio writes 4 {SIZE} anonymous {SIZE} get {4 * SIZE} reap"
    client = f"aio syscall reads 2 {SIZE} writes 4 {SIZE} reap stream-reads {SIZE}"
    bed.assert_on_lane(lend(bed, server, client))


def test_a_file_request_in_the_same_call_goes_to_the_kernel(bed, aio):
    bed.assert_on_lane(lend(bed, REST, f"{aio} aio-eventfd writes-around-a-file {SIZE}"))


def test_a_cancelled_request_moves_nothing(bed, aio):
    server = f"await go {aio} stream-reads {SIZE}"
    client = f"{aio} reads 1 {SIZE} cancel writes 6 {MIB} cancel post cancelled reap writes 1 {SIZE} reap"
    processes = start_lend(bed, server, client)
    bed.client.posted("cancelled")
    bed.server.write("go", "")
    assert finish(bed, processes) == 5 * MIB + SIZE
    bed.assert_on_lane(5 * MIB)


def test_destroying_a_context_ends_its_reads_and_leaves_the_stream_whole(bed, aio):
    server = f"{aio} reads 4 {SIZE} destroy cue {REST} untouched"
    bed.assert_on_lane(lend(bed, server, f"await-cue anonymous {SIZE} put {2 * SIZE}"))


def test_destroying_a_context_ends_writes_that_the_peer_does_not_read(bed):
    server, client = start_lend(bed, f"await go {REST}", f"aio libaio writes 4 {MIB} destroy")
    client.wait()
    bed.server.write("go", "")
    received = server.wait().end.posted("end")["received"]
    assert received < MIB
    bed.assert_probed_lane(bed.client)


@pytest.mark.parametrize("ending", ["close", "shutdown", ""], ids=["close", "shutdown", "exit"])
def test_the_end_of_the_stream_follows_pending_writes(bed, ending):
    bed.assert_on_lane(lend(bed, REST, f"aio libaio writes 4 {SIZE} {ending}"))


def test_pending_reads_survive_a_hand_back(bed):
    server = f"aio libaio reads 4 {SIZE} hand-back cue stream-reads {SIZE}"
    bed.assert_on_tcp(lend(bed, server, f"await-cue anonymous {SIZE} put {4 * SIZE}"))


@pytest.mark.parametrize(
    ("receiver", "sender"), [("hand-back", ""), ("", "hand-back")], ids=["by-the-receiver", "by-the-sender"]
)
def test_pending_writes_survive_a_hand_back(bed, receiver, sender):
    server = f"anonymous {SIZE} get {SIZE} aio syscall reads 4 {SIZE} {receiver} stream-reads {SIZE}"
    lend(bed, server, f"aio libaio writes 4 {MIB} {sender} reap stream-writes 4 {MIB}")
    bed.assert_on_tcp(MIB)


def test_a_poll_request_hands_the_connection_back(bed):
    lend(bed, f"anonymous {SIZE} put {SIZE} await-cue", f"aio libaio aio-poll anonymous {SIZE} get {SIZE} cue")
    assert bed.client.reasons() == {"aio"}


def test_ttcp_verifies_an_asynchronous_stream(bed):
    count = bed.size(shm=256, rdma=16)
    for result in ttcp(bed, MIB, count, "--async 4"):
        assert result["bytes"] == count * MIB
    bed.assert_on_lane(count * MIB)
    assert_zcopy_on_rdma(bed)
