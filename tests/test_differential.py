"""The kernel is the specification: each C case prints the same trace on a lane as on kernel TCP."""

import difflib
import os
import re

import pytest

from harness import ROOT, Mode

SOURCES = sorted((ROOT / "tests/differential/cases").glob("*.c"))
CASES = [
    pytest.param(name, id=f"{source.stem}-{name}")
    for source in SOURCES
    for name in re.findall(r"^CASE\((\w+)\)", source.read_text(), re.MULTILINE)
]
SEEDS = range(int(os.environ.get("DIFFERENTIAL_SEEDS", "8")))


def assert_traces_agree(bed, address, case):
    """Both ends are in one process, so both runs use the server's host and its kernel."""
    on_tcp = bed.server.run(f"differential tcp {address} {case}", Mode.PLAIN).stdout
    assert on_tcp, "the case shows nothing"
    run = bed.server.start(f"differential lane {address} {case}", env={"SIDELANE_LANE": bed.lane})
    status = run.status(bed.server.seconds)
    difference = difflib.unified_diff(on_tcp.splitlines(), run.stdout.splitlines(), "tcp", bed.lane, lineterm="", n=6)
    if lines := list(difference):
        pytest.fail("\n".join(["the traces differ", *lines[:60], run.stderr]), pytrace=False)
    assert status == 0, run.stderr
    assert bed.lane in {line["lane"] for line in bed.server.report()}


@pytest.mark.parametrize("case", CASES)
def test_lane_matches_kernel(bed, case):
    assert_traces_agree(bed, bed.address, case)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_calls_match_kernel(bed, seed):
    assert_traces_agree(bed, bed.address6 if seed % 2 else bed.address, f"random_calls {seed}")


@pytest.mark.lanes("shm")
def test_a_case_that_stays_on_tcp_fails_its_proof(bed):
    run = bed.server.run(f"differential lane {bed.address} random_calls", Mode.PLAIN, status=3)
    assert "never left TCP" in run.stderr
