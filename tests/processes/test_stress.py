"""Sockets move between processes amid kills, stops and drains, and every byte arrives. See tests/stress.

STRESS_SECONDS sets the length of each run, and CHURN_SEED its seed.
"""

import os

import pytest

from harness import Mode, NotOnLane

SECONDS = int(os.environ.get("STRESS_SECONDS", "10"))
# The last conversations must end, and the program gives a hang 20 s.
GRACE_SECONDS = 60

pytestmark = pytest.mark.slow


def stress(bed, mode, plan=None):
    """Gives the client's counts."""
    bed.server.writes_report = bed.client.writes_report = False
    bed.server.start(f"stress serve {bed.listening_address} {bed.port}", mode, port=bed.port)
    # A process's first lane on a card takes 30 ms.
    plan = plan or f"--seed {bed.seed} --seconds {SECONDS}"
    options = f"{plan} {'--rdma --slowness 3' if bed.card else ''}"
    client = bed.client.start(f"stress ask {bed.address} {bed.port} {options}", mode)
    if client.wait(None, SECONDS + GRACE_SECONDS).status() != 0:
        pytest.fail(client.stderr, pytrace=False)
    return client.json()


@pytest.mark.lanes("shm")
def test_tcp_gives_all_that_the_program_asks(bed):
    counts = stress(bed, Mode.PLAIN)
    assert counts["left_tcp"] == counts["excused_resets"] == 0
    bed.assert_on_tcp(counts["bytes"])


@pytest.mark.lanes("shm", "shm-churn", "bridge", "mlx5")
def test_moved_sockets_lose_no_byte(bed):
    """Short conversations, holders without the library and hand-backs put about half of the bytes on TCP."""
    counts = stress(bed, Mode.LAZY)
    bed.assert_left_tcp(counts["bytes"], connections=counts["conversations"], tcp_share=0.85)
    # On shm a relative gets a reset only if the owner dies within microseconds of a seal or a resend.
    assert bed.card or counts["excused_resets"] <= 3 + counts["conversations"] / 50
    if counts["left_tcp"] < counts["conversations"] / 4:
        raise NotOnLane(f"too few conversations had a lane: {counts}")


@pytest.mark.lanes("shm")
def test_a_sender_whose_long_last_write_crosses_a_seal_loses_nothing_to_a_kill(bed):
    """In this conversation a server sends 2 MB in two writes and is killed, while its client's heir switches."""
    counts = stress(bed, Mode.LAZY, "--seed 1992940090 --replay 13829 --seconds 3")
    bed.assert_left_tcp(counts["bytes"], connections=counts["conversations"], tcp_share=0.95)


@pytest.mark.lanes("shm")
def test_an_heir_loses_nothing_to_a_sender_that_is_killed_as_the_socket_goes_over_an_exec(bed):
    """In this conversation a forked child execs, while its parent has bytes unread and the client dies."""
    counts = stress(bed, Mode.LAZY, "--seed 2476153279 --replay 36065 --seconds 5")
    assert counts["left_tcp"] > counts["conversations"] / 2


@pytest.mark.lanes("mlx5")
def test_a_shutdown_holds_though_its_holder_is_killed_as_the_reader_gives_its_socket_away(bed):
    """In this conversation a server's heir sends, shuts down and dies, while the client starts a child."""
    counts = stress(bed, Mode.LAZY, "--seed 3895663879 --replay 27113 --seconds 3")
    assert counts["left_tcp"] > counts["conversations"] / 2


@pytest.mark.lanes("mlx5")
def test_no_holder_takes_a_lane_after_one_without_the_library_has_relayed_the_socket(bed):
    """In this conversation it passes the socket back and goes on using it, while the first has it in epoll."""
    assert stress(bed, Mode.LAZY, "--seed 1201612032 --replay 22695 --seconds 3")["conversations"] > 0
