"""CPython's own network suites fail nothing under --eager that passes on TCP."""

from collections import Counter
from xml.etree import ElementTree

import pytest

from harness import Mode, lane_bytes

SUITES = ["socket", "ssl", "asyncio", "selectors", "socketserver", "httpservers", "ftplib"]
# Neither family has anything to do with TCP, and VSOCK would reach beyond the namespace.
OPTIONS = "-u network -i '*VSOCK*' -i '*UDPLITE*' --timeout 400"


def run_suite(end, suite, launcher="", only=()):
    """Gives the names of the tests that ran, and of those that failed."""
    results = f"results-{len(end.processes)}.xml"
    chosen = " ".join(f"--match {name}" for name in only)
    command = f"{launcher} python3 -m test {OPTIONS} {chosen} --verbose3 --junit-xml {results} test_{suite}"
    end.start(command, Mode.PLAIN).wait(status=None, seconds=420)
    assert end.read(results), "the suite hung or crashed"
    cases = list(ElementTree.fromstring(end.read(results)).iter("testcase"))
    failed = [case for case in cases if any(child.tag in ("error", "failure") for child in case)]
    return {case.get("name") for case in cases}, {case.get("name") for case in failed}


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("suite", SUITES)
def test_eager_fails_nothing_that_passes_on_tcp(bed, suite, record_property):
    ran, failed = run_suite(bed.client, suite, "sidelane run --eager --report report --")
    traffic, report = bed.traffic(), bed.client.report()
    on_lane = [line for line in report if line["lane"] == "shm"]
    reasons = Counter(line["reason"] for line in report if line["lane"] == "tcp").most_common()
    rest = ", ".join(f"{count} {reason}" for reason, count in reasons) or "none"
    record_property("summary", f"test_{suite}: {len(ran)} tests; {len(on_lane)} connection ends on shm; on TCP: {rest}")

    # Only the failures need a second run.
    failed_on_tcp = run_suite(bed.server, suite, only=failed)[1] if failed else set()
    assert ran
    assert sorted(failed - failed_on_tcp) == []
    # test_selectors makes its sockets with socketpair.
    assert on_lane or suite == "selectors"
    if suite in ("socket", "asyncio"):
        # These send enough to stand out from the headers: each byte is reported by both of its ends.
        assert traffic.tcp_bytes < sum(lane_bytes(line) for line in on_lane) / 2
