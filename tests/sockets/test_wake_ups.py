"""No wake-up is lost between a thread that goes to sleep and one that sends, and none comes twice."""

import pytest

from harness import KIB, Mode

# The library's shortest periodic timer is 250 ms, and would end a longer stall by itself.
STALL_MS = 80


@pytest.mark.parametrize("spin", ["", "0", "2us"], ids=["default", "never_spinning", "barely_spinning"])
def test_two_threads_exchange_without_a_stall(bed, spin):
    """A spin of about one round trip makes the most races between falling asleep and being woken."""
    count, target = bed.size(shm=200_000 if spin == "2us" else 1_000_000, rdma=3000), f"{bed.address} {bed.port}"
    sleepers = "machine" if bed.lane == "rdma" else "process"
    script = f"listen {target} connect {target} accept volley {count} {STALL_MS} {sleepers}"
    bed.server.start(f"talk {script}", env={"SIDELANE_LANE": bed.lane, "SIDELANE_SPIN": spin}).wait(seconds=300)
    bed.assert_left_tcp(2 * 8 * count)
    bed.assert_reported(bed.server, 2 * 8 * count)


@pytest.mark.lanes("shm")
def test_one_epoll_wait_names_no_connection_twice_while_they_switch(bed):
    """A program that closes a connection on its first event would use freed memory on the second."""
    count, size, target = 200, 128 * KIB, f"{bed.address} {bed.port}"
    env = {"SIDELANE_SWITCH_AGE": "500ms"}
    bed.server.start(f"talk listen {target} serve", Mode.LAZY, port=bed.port, env=env)
    script = f"crowd {target} {count} 1 crowd-watch 2000 crowd-echo {size}"
    bed.client.run(f"talk {script}", Mode.LAZY, env=env)
    bed.assert_left_tcp(2 * count * size, connections=count, tcp_share=0.5)
