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


def assert_traces_agree(bed, address, case, settings=None):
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
    if bed.variant is Variant.DEFAULT and not settings and "went back to TCP" in run.stderr:
        # With no options, a case that keeps a ring full is handed back. Nothing else may cost it the lane.
        return assert_traces_agree(bed, address, case, {"SIDELANE_STALL_TIME": "1s"})
    assert status == 0, run.stderr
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
    assert_traces_agree(bed, bed.address, case)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.variants(*ON_SHM, "rdma-churn")
@pytest.mark.cards("", "churn")
@pytest.mark.siw
def test_random_calls_match_kernel(bed, seed):
    calls = bed.seed if bed.variant.has_churn else seed
    assert_traces_agree(bed, bed.address6 if seed % 2 else bed.address, f"random_calls {calls}")


@pytest.mark.lanes("shm")
def test_a_case_that_stays_on_tcp_fails_its_proof(bed):
    run = bed.server.run(f"differential lane {bed.address} random_calls", Mode.PLAIN, status=3)
    assert "never left TCP" in run.stderr
