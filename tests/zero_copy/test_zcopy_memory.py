"""Zero copy moves the bytes that the program sees, whatever it does to its memory.

`give` and `take` fail unless a transfer goes by zcopy, and with `cached` unless its registration was kept.
"""

import pytest

from harness import KIB, MIB
from harness.lending import FORCED, lend, without_windows, zcopy_bytes

pytestmark = [pytest.mark.lanes("rdma"), pytest.mark.cards]

SIZE = 256 * KIB
REMAPPINGS = ["unmap", "map-over", "map-over-one-page", "grow", "shrink-and-grow", "move-away", "move-onto", "discard"]


def take_cached(bed):
    """On iWARP a reader's registration is the peer's key, and so must end with each call."""
    return "take zcopy" if bed.is_iwarp else "take cached"


def lend_alike(bed, script, env=FORCED):
    """Both ends follow one script, with a field for each transfer: `{zcopy}` or `{cached}`."""
    server = script.format(zcopy="take zcopy", cached=take_cached(bed))
    return lend(bed, server, script.format(zcopy="give zcopy", cached="give cached"), env)


@pytest.mark.parametrize(
    ("memory", "change"), [*(("anonymous", change) for change in REMAPPINGS), ("malloc", "free"), ("heap", "free")]
)
def test_a_cached_buffer_that_gets_new_pages_is_registered_again(bed, memory, change):
    bed.assert_on_lane(lend_alike(bed, f"{memory} {SIZE} {{cached}} {change} {{cached}} {change} {{cached}}"))


def test_a_cached_buffer_may_be_replaced_by_a_shared_segment(bed):
    bed.assert_on_lane(lend_alike(bed, f"anonymous {SIZE} {{cached}} attach-over {{zcopy}} {{zcopy}}"))


def test_a_guard_region_ends_a_kept_registration(bed):
    """Only the count can show it: the lab's kernel has no guard regions, and the model holds no pages."""
    guards = 5
    bed.assert_on_lane(lend_alike(bed, f"anonymous {SIZE} {{cached}} " + "guard {cached} " * guards))
    assert bed.client.report()[0]["cache"]["misses"] > guards


def test_a_cached_buffer_stays_the_parents_after_a_fork(bed):
    payload = lend_alike(bed, f"anonymous {SIZE} {{cached}} share-with-child {{cached}} {{cached}}")
    bed.assert_left_tcp(payload, tcp_share=0.75)


def test_another_thread_may_remap_memory_during_transfers(bed):
    turns = "{cached} discard {zcopy} map-over-one-page " * 8
    bed.assert_on_lane(lend_alike(bed, f"anonymous {SIZE} {{cached}} keep-remapping {turns} calm"))


def test_a_send_that_races_with_a_discard_leaves_no_stale_pages_for_the_next(bed):
    start, turns = f"anonymous {SIZE}", 30
    server, client = "skip-buffer take zcopy " * turns, "send-while-discarding give zcopy " * turns
    bed.assert_on_lane(lend(bed, f"{start} {take_cached(bed)} {server}", f"{start} give cached {client}"))


def test_another_thread_may_fork_during_transfers(bed):
    script = f"anonymous {MIB} {{0}} keep-forking {{1}} {8 * MIB} calm {{0}}"
    lend(bed, script.format(take_cached(bed), "get"), script.format("give cached", "put"))
    assert zcopy_bytes(bed.client) > 2 * MIB


@pytest.mark.parametrize("memory", ["stack", "static"])
def test_a_buffer_may_be_a_variable(bed, memory):
    bed.assert_on_lane(lend_alike(bed, f"{memory} {SIZE} {{zcopy}} {{zcopy}} {{zcopy}}"))


def test_a_shared_file_may_be_rewritten_and_truncated_between_transfers(bed):
    bed.assert_on_lane(lend_alike(bed, f"shared-file {SIZE} {{zcopy}} {{zcopy}} truncate {{zcopy}} {{zcopy}}"))


@pytest.mark.parametrize("memory", ["private-file", "read-only-private-file"])
def test_a_private_mapping_still_follows_its_file_after_a_send(bed, memory):
    client = f"{memory} {SIZE} put {3 * SIZE} truncate put {3 * SIZE}"
    bed.assert_on_lane(lend(bed, f"private-file {SIZE} get {3 * SIZE} truncate get {3 * SIZE}", client))


def test_read_only_data_can_be_sent(bed):
    bed.assert_on_lane(lend(bed, f"anonymous {SIZE} get-rest", f"read-only {SIZE} put {4 * SIZE}"))


@pytest.mark.lanes("shm", "rdma")
def test_a_large_unmapped_buffer_gives_efault_and_the_stream_goes_on(bed):
    take, give = (take_cached(bed), "give cached") if bed.lane == "rdma" else (f"get {SIZE}", f"put {SIZE}")
    bed.assert_on_lane(lend(bed, f"anonymous {SIZE} {take} {take}", f"anonymous {SIZE} {give} send-unmapped {give}"))


def test_a_buffer_larger_than_the_locked_memory_budget_goes_in_pieces(bed):
    env = FORCED | {"SIDELANE_LOCKED_MEMORY": "1M"}
    bed.assert_on_lane(lend_alike(bed, f"anonymous {4 * MIB} {{zcopy}}", env))


@pytest.mark.parametrize(
    ("receiver", "sender"),
    [
        ("nonblocking", "nonblocking"),
        ("vectored", "vectored"),
        ("", f"shared-file {MIB} by-sendfile"),
        (f"pieces {48 * KIB}", ""),
    ],
    ids=["non-blocking", "iovecs", "sendfile", "smaller-reads"],
)
def test_every_way_to_make_a_large_transfer_is_zcopy(bed, receiver, sender):
    server, client = (
        f"anonymous {MIB} {receiver} take zcopy take zcopy",
        f"anonymous {MIB} {sender} give zcopy give zcopy",
    )
    bed.assert_on_lane(lend(bed, server, client))


def test_a_reader_of_tiny_pieces_gets_offered_bytes_through_the_ring(bed):
    server = f"anonymous {SIZE} take zcopy pieces 1000 get {2 * SIZE} pieces {SIZE} take zcopy"
    bed.assert_on_lane(lend(bed, server, f"anonymous {SIZE} give zcopy put {2 * SIZE} give zcopy"))


@pytest.mark.no_card
def test_a_device_without_memory_windows_has_zero_copy_too(bed):
    env = FORCED | {"LD_PRELOAD": without_windows(bed)}
    bed.assert_on_lane(lend_alike(bed, f"anonymous {SIZE} {{zcopy}} {{zcopy}} unmap {{zcopy}}", env))
    assert "no windows" in bed.server.processes[0].stderr
