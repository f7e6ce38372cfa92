"""Calls that pass the hooks by work on a lane, or end on TCP with a true reason. None hangs or misdirects a byte."""

import time

import pytest

from harness import KIB, LIBRARY, MIB
from harness.workloads import PROBE, start_talk, talk

CLONE_FILES = 0x400
SIZE = 256 * KIB
EXCHANGE = f"send {SIZE} recv {SIZE}"
ANSWER = f"recv {SIZE} send {SIZE}"


@pytest.mark.parametrize("route", ["deep-bound {stage}/libcourier.so", "libc-handle"])
@pytest.mark.variants("shm-default", "shm-churn")
def test_functions_that_are_bound_to_libc_use_the_lane(bed, route):
    route = route.format(stage=bed.client.stage)
    talk(bed, f"answer {ANSWER} {ANSWER} eof", f"{PROBE} {route} {EXCHANGE} {EXCHANGE}")
    bed.assert_on_lane(4 * SIZE)


@pytest.mark.lanes("shm")
def test_pythons_ctypes_uses_the_lane(bed):
    program = (
        f"import ctypes, socket; s = socket.create_connection(('{bed.address}', {bed.port})); "
        f"assert ctypes.CDLL('libc.so.6').recv(s.fileno(), ctypes.create_string_buffer({MIB}), {MIB}, 0x100) == {MIB}"
    )
    server = bed.server.start(f"talk listen {bed.address} {bed.port} accept send {MIB} eof", port=bed.port)
    bed.client.run(f'python3 -c "{program}"')
    server.wait()
    bed.assert_on_lane(MIB)


def test_a_second_libc_moves_the_process_to_tcp(bed):
    talk(bed, f"answer {ANSWER} eof", f"{PROBE} other-libc {bed.client.stage}/libcourier.so {EXCHANGE}")
    bed.assert_probed_lane(bed.client)
    assert bed.client.reasons() == {"other-libc"}


@pytest.mark.variants("shm-default", "shm-churn")
def test_a_child_of_clone_takes_the_stream_over_and_earns_a_lane(bed):
    talk(bed, f"answer send {KIB} {ANSWER} answer eof", f"{PROBE} recv 1 clone 0 recv {KIB - 1} {EXCHANGE} probe 2")
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.parametrize("steps", ["clone 0 exec", f"clone {CLONE_FILES}"])
def test_the_stream_is_whole_after(bed, steps):
    talk(bed, f"answer send {KIB} {ANSWER} eof", f"{PROBE} recv 1 {steps} recv {KIB - 1} {EXCHANGE}")
    bed.assert_probed_lane(bed.client)


def test_a_program_that_only_leaves_bytes_unread_keeps_its_lane(bed):
    server, client = start_talk(bed, f"answer await go recv {KIB} answer eof", f"{PROBE} send {KIB} post sent {PROBE}")
    bed.client.posted("sent")
    bed.forget_traffic()
    time.sleep(1)
    assert bed.traffic().tcp_bytes < KIB
    bed.server.write("go", "")
    client.wait()
    server.wait()
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("order", ["{other} {sidelane}", "{sidelane} {other}"], ids=["before", "after"])
def test_another_library_sees_every_call_that_it_hooks(bed, order):
    preload = order.format(sidelane=bed.server.stage / LIBRARY.name, other=bed.server.stage / "libcounter.so")
    scripts = f"libc-handle send {SIZE} eof", f"recv {SIZE}"
    server, client = start_talk(bed, *scripts, env={"LD_PRELOAD": preload})
    server.wait()
    assert client.wait().stdout == f"{SIZE}\n"
    if order.startswith("{other}"):
        bed.assert_on_lane(SIZE)
    else:
        assert bed.client.reasons() == {"interposed"}
