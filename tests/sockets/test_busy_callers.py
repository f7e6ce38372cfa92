"""A caller that never sleeps gets on while the background thread stands still."""

import signal

import pytest

from harness import KIB, Mode
from harness.workloads import PROBE

pytestmark = [
    pytest.mark.lanes("shm", "mlx5", "iwarp"),
    pytest.mark.parametrize("way", ["calls", "poll", "epoll"]),
]


def start_starved(bed, server, client, *, mode=Mode.EAGER, env=None):
    target = f"{bed.address} {bed.port}"
    listener = bed.server.start(f"talk listen {target} accept {server}", mode, port=bed.port, env=env)
    return listener, bed.client.start(f"talk starvable connect {target} {client} unstarve", env=env)


def test_a_writer_gets_tcps_buffers_from_a_peer_that_does_not_read(bed, way):
    size = 1000 * KIB
    server, client = start_starved(
        bed,
        f"answer await go recv {size} eof",
        f"{PROBE} starve busy {way} send {size} post sent",
        env={"SIDELANE_STALL_TIME": "100ms"},
    )
    bed.client.posted("sent")
    bed.server.write("go", "")
    client.wait()
    server.wait()
    bed.assert_probed_lane(bed.client)
    assert "stalled" in bed.client.reasons()


def test_a_reader_hears_of_the_peers_death(bed, way):
    server, client = start_starved(
        bed, "answer send 5 await never", f"{PROBE} starve busy {way} recv 5 post waiting drain post ended"
    )
    bed.client.posted("waiting")
    server.send_signal(signal.SIGKILL)
    client.wait()
    assert bed.client.posted("ended")["ending"] == ("eof" if bed.lane == "shm" else "ECONNRESET")
    bed.assert_probed_lane(bed.client)


def test_bytes_that_wait_for_a_lane_go_by_tcp_in_the_end(bed, way):
    env = {"SIDELANE_EAGER_WAIT": "30ms"}
    steps = f"starve busy {way} send 5 recv 5"
    for process in start_starved(bed, "recv 5 send 5 eof", steps, mode=Mode.PLAIN, env=env):
        process.wait()
    assert bed.client.reasons() == {"no-answer"}
