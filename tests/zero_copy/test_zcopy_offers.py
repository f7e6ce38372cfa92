"""Whatever cuts into an offer, nothing hangs, and the peer gets what the sender's calls counted."""

import pytest

from harness import KIB, MIB, eventually
from harness.lending import finish, lend, start_lend, zcopy_bytes
from harness.links import CUT, HEAL

pytestmark = [pytest.mark.lanes("rdma"), pytest.mark.cards]

# The first transfer shows that offers are being taken. The large send is still under way when the receiver acts.
RECEIVER = f"anonymous {MIB} take zcopy"
LARGE = 12 * MIB
SENDER = f"anonymous {MIB} give zcopy anonymous {LARGE}"


def assert_large_send_began_as_zcopy(bed):
    assert zcopy_bytes(bed.client) > MIB


def test_both_ends_send_64_mebibytes_at_once(bed):
    script = f"anonymous {64 * MIB} exchange"
    bed.assert_on_lane(lend(bed, script, script, env={}))
    assert zcopy_bytes(bed.client) + zcopy_bytes(bed.server) > 0


def test_both_ends_may_send_what_fits_the_ring_before_either_reads(bed):
    size = 128 * KIB
    turns = f"put {size} get {size} " * 4
    bed.assert_on_lane(lend(bed, f"anonymous {size} take zcopy {turns}", f"anonymous {size} give zcopy {turns}"))


@pytest.mark.parametrize("limit", ["nonblocking", "send-timeout 50"])
@pytest.mark.parametrize("read", [0, MIB], ids=["never-reads", "stops-reading"])
def test_a_send_that_may_not_wait_returns_though_the_receiver_does_not_read(bed, limit, read):
    # A send that has ended early leaves the receiver short of its first part, so more follows.
    client = f"{SENDER} {limit} put-part put-part post returned await go send-timeout 0 anonymous {MIB} put {MIB}"
    processes = start_lend(bed, f"{RECEIVER} get {read} await go get-rest", client)
    bed.client.posted("returned")
    for end in (bed.server, bed.client):
        end.write("go", "")
    bed.assert_on_lane(finish(bed, processes))


def test_a_signal_ends_an_offer_with_the_count_so_far(bed):
    payload = lend(bed, f"{RECEIVER} get {MIB} cue get-rest", f"{SENDER} signal-on-cue put-part put {MIB}")
    bed.assert_on_lane(payload)
    assert_large_send_began_as_zcopy(bed)


@pytest.mark.parametrize(
    ("receiver", "sender"), [("hand-back", ""), ("cue", "hand-back-on-cue")], ids=["receiver", "sender"]
)
def test_a_hand_back_moves_the_rest_of_an_offer_to_tcp(bed, receiver, sender):
    # The send must outlast the wake-up of the thread that hands back, and a card moves a mebibyte in 0.1 ms.
    size = bed.size(shm=256 * MIB, rdma=LARGE)
    lend(bed, f"{RECEIVER} get {MIB} {receiver} get-rest", f"{SENDER} anonymous {size} {sender} put {size}")
    bed.assert_on_tcp(MIB)
    assert_large_send_began_as_zcopy(bed)


@pytest.mark.parametrize("sending", ["", "nonblocking"], ids=["blocking", "nonblocking"])
def test_fionread_announces_only_what_a_read_gives(bed, sending):
    bed.assert_on_lane(lend(bed, f"{RECEIVER} trust-fionread get {4 * MIB}", f"{SENDER} {sending} put {4 * MIB}"))


@pytest.mark.parametrize("side", ["server", "client"])
@pytest.mark.parametrize("reading", ["", "trust-poll"], ids=["blocking", "polling"])
def test_a_dead_link_moves_the_rest_of_an_offer_to_tcp(bed, side, reading):
    """A cut at the server loses the writes, and one at the client the targets and acknowledgements."""
    processes = start_lend(bed, f"{RECEIVER} {reading} get {MIB} post begun get-rest", f"{SENDER} put-until stop")
    bed.server.posted("begun")
    bed.alter(getattr(bed, side), *(("card-cut", "card-heal") if bed.card else (CUT, HEAL)))
    assert eventually(lambda: bed.traffic().tcp_bytes > MIB, bed.server.seconds)
    bed.client.write("stop", "")
    finish(bed, processes)
    assert_large_send_began_as_zcopy(bed)


def test_the_death_of_the_receiver_ends_an_offer(bed):
    _, client = start_lend(bed, f"{RECEIVER} get {MIB} kill", f"{SENDER} put-part put-part")
    assert client.wait().end.posted("end")["ending"] in ("ECONNRESET", "EPIPE")
    assert_large_send_began_as_zcopy(bed)


@pytest.mark.parametrize("threshold", ["auto", "64k"])
@pytest.mark.card_settings(CARD_GIGABITS="4")
def test_another_threads_short_sends_fall_between_offers(bed, threshold):
    program = f"python3 {bed.client.stage}/two_writers.py"
    size, count = 3_000_000, bed.size(shm=24, rdma=3)
    work, env = f"{bed.address} {bed.port} {size} {count}", {"SIDELANE_ZCOPY_THRESHOLD": threshold}
    reader = bed.server.start(f"{program} listen {work}", port=bed.port, env=env)
    bed.client.run(f"{program} connect {work}", env=env)
    reader.wait()
    bed.assert_on_lane(size * count)
    assert zcopy_bytes(bed.client) > 0
