"""Orders of calls that work on TCP only because the kernel buffers, and that hang a naive handshake."""

import pytest

from harness import KIB, MIB, Mode
from harness.workloads import PROBE, start_talk, talk

both_modes = pytest.mark.parametrize("mode", [Mode.EAGER, Mode.LAZY], ids=["eager", "lazy"])


def write_before_accepting(bed, mode, then=""):
    target = f"{bed.address} {bed.port}"
    script = f"listen {target} connect {target} send {KIB} accept recv {KIB} {then}"
    bed.server.run(f"talk {script}", mode, env={"SIDELANE_LANE": bed.lane})


@both_modes
def test_one_thread_connects_writes_and_only_then_accepts(bed, mode):
    write_before_accepting(bed, mode, then="send 5 swap recv 5 probe-own 20 post end")
    bed.assert_probed_lane(bed.server)
    probes = bed.server.posted("end")["count"]
    assert sorted(sum(line["received"].values()) - probes for line in bed.server.report()) == [5, KIB]


def test_a_connection_written_before_its_accept_reaches_the_lane(bed):
    size, turns = 32 * KIB, 16
    write_before_accepting(bed, Mode.EAGER, then=f"send {size} swap recv {size} " * turns)
    bed.assert_left_tcp(size * turns)
    bed.assert_reported(bed.server, size * turns)


def test_both_ends_write_a_block_above_the_zcopy_threshold_first(bed):
    size = 128 * KIB
    script = f"send {size} recv {size}"
    talk(bed, script, script)
    bed.assert_on_lane(2 * size)


@pytest.mark.parametrize("mode", [Mode.PLAIN, Mode.EAGER, Mode.LAZY], ids=["plain", "eager", "lazy"])
def test_both_ends_write_a_block_larger_than_the_ring_first(bed, mode):
    """The plain run shows that TCP's buffers hold this much, so that a program may lean on it."""
    size = bed.size(shm=MIB, rdma=320 * KIB)
    script = f"send {size} recv {size}"
    talk(bed, script, script, (mode, mode))
    if mode is Mode.EAGER:
        assert "stalled" in bed.server.reasons() | bed.client.reasons()


def read_after_the_sender_exits(bed, mode, size, server_first="", client_first=""):
    target = f"{bed.address} {bed.port}"
    script = f"listen {target} accept {server_first} await go recv {size} eof"
    server = bed.server.start(f"talk {script}", mode, port=bed.port)
    bed.client.run(f"talk connect {target} {client_first} send {size}", mode)
    bed.server.write("go", "")
    server.wait()


@both_modes
def test_a_sender_that_exits_at_once_loses_nothing(bed, mode):
    read_after_the_sender_exits(bed, mode, 32 * KIB)
    [line] = bed.server.report()
    assert sum(line["received"].values()) == 32 * KIB
    bed.assert_on_tcp(32 * KIB)


@pytest.mark.parametrize("size", [32 * KIB, 128 * KIB])
@both_modes
def test_bytes_left_on_the_lane_go_to_the_kernel_when_their_sender_exits(bed, mode, size):
    read_after_the_sender_exits(bed, mode, size, "answer", PROBE)
    bed.assert_probed_lane(bed.client)
    bed.assert_on_tcp(size)
    assert bed.client.reasons() == {"closed"}


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("timeout", [None, "60s"], ids=["default", "set"])
def test_a_send_that_tcp_would_buffer_needs_no_reader_after_the_stall_time(bed, timeout):
    """The send's own time-out is one that TCP never meets."""
    env = {"SIDELANE_STALL_TIME": timeout or ""}
    scripts = "answer await go drain post end", f"{PROBE} send-once 700 {MIB} post sent"
    server, client = start_talk(bed, *scripts, env=env)
    sent = bed.client.posted("sent")["sent"]
    bed.server.write("go", "")
    client.wait()
    assert server.wait().end.posted("end")["received"] == sent == (256 * KIB if timeout else MIB)
    bed.assert_probed_lane(bed.client)
