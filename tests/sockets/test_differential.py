"""The kernel is the specification: each C case prints the same trace on a lane as on kernel TCP."""

import difflib
import os
import re

import pytest

from harness import ROOT, Mode, NotOnLane
from harness.variants import ON_SHM, Variant

SOURCES = sorted((ROOT / "tests/differential/cases").glob("*.c"))
CASES = [
    pytest.param(name, id=f"{source.stem}-{name}")
    for source in SOURCES
    for name in re.findall(r"^CASE\((\w+)\)", source.read_text(), re.MULTILINE)
]
SEEDS = range(int(os.environ.get("DIFFERENTIAL_SEEDS", "8")))
# These leave a ring full with nobody reading. With no options, that hands the lane back after 20 ms.
FULL_RING_CASES = [
    "a_negative_time_out_means_that_a_write_does_not_wait",
    "a_write_heeds_nonblocking_mode_that_a_raw_call_has_set",
    "epoll_edge_trigger_fires_when_a_full_socket_drains",
    "the_send_queue_empties_once_the_peer_has_read",
    "a_send_time_out_gives_eagain",
    "sendfile_keeps_its_socket_when_the_number_is_reused",
    "sendfile_keeps_its_file_when_the_number_is_reused",
    "sendfile_leaves_the_files_record_lock_alone",
    "calls_that_are_left_by_a_jump_leak_nothing",
    "calls_that_are_cancelled_leak_nothing",
    "sendfile_has_moved_its_offset_when_a_handler_jumps_out",
    "the_sockets_time_out_ends_a_splice_and_a_sendfile",
    "poll_sees_a_full_socket_become_writable",
    "a_full_socket_has_bytes_in_its_send_queue",
    "a_socket_is_full_once_it_has_notsent_lowat_bytes_unsent",
    "a_signal_interrupts_a_write",
    "shutdown_wakes_a_blocked_writer",
    "the_peers_close_wakes_a_blocked_reader_and_writer",
    "cancelling_a_blocked_writer_leaves_the_socket_usable",
]
FAILED_PROOF = 3
HAND_BACK = "differential: not on a lane: a connection went back to TCP"


def assert_traces_agree(bed, address, case, settings=None, may_hand_back=False):
    """Both ends are in one process, so both runs use the server's host and its kernel."""
    on_tcp = bed.server.run(f"differential tcp {address} {case}", Mode.PLAIN).stdout
    assert on_tcp, "the case shows nothing"
    env = {"SIDELANE_LANE": bed.lane} if bed.lane == "rdma" or not bed.variant.value else {}
    kind = "churn" if bed.variant.has_churn else "lane"
    run = bed.start_both_ends(f"differential {kind} {address} {case}", env | (settings or {}))
    status = run.status(bed.server.seconds)
    difference = difflib.unified_diff(on_tcp.splitlines(), run.stdout.splitlines(), "tcp", bed.lane, lineterm="", n=6)
    if lines := list(difference):
        pytest.fail("\n".join(["the traces differ", *lines[:60], run.stderr]), pytrace=False)
    if status != FAILED_PROOF or set(run.stderr.splitlines()) != {HAND_BACK}:
        assert status == 0, run.stderr
    elif not may_hand_back:
        raise NotOnLane("a connection went back to TCP")
    if not bed.variant.has_churn:
        assert bed.lane in {line["lane"] for line in bed.server.report()}
    elif bed.variant.plain_end:
        assert "left TCP" not in run.stderr
    elif "left TCP" not in run.stderr:
        raise NotOnLane("no connection of the case was seen on a lane")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.variants(*ON_SHM)
@pytest.mark.cards("", "churn")
@pytest.mark.siw
def test_lane_matches_kernel(bed, case):
    may_hand_back = bed.variant is Variant.DEFAULT and case in FULL_RING_CASES
    assert_traces_agree(bed, bed.address, case, may_hand_back=may_hand_back)


@pytest.mark.parametrize("case", FULL_RING_CASES)
@pytest.mark.lanes("shm-default")
def test_only_the_stall_time_costs_a_full_ring_its_lane(bed, case):
    assert_traces_agree(bed, bed.address, case, {"SIDELANE_STALL_TIME": "1s"})


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.variants(*ON_SHM, "rdma-churn")
@pytest.mark.cards("", "churn")
@pytest.mark.siw
def test_random_calls_match_kernel(bed, seed):
    calls = bed.seed if bed.variant.has_churn else seed
    assert_traces_agree(bed, bed.address6 if seed % 2 else bed.address, f"random_calls {calls}")


@pytest.mark.lanes("shm")
def test_a_case_that_stays_on_tcp_fails_its_proof(bed):
    run = bed.server.run(f"differential lane {bed.address} random_calls", Mode.PLAIN, status=FAILED_PROOF)
    assert "never left TCP" in run.stderr
