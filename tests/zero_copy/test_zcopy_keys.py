"""A key opens one buffer, to one connection, for one call."""

import pytest

from harness import KIB, Mode
from harness.lending import SMALL_LANES, without_windows, zcopy_bytes

# The mock needs immediate data. paths/test_iwarp.py checks the keys on iWARP.
pytestmark = [pytest.mark.lanes("rdma"), pytest.mark.cards(but="iwarp")]

SIZE = 64 * KIB


def survive(bed, misuse, connections, env=None):
    target = f"{bed.address} {bed.port}"
    mock = bed.server.start(f"mock-rdma-peer {target} {misuse}", Mode.PLAIN, port=bed.port)
    connect = f"connect {target} cue " * connections
    script = f"{connect} anonymous {SIZE} get {SIZE} cue await misused unchanged"
    victim = bed.client.start(f"{SMALL_LANES if bed.card else ''} lend {script}", env=env)
    mock.wait()
    bed.client.write("misused", "")
    victim.wait()
    bed.assert_left_tcp(SIZE, connections=connections)
    assert zcopy_bytes(bed.client, "received") == SIZE


@pytest.mark.parametrize("access", ["write", "read"])
def test_a_key_is_void_once_the_call_has_returned(bed, access):
    survive(bed, f"late-{access}", connections=1)


@pytest.mark.no_card
def test_a_key_is_void_once_the_call_has_returned_on_a_device_without_windows(bed):
    survive(bed, "late-write", connections=1, env={"LD_PRELOAD": without_windows(bed)})
    assert "no windows" in bed.client.processes[0].stderr


@pytest.mark.parametrize("memory", ["window", "ring"])
def test_a_live_key_is_useless_on_another_connection(bed, memory):
    survive(bed, f"foreign-{memory}", connections=2)


@pytest.mark.no_card
@pytest.mark.lanes("mlx5_39", "irdma", "bnxt_re", "hfi1")
def test_a_lane_without_direct_receives_opens_no_window_that_the_card_cannot_be_trusted_with(bed):
    survive(bed, "late-write", connections=1)
    assert bed.card_counts()["binds"] == 0
