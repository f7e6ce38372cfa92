"""Each reason for staying on TCP is provoked by a test, here or in the file that ELSEWHERE names."""

import re

import pytest

from harness import KIB, ROOT, Mode, eventually
from harness.links import CUT, HEAL, assert_ends_whole, reaches_rdma, start_stream
from harness.workloads import PROBE, start_talk, talk

# What provoke.py does for each reason, and how its connection starts.
DEEDS = {
    "not-drained": ("leave_bytes_unread", Mode.LAZY),
    "half-closed": ("shut_down_at_once", Mode.LAZY),
    "untracked-io": ("write_past_libc", Mode.LAZY),
    "shared": ("take_turns", Mode.LAZY),
    "forked": ("lend_to_a_child", Mode.EAGER),
    "aio": ("poll_by_aio", Mode.EAGER),
    "urgent-data": ("send_urgent_data", Mode.EAGER),
    "socket-option": ("ask_for_signals", Mode.EAGER),
    "quiesced": ("exec_with_close_on_exec", Mode.EAGER),
    "idle": ("fall_idle", Mode.EAGER),
}
ELSEWHERE = {
    "paths/test_bad_peers.py": ["bad-peer"],
    "processes/test_bypasses.py": ["interposed", "other-libc"],
    "processes/test_raw_calls.py": ["raw-calls"],
    "processes/test_escape_routes.py": ["passed", "splice"],
    "processes/test_escapes.py": ["exec", "stdio"],
    "paths/test_fallback.py": [
        *["no-rule", "rule", "bad-config", "short-lived"],
        *["no-rdma-library", "no-rdma-device", "no-rdma-route"],
    ],
    "sockets/test_orderings.py": ["closed", "stalled"],
    "processes/test_io_uring.py": ["io-uring"],
    "paths/test_containers.py": ["nat", "shared-dir", "no-callback", "unstamped"],
    "paths/test_true_reasons.py": ["no-shared-dir", "peer-left", "unused"],
    "paths/test_protected_paths.py": ["protected-path"],
    "commands/test_drain.py": ["drained"],
    "paths/test_pairings.py": ["no-answer"],
    "configuration/test_settings.py": ["remote-peer", "no-resources"],
}


def test_every_reason_has_a_test_and_a_line_in_the_manual():
    reasons = re.findall(r'^ +\w+ = \d+, "([a-z-]+)"', (ROOT / "src/wire/reason.rs").read_text(), re.MULTILINE)
    here = [*DEEDS, "unproven", "seccomp", "link-down"]
    assert sorted(reasons) == sorted(here + [reason for listed in ELSEWHERE.values() for reason in listed])
    for file, listed in ELSEWHERE.items():
        assert [reason for reason in listed if f'"{reason}"' not in (ROOT / "tests" / file).read_text()] == []
    tables = (ROOT / "docs/troubleshooting.md").read_text().partition("## Details")[0]
    documented = re.findall(r"^\| `([a-z-]+)` \|", tables, re.MULTILINE)
    assert documented == [*reasons, "no-library", "untracked"]


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("reason", DEEDS)
def test_the_report_names(bed, reason):
    deed, mode = DEEDS[reason]
    bed.client.run(f"python3 {bed.client.stage}/provoke.py {deed} {bed.port}", mode)
    assert reason in bed.client.reasons()


@pytest.mark.lanes("shm")
def test_a_seal_that_names_another_reply_socket_is_unproven(bed):
    mock = f"python3 {bed.server.stage}/mock_peer.py other-box {bed.address} {bed.port}"
    bed.server.start(mock, Mode.PLAIN, port=bed.port)
    bed.client.run(f"talk connect {bed.address} {bed.port} send {KIB} drain")
    assert [(line["lane"], line["reason"]) for line in bed.client.report()] == [("tcp", "unproven")]


@pytest.mark.lanes("shm")
def test_the_peer_learns_of_a_seccomp_filter(bed):
    talk(bed, "answer recv 5 send 5 eof", f"{PROBE} seccomp-by-prctl send 5 recv 5")
    assert bed.server.reasons() == {"seccomp"}


@pytest.mark.lanes("shm")
def test_a_socket_inherited_as_standard_input_is_untracked_and_a_plain_peer_has_no_library(bed):
    scripts = "recv 5 post ready await never", "stdin exec send 5 await never"
    start_talk(bed, *scripts, (Mode.PLAIN, Mode.LAZY))
    bed.server.posted("ready")
    rows = bed.client.run(f"sidelane stat --json --port {bed.port}", Mode.PLAIN).json()
    assert {row["reason"] for row in rows} == {"no-library", "untracked"}


@pytest.mark.lanes("rdma")
def test_a_cut_link_is_down(bed):
    def reasons():
        ends = (bed.server, bed.client)
        return {row["reason"] for end in ends for row in end.run("sidelane stat --json", Mode.PLAIN).json()}

    processes = start_stream(bed)
    assert reaches_rdma(bed)
    bed.alter(bed.server, CUT, HEAL)
    assert eventually(lambda: "link-down" in reasons(), 30)
    assert_ends_whole(bed, processes)
