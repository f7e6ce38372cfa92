"""io_uring costs only the sockets that it touches. tests/differential has the cases for libc's `syscall`."""

import pytest

from harness import KIB, MIB, Mode
from harness.workloads import PROBE, talk

SIZE = 16 * KIB
TRUST = {"SIDELANE_TRUST_IO_URING": "on"}


@pytest.mark.variants("shm-default")
@pytest.mark.parametrize("steps", ["ring {}", "{} ring"], ids=["ring_first", "lane_first"])
def test_a_ring_for_files_changes_nothing(bed, steps):
    talk(bed, f"answer recv {MIB} answer eof", f"{steps.format(PROBE)} send {MIB} probe 0")
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.parametrize("way", ["by-ring", "by-fixed-file"])
def test_only_the_socket_that_a_ring_gets_goes_back_to_tcp(bed, way):
    other = f"{bed.address} {bed.port + 1}"
    bed.server.start(f"talk listen {other} serve", port=bed.port + 1)
    steps = (
        f"ring {PROBE} recv 1 connect {other} {PROBE} swap {way} recv {SIZE - 1} send {SIZE} shutdown eof swap probe 0"
    )
    talk(bed, f"answer send {SIZE} recv {SIZE} eof", steps)
    bed.assert_probed_lane(bed.client, times=3)
    assert bed.client.reasons() == {"io-uring", None}


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("ring", ["hidden-ring", "polled-ring"])
@pytest.mark.parametrize(("env", "reason"), [({}, "io-uring"), (TRUST, None)], ids=["default", "trusted"])
def test_a_ring_that_cannot_be_seen_keeps_the_process_on_tcp_unless_it_is_trusted(bed, ring, env, reason):
    talk(bed, "answer eof", f"{ring} probe {2 if reason else 20}", (Mode.LAZY, Mode.LAZY), env)
    assert bed.client.read("probes").split() == ["tcp" if reason else "lane"]
    assert bed.client.reasons() == {reason}


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("is_late", [False, True], ids=["ring_first", "lane_first"])
def test_a_ring_that_raw_calls_set_up_moves_every_byte(bed, is_late):
    ring = f"raw-plugin {bed.client.stage}/libraw.so raw-ring"
    target = f"{bed.address} {bed.port}"
    server = bed.server.start(
        f"talk listen {target} accept answer send {SIZE} recv {SIZE} eof", Mode.LAZY, port=bed.port
    )
    steps = f"connect {target} {PROBE} recv 1 {ring}" if is_late else f"{ring} connect {target} probe 0 recv 1"
    bed.client.run(f"talk {steps} by-ring recv {SIZE - 1} send {SIZE}")
    server.wait()
    assert bed.client.read("probes").split() == ["lane" if is_late else "tcp"]
    assert bed.client.reasons() == {"raw-calls"}


@pytest.mark.lanes("shm")
def test_the_requests_of_a_ring_that_liburing_has_resized_are_seen(bed):
    resize = f"ring-plugin {bed.client.stage}/libnew-uring.so resize"
    steps = f"ring {resize} {PROBE} recv 1 enter-by-libc by-ring recv {SIZE - 1} send {SIZE}"
    talk(bed, f"answer send {SIZE} recv {SIZE} eof", steps)
    bed.assert_probed_lane(bed.client)
    assert [line["detail"] for line in bed.client.report()] == ["the socket was given to a ring"]


@pytest.mark.lanes("shm")
@pytest.mark.parametrize(("env", "reason"), [({}, "io-uring"), (TRUST, None)], ids=["default", "trusted"])
def test_a_ring_of_the_first_liburing_is_not_read(bed, env, reason):
    program = (
        f"import ctypes, socket; s = socket.create_connection(('{bed.address}', {bed.port})); "
        f"s.recv({MIB}, socket.MSG_WAITALL); assert ctypes.CDLL('{bed.client.stage}/libold-uring.so').use_ring() == 0"
    )
    bed.server.start(f"talk listen {bed.address} {bed.port} accept send {MIB} eof", port=bed.port)
    bed.client.run(f'python3 -c "{program}"', env=env)
    bed.assert_left_tcp(MIB)
    assert bed.client.reasons() == {reason}
