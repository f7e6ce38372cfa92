"""A new lane is tested first, so a fault of a card or a path costs the lane and never the connection."""

import signal
from datetime import datetime

import pytest

from harness import MIB, Mode, eventually
from harness.lending import SMALL_LANES
from harness.links import assert_ends_whole, start_stream
from harness.workloads import start_talk, talk

SIZE = MIB
SERVER, CLIENT = f"answer recv {SIZE} send {SIZE} eof", f"probe 2 send {SIZE} recv {SIZE}"
FLAWS = [
    ("mlx5", "inline", "a write arrived with wrong bytes"),
    ("irdma", "chain", "a completion had the wrong length"),
    ("irdma_44", "immediate", "a completion had the wrong length or immediate data"),
    ("mlx5", "sends", "a send arrived with wrong bytes"),
    ("mlx4", "writes", "a write with no immediate data arrived with wrong bytes"),
    ("mlx4", "windows", "a request failed"),
    ("iwarp", "inline", "a write arrived with wrong bytes"),
    ("iwarp", "writes", "a write arrived with wrong bytes"),
]
# The IP packets from 4,096 bytes up, and Soft-RoCE's opcode for the middle of a write.
LARGE, MIDDLE = "u16 0x1000 0xf000 at 2", "u8 7 0xff at 28"


def drop(bed, end, packets):
    matches = f"match ip protocol 17 0xff match ip dport 4791 0xffff match {packets}"
    change = f"tc filter add dev eth0 ingress pref 4 protocol ip u32 {matches} action drop"
    bed.alter(end, change, "tc filter del dev eth0 ingress pref 4")


def lines(bed):
    return bed.server.report() + bed.client.report()


def assert_failed_its_test(bed, flaw):
    assert bed.client.read("probes").split() == ["tcp"]
    assert {line["lane"] for line in lines(bed)} == {"tcp"}
    assert any(line["reason"] == "link-down" and flaw in line["detail"] for line in lines(bed)), lines(bed)


@pytest.mark.parametrize("mode", [Mode.LAZY, Mode.EAGER])
@pytest.mark.parametrize(
    ("bed", "flaw"),
    [pytest.param(card, flaw, marks=pytest.mark.card_settings(CARD_FAULT=fault)) for card, fault, flaw in FLAWS],
    ids=[f"{card}-{fault}" for card, fault, _ in FLAWS],
    indirect=["bed"],
)
def test_a_faulty_card_costs_only_the_lane(bed, flaw, mode):
    wrapper = SMALL_LANES if bed.card == "mlx4" else ""
    talk(bed, SERVER, CLIENT, (mode, mode), {"SIDELANE_EAGER_WAIT": "200ms"}, wrapper)
    assert_failed_its_test(bed, flaw)


@pytest.mark.lanes("rdma")
@pytest.mark.parametrize("sides", [["server"], ["client"], ["server", "client"]], ids="-".join)
def test_a_path_that_drops_large_packets_never_gets_payload(bed, sides):
    """No lane, and so no hand-back, means that no send has waited for the path's time-out."""
    for side in sides:
        drop(bed, getattr(bed, side), LARGE)
    talk(bed, SERVER, CLIENT.replace("probe 2", "probe 5"), (Mode.LAZY, Mode.LAZY))
    assert_failed_its_test(bed, "the path drops large packets")


@pytest.mark.lanes("mlx5")
@pytest.mark.card_settings(CARD_FAULT="narrow")
def test_a_peer_that_is_killed_during_the_test_leaves_an_error_or_an_end(bed):
    """The lost write keeps both ends in the test for seconds."""
    server, client = start_talk(
        bed, "recv 5 send 5 await never", "send 5 recv 5 drain post end", (Mode.LAZY, Mode.LAZY)
    )
    assert eventually(lambda: bed.card_counts()["requests"], bed.client.seconds)
    server.stop(signal.SIGKILL)
    assert client.wait().end.posted("end")["ending"] == "eof"
    assert eventually(lambda: bed.card_counts()["live_queue_pairs"] == 0, bed.client.seconds)


@pytest.mark.lanes("mlx5")
@pytest.mark.card_settings(CARD_FAULT="narrow")
def test_a_peer_that_is_stopped_during_the_test_holds_no_send_up(bed):
    scripts = "recv 5 send 5 recv 1000 eof", "send 5 recv 5 await go send 1000"
    server, client = start_talk(bed, *scripts, (Mode.LAZY, Mode.LAZY))
    assert eventually(lambda: bed.card_counts()["requests"], bed.client.seconds)
    server.send_signal(signal.SIGSTOP)
    bed.client.write("go", "")
    client.wait()
    server.send_signal(signal.SIGCONT)
    server.wait()


@pytest.mark.lanes("rdma")
@pytest.mark.slow
def test_a_path_whose_lanes_keep_dying_is_tried_less_and_less_often(bed):
    """It passes the test, and loses each packet from the middle of a long write."""
    drop(bed, bed.server, MIDDLE)
    processes = start_stream(bed, {"SIDELANE_LOG": "min-level 7 destination file ./log"})

    def times(event):
        return [
            datetime.fromisoformat(line.split()[0]) for line in bed.client.read("log").splitlines() if event in line
        ]

    assert eventually(lambda: len(times("on the rdma lane")) > 8, bed.client.seconds)
    assert_ends_whole(bed, processes)
    births = times("on the rdma lane")
    assert (births[8] - births[7]).total_seconds() > 1.8
    assert births[8] - births[7] > 2 * (births[1] - births[0])
