"""In a stream of large writes, the tail of each goes through the ring while the link would be idle."""

import pytest

from harness import KIB, LIBRARY, MIB, Mode, eventually
from harness.lending import finish, lend, start_lend, zcopy_bytes
from harness.workloads import PROBE, ttcp

# On so slow a link, a copy keeps up with the wire however busy the machine is.
pytestmark = [pytest.mark.lanes("mlx5", "bnxt_re"), pytest.mark.card_settings(CARD_GIGABITS="4")]

RECEIVER = f"anonymous {MIB} get {8 * MIB}"
SENDER = f"anonymous {MIB} put {8 * MIB}"


def assert_began_with_tails(bed):
    assert zcopy_bytes(bed.client) > 0
    assert bed.client.report()[0]["sent"]["bcopy"] > 128 * KIB


@pytest.mark.parametrize("size", [MIB, MIB + 1, 3 * MIB])
def test_a_stream_copies_at_most_a_fifth_of_its_bytes(bed, size):
    count = 128 * MIB // size
    for result, direction in zip(ttcp(bed, size, count), ("sent", "received"), strict=True):
        counts = result[direction]
        assert 128 * KIB < counts["bcopy"] < size * count / 5
    bed.assert_on_lane(size * count)


def test_a_stream_has_tails_with_no_options_and_across_a_fork(bed):
    target, stream = f"{bed.address} {bed.port}", f"anonymous {MIB} put {32 * MIB}"
    server = bed.server.start(
        f"lend listen {target} accept answer {RECEIVER} get-rest post end", Mode.LAZY, port=bed.port
    )
    client = bed.client.start(f"lend connect {target} {PROBE} {stream} system-idle {stream} post end", Mode.LAZY)
    finish(bed, (server, client))
    assert_began_with_tails(bed)


@pytest.mark.lanes("rdma")
def test_tails_work_on_real_verbs(bed):
    stage, size = bed.client.stage, 8 * MIB
    env = {"LD_PRELOAD": f"{stage / LIBRARY.name} {stage}/libas-card.so"}
    bed.assert_on_lane(lend(bed, RECEIVER, SENDER, env))
    assert zcopy_bytes(bed.client) > size / 2
    assert_began_with_tails(bed)


def test_writes_that_are_answered_have_no_tails(bed):
    turns = 32
    receiver, sender = (f"anonymous {MIB} " + turn * turns for turn in (f"get {MIB} put 1 ", f"put {MIB} get 1 "))
    bed.assert_on_lane(lend(bed, receiver, sender, env={}))
    assert zcopy_bytes(bed.client) > 0.9 * turns * MIB


@pytest.mark.parametrize("sending", ["", "nonblocking"], ids=["blocking", "nonblocking"])
def test_a_reader_that_turns_to_small_reads_gets_no_byte_of_a_dropped_tail(bed, sending):
    turn = f"anonymous {MIB} get {4 * MIB} anonymous {4 * KIB} get {MIB + 1} "
    total = 8 * (5 * MIB + 1)
    bed.assert_on_lane(lend(bed, turn * 8, f"anonymous {MIB} {sending} put {total}", env={}))
    assert_began_with_tails(bed)


def test_a_send_that_times_out_counts_no_dropped_tail(bed):
    client = f"{SENDER} send-timeout 50 put-part put-part post returned await go send-timeout 0 put {4 * MIB}"
    processes = start_lend(bed, f"{RECEIVER} await go get-rest", client, env={})
    bed.client.posted("returned")
    for end in (bed.server, bed.client):
        end.write("go", "")
    finish(bed, processes)
    assert_began_with_tails(bed)


@pytest.mark.parametrize(
    ("receiver", "sender"),
    [("hand-back", ""), ("cue", "hand-back-on-cue"), ("cue", "signal-on-cue put-part")],
    ids=["receiver-hands-back", "sender-hands-back", "signal"],
)
def test_a_stream_that_is_cut_into_loses_nothing(bed, receiver, sender):
    size = 64 * MIB
    lend(bed, f"{RECEIVER} get {4 * MIB} {receiver} get-rest", f"{SENDER} anonymous {size} {sender} put {size}", env={})
    assert_began_with_tails(bed)


def test_a_dead_link_moves_fills_and_tails_to_tcp_in_order(bed):
    processes = start_lend(bed, f"{RECEIVER} post begun get-rest", f"{SENDER} put-until stop", env={})
    bed.server.posted("begun")
    bed.alter(bed.server, "card-cut", "card-heal")
    assert eventually(lambda: bed.traffic().tcp_bytes > MIB, bed.server.seconds)
    bed.client.write("stop", "")
    finish(bed, processes)
    assert_began_with_tails(bed)
