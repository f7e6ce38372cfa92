"""Strict programs hold hundreds of random conversations, and notice no change of state. See tests/chatter."""

import pytest

from harness import Mode, NotOnLane
from harness.variants import ON_SHM

LOOPS = ["select", "poll", "level", "oneshot", "edge", "nested", "polled"]
WORKERS = ["threads", "split", "turns"]
MEDDLING = "prlimit --nofile=256 env CHATTER_MEDDLES=1 SIDELANE_CHURN_FAULTS=1"

# The plain run shows that the program asks no more than TCP gives.
pytestmark = [pytest.mark.lanes(), pytest.mark.variants(*ON_SHM)]


def chatter(bed, way, width, mode=Mode.LAZY, wrapper="", seconds=1):
    """Gives the client's counts."""
    common = f"{way} {bed.address} {bed.port} {width} {bed.seed} {bed.size(shm=1, rdma=20)}"
    server = bed.server.start(f"{wrapper} chatter serve {common}", mode, port=bed.port)
    counts = bed.client.run(f"{wrapper} chatter ask {common} {bed.size(shm=seconds, rdma=8)}", mode).json()
    assert (server.status(seconds=0.1), server.stderr) == (None, "")
    assert counts["conversations"] >= width
    return counts


def assert_lanes_had_a_part(bed, counts):
    """Many of the conversations are too short for a lane. The program asks the kernel about each."""
    if bed.variant.plain_end:
        assert counts["left_tcp"] == 0
    elif counts["left_tcp"] == 0:
        raise NotOnLane(f"kernel TCP carried all of {counts['conversations']} conversations")


@pytest.mark.parametrize(("way", "wrapper"), [*((way, "") for way in LOOPS + WORKERS), ("edge", MEDDLING)])
@pytest.mark.parametrize("bed", ["shm"], indirect=True)
def test_tcp_gives_all_that_the_program_asks(bed, way, wrapper):
    counts = chatter(bed, way, 8, Mode.PLAIN, wrapper, seconds=3 if wrapper else 1)
    assert counts["left_tcp"] == 0
    bed.assert_on_tcp(counts["bytes"])


@pytest.mark.parametrize("way", LOOPS + WORKERS)
@pytest.mark.variants("rdma-churn")
@pytest.mark.cards("default", "churn")
def test_conversations_go_as_on_tcp(bed, way):
    assert_lanes_had_a_part(bed, chatter(bed, way, bed.size(shm=8, rdma=2)))


@pytest.mark.parametrize("way", ["select", "poll", "edge"])
@pytest.mark.parametrize("hard_limit", [128, 1024], ids=["no_room_above", "room_above"])
def test_conversations_go_as_on_tcp_at_the_descriptor_limit(bed, way, hard_limit):
    """The server has a number for every connection and none to spare, but for the one that a lane's set-up borrows."""
    limit, others = 128, 5 if way == "edge" else 4
    counts = chatter(bed, way, limit - others, wrapper=f"prlimit --nofile={limit}:{hard_limit}")
    if hard_limit > limit:
        assert_lanes_had_a_part(bed, counts)


@pytest.mark.parametrize("way", ["poll", "oneshot", "edge", "polled"])
@pytest.mark.cards("churn")
def test_conversations_go_as_on_tcp_amid_forks_signals_shortages_and_pauses(bed, way):
    assert_lanes_had_a_part(bed, chatter(bed, way, 8, wrapper=MEDDLING, seconds=3))
