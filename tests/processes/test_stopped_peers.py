"""A stopped peer holds up nothing that TCP would let go on, and misses no byte."""

import signal

import pytest

from harness import KIB, eventually
from harness.workloads import PROBE, start_talk

SIZE = 16 * KIB
CHANGES = ["unshare", "system-idle", "posix-spawn", "exec", "vfork", "cloexec vfork-dup2", "pass", "stdio", "splice"]
CHANGES += ["sendfile-to-pipe", "ring by-ring", "fork", "seccomp-by-prctl", "files"]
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


def stop_every_thread(process):
    process.send_signal(signal.SIGSTOP)
    states = f"cut -d ' ' -f 3 /proc/{process.pid}/task/*/stat"
    assert eventually(lambda: set(process.end.shell(states).split()) == {"T"}, 5)


def deepen_send_buffers(bed):
    sizes = "/proc/sys/net/ipv4/tcp_wmem"
    usual = bed.client.shell(f"cat {sizes}").strip()
    bed.alter(bed.client, f"echo 4096 1048576 4194304 >{sizes}", f"echo '{usual}' >{sizes}")


def assert_server_reads(bed, server, size):
    server.send_signal(signal.SIGCONT)
    posted = server.wait().end.posted("end")
    assert (posted["received"], posted["ending"]) == (size, "eof")
    bed.assert_probed_lane(bed.client)


@pytest.mark.parametrize("change", CHANGES)
def test_a_stopped_peer_does_not_hold_up(bed, change):
    server, client = start_with_stopped_server(bed, f"send {SIZE} {change} send {SIZE}", NO_TIMEOUT)
    client.wait()
    assert_server_reads(bed, server, 2 * SIZE)


@pytest.mark.parametrize("ending", ["close post sent await never", "post sent await never"], ids=["closed", "open"])
def test_a_stopped_reader_gets_all_that_a_dead_writer_had_handed_back(bed, ending):
    """It is more than the ring and the reader's kernel hold, so the rest waits in the dead writer's kernel."""
    size = 400 * KIB
    deepen_send_buffers(bed)
    server, client = start_with_stopped_server(bed, f"send {size} {ending}")
    bed.client.posted("sent")
    client.stop(signal.SIGKILL)
    assert_server_reads(bed, server, size)


def test_exit_after_a_hand_back_does_not_wait_for_a_stopped_peer(bed):
    size = 400 * KIB
    deepen_send_buffers(bed)
    server, client = start_with_stopped_server(bed, f"send {size}", NO_TIMEOUT)
    client.wait(seconds=20)
    assert_server_reads(bed, server, size)


def test_a_change_of_namespace_does_not_wait_even_with_bytes_unread(bed):
    scripts = f"answer send {SIZE} post answered drain post end", f"{PROBE} recv 1 await go unshare post changed"
    server, client = start_talk(bed, scripts[0], f"{scripts[1]} recv {SIZE - 1} send {SIZE}", env=NO_TIMEOUT)
    bed.server.posted("answered")
    server.send_signal(signal.SIGSTOP)
    bed.client.write("go", "")
    bed.client.posted("changed")
    assert_server_reads(bed, server, SIZE)
    client.wait()


def test_a_peer_that_is_killed_after_an_escape_ends_as_it_would_on_its_lane(bed):
    server, client = start_talk(
        bed, "answer post answered await never", f"{PROBE} await go stdio post left drain post end"
    )
    bed.server.posted("answered")
    server.send_signal(signal.SIGSTOP)
    bed.client.write("go", "")
    bed.client.posted("left")
    server.stop(signal.SIGKILL)
    posted = client.wait().end.posted("end")
    # A send on shm is whole when it returns. One on rdma may not have left the process.
    assert (posted["received"], posted["ending"]) == (0, "eof" if bed.lane == "shm" else "ECONNRESET")
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm")
def test_a_write_that_follows_the_resend_to_a_peer_that_has_shut_both_ways_draws_a_reset(bed):
    shutter = "answer await go shutdown-both post shut await read drain post end"
    server, client = start_talk(bed, shutter, f"{PROBE} send 6 post sent await go eof send 1 post wrote failed")
    bed.client.posted("sent")
    stop_every_thread(client)
    bed.server.write("go", "")
    bed.server.posted("shut")
    stop_every_thread(server)
    client.send_signal(signal.SIGCONT)
    bed.client.write("go", "")
    bed.client.posted("wrote")
    server.send_signal(signal.SIGCONT)
    client.wait(seconds=5)
    bed.server.write("read", "")
    posted = server.wait().end.posted("end")
    assert (posted["received"], posted["ending"]) == (6, "ECONNRESET")
    bed.assert_probed_lane(bed.client)
