"""CPython's own network suites fail nothing that passes on TCP: under --eager, with no options, and under churn."""

from collections import Counter
from xml.etree import ElementTree

import pytest

from harness import MIB, Mode, NotOnLane, Variant, lane_bytes
from harness.bed import RDMA_MTU
from harness.variants import ON_SHM

SUITES = ["ftplib", "httpservers", "socketserver"]
SUITES += [pytest.param(name, marks=pytest.mark.slow) for name in ("socket", "ssl", "asyncio", "selectors")]
# A whole suite takes minutes in a guest.
LAB_CASES = ["'BasicTCPTest*'", "NonBlockingTCPTests", "TCPCloserTest", "'SendfileUsing*'"]
# Neither family has anything to do with TCP, and VSOCK would reach beyond the namespace.
OPTIONS = "-u network -i '*VSOCK*' -i '*UDPLITE*' --timeout 400"

# Debian 12's FTP server decodes each read of 1 KiB alone, so it fails on TCP too if one ends inside a character.
MEND_FTPLIB = """python3 -c '
import pathlib, test
original = pathlib.Path(test.__file__).with_name("test_ftplib.py")
text = original.read_text().replace("self.recv(1024)", "self.recv(1 << 16)").replace("__file__", repr(str(original)))
pathlib.Path("test_ftplib.py").write_text(text)
'"""


def run_suite(end, start, suite, only=()):
    """Gives the names of the tests that ran, and of those that failed."""
    results = f"results-{len(end.processes)}.xml"
    chosen = " ".join(f"--match {name}" for name in only)
    if suite == "ftplib":
        end.shell(MEND_FTPLIB)
        chosen += " --testdir ."
    start(f"python3 -m test {OPTIONS} {chosen} --verbose3 --junit-xml {results} test_{suite}").wait(None, seconds=420)
    assert end.read(results), "the suite hung or crashed"
    cases = list(ElementTree.fromstring(end.read(results)).iter("testcase"))
    failed = [case for case in cases if any(child.tag in ("error", "failure") for child in case)]
    return {case.get("name") for case in cases}, {case.get("name") for case in failed}


def assert_only_tcps_failures(bed, suite, ran, failed):
    assert ran
    if failed:
        _, failed_on_tcp = run_suite(bed.server, lambda command: bed.server.start(command, Mode.PLAIN), suite, failed)
        assert sorted(failed - failed_on_tcp) == []


def start_under_sidelane(bed, command):
    if bed.variant is Variant.AS_WRITTEN:
        return bed.server.start(f"sidelane run --eager --report report -- {command}", Mode.PLAIN)
    return bed.start_both_ends(command, env={})


@pytest.mark.lanes("shm")
@pytest.mark.variants(*ON_SHM)
@pytest.mark.parametrize("suite", SUITES)
def test_sidelane_fails_nothing_that_passes_on_tcp(bed, suite, record_property):
    ran, failed = run_suite(bed.server, lambda command: start_under_sidelane(bed, command), suite)
    traffic, report = bed.traffic(), bed.server.report()
    on_lane = [line for line in report if line["lane"] == "shm"]
    reasons = Counter(line["reason"] for line in report if line["lane"] == "tcp").most_common()
    rest = ", ".join(f"{count} {reason}" for reason, count in reasons) or "none"
    name = f"test_{suite} ({bed.variant.value or 'eager'})"
    record_property("summary", f"{name}: {len(ran)} tests; {len(on_lane)} connection ends on shm; on TCP: {rest}")

    assert_only_tcps_failures(bed, suite, ran, failed)
    if bed.variant.plain_end:
        assert not on_lane
    elif bed.variant is Variant.AS_WRITTEN:
        # test_selectors makes its sockets with socketpair.
        assert on_lane or suite == "selectors"
        if suite in ("socket", "asyncio"):
            # These send enough to stand out from the headers: each byte is reported by both of its ends.
            assert traffic.tcp_bytes < sum(lane_bytes(line) for line in on_lane) / 2
    elif suite in ("socket", "asyncio"):
        # The other suites' connections are too short to earn a lane.
        payload = sum(sum(line["received"].values()) for line in report)
        if not on_lane or traffic.tcp_bytes >= payload:
            raise NotOnLane(f"kernel TCP carried {traffic.tcp_bytes} bytes for a payload of {payload}")


@pytest.mark.slow
@pytest.mark.lanes
@pytest.mark.variants("rdma-default")
def test_the_tcp_cases_of_test_socket_fail_nothing_on_rdma_that_passes_on_tcp(bed):
    """They talk to `localhost`, which here becomes the guest's address on its RDMA device."""
    change = f"cp /etc/hosts /etc/hosts.usual; echo {bed.address} localhost >/etc/hosts"
    bed.alter(bed.server, change, "mv /etc/hosts.usual /etc/hosts")
    env = {"SIDELANE_LANE": "rdma"}
    ran, failed = run_suite(bed.server, lambda command: bed.server.start(command, env=env), "socket", LAB_CASES)
    assert_only_tcps_failures(bed, "socket", ran, failed)
    bed.assert_reported(bed.server, MIB)
    assert bed.traffic().rdma_packets * RDMA_MTU >= MIB / 2
