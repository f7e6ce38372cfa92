"""A stopped peer holds up nothing that TCP would let go on, and misses no byte."""

import signal

import pytest

from harness import KIB
from harness.workloads import PROBE, start_talk

SIZE = 16 * KIB
# A wait that only a time-out ends fails the test.
NO_TIMEOUT = {"SIDELANE_HANDSHAKE_TIMEOUT": "3600s"}


def start_with_stopped_server(bed, steps, env=None):
    """The client takes `steps` on a lane, while the server is stopped. That then reads to the end."""
    scripts = "answer post answered await read drain post end", f"{PROBE} await go {steps}"
    server, client = start_talk(bed, *scripts, env=env)
    bed.server.posted("answered")
    server.send_signal(signal.SIGSTOP)
    bed.server.write("read", "")
    bed.client.write("go", "")
    return server, client


def assert_server_reads(bed, server, size):
    server.send_signal(signal.SIGCONT)
    posted = server.wait().end.posted("end")
    assert (posted["received"], posted["ending"]) == (size, "eof")
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm")
@pytest.mark.parametrize(
    "change",
    ["unshare", "system-idle", "posix-spawn", "exec", "vfork", "pass", "stdio", "splice", "fork", "seccomp-by-prctl"],
)
def test_a_stopped_peer_does_not_hold_up(bed, change):
    server, client = start_with_stopped_server(bed, f"send {SIZE} {change} send {SIZE}", NO_TIMEOUT)
    client.wait()
    assert_server_reads(bed, server, 2 * SIZE)


@pytest.mark.parametrize("ending", ["close post sent await never", "post sent await never"], ids=["closed", "open"])
def test_a_stopped_reader_gets_all_that_a_dead_writer_had_handed_back(bed, ending):
    """It is more than the ring and the reader's kernel hold, so the rest waits in the dead writer's kernel."""
    size = 400 * KIB
    sizes = "/proc/sys/net/ipv4/tcp_wmem"
    usual = bed.client.shell(f"cat {sizes}").strip()
    bed.alter(bed.client, f"echo 4096 1048576 4194304 >{sizes}", f"echo '{usual}' >{sizes}")
    server, client = start_with_stopped_server(bed, f"send {size} {ending}")
    bed.client.posted("sent")
    client.stop(signal.SIGKILL)
    assert_server_reads(bed, server, size)


@pytest.mark.lanes("shm")
def test_exit_after_a_hand_back_does_not_wait_for_a_stopped_peer(bed):
    size = 400 * KIB
    server, client = start_with_stopped_server(bed, f"send {size}", NO_TIMEOUT)
    client.wait(seconds=20)
    assert_server_reads(bed, server, size)
