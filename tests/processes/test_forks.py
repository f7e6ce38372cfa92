"""A fork passes over the connections that are not in use. Each still works afterwards, in any process that has it."""

import pytest

from harness import KIB, Mode, eventually
from harness.workloads import PROBE, start_talk, talk

LAZY = (Mode.LAZY, Mode.LAZY)
FORK = "child exit reap 0"
IDLE_CHILD = "child post,forked,await,never"
CROWD = 100


def start_crowd(bed, count, steps, env=None):
    target = f"{bed.address} {bed.port}"
    bed.server.start(f"talk listen {target} serve", Mode.LAZY, port=bed.port, env=env)
    return bed.client.start(f"talk crowd {target} {count} 1 connect {target} {steps}", Mode.LAZY, env=env)


def lanes_mapped(process):
    return process.end.shell(f"cat /proc/{process.pid}/maps").count("/memfd:sidelane ")


def page_faults(process):
    return int(process.end.shell(f"cat /proc/{process.pid}/stat").split()[9])


@pytest.mark.cards
@pytest.mark.parametrize("way", ["", "epoll"], ids=["blocking", "epoll"])
@pytest.mark.parametrize(
    "user",
    ["send 4 recv 4", "child send,4,recv,4 reap 0 skip 4 4", "child fork-and-wait,send,4,recv,4 reap 0 skip 4 4"],
    ids=["parent", "child", "grandchild"],
)
def test_a_connection_that_several_forks_have_passed_over_is_whole(bed, way, user):
    steps = f"{PROBE} {way} send 9 recv 9 times 3 times 3 {FORK} done {user} send 5 recv 5 done"
    talk(bed, "answer echo", steps, LAZY)
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm")
def test_a_fork_copies_no_page_of_an_idle_connection(bed):
    count, forks = 800, 20
    steps = f"{PROBE} {FORK} {FORK} post warm await go times {forks} {FORK} done post forked await end crowd-echo {KIB}"
    client = start_crowd(bed, count, steps, env={"SIDELANE_SWITCH_AGE": "60s"})
    bed.client.posted("warm")
    before = page_faults(client)
    bed.client.write("go", "")
    bed.client.posted("forked")
    assert (page_faults(client) - before) / forks < count / 16
    bed.client.write("end", "")
    client.wait()
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm")
def test_a_process_that_keeps_forking_gives_up_only_its_quiet_lanes_and_gets_them_back(bed):
    traffic = "times 40 crowd-echo 9 done"
    forking = f"times 200 {FORK} send 9 recv 9 pause 2000 2000 done"
    client = start_crowd(
        bed,
        CROWD,
        f"{traffic} {PROBE} post busy await go {forking} post forked await on {traffic}"
        " post again await end crowd-close",
    )
    bed.client.posted("busy")
    assert eventually(lambda: lanes_mapped(client) == CROWD + 1, bed.client.seconds)
    bed.client.write("go", "")
    bed.client.posted("forked")
    assert eventually(lambda: lanes_mapped(client) == 1, bed.client.seconds)
    bed.client.write("on", "")
    bed.client.posted("again")
    assert eventually(lambda: lanes_mapped(client) == CROWD + 1, bed.client.seconds)
    bed.client.write("end", "")
    client.wait()
    bed.assert_probed_lane(bed.client)


@pytest.mark.cards
@pytest.mark.parametrize("steps", [f"shutdown {IDLE_CHILD}", f"{IDLE_CHILD} shutdown"], ids=["before", "after"])
def test_a_shutdown_beside_a_fork_holds_though_the_parent_is_killed(bed, steps):
    """The reader is late, so the shutdown must take the stream off its lane."""
    client = f"{PROBE} send 26 {steps} kill"
    reader, _ = start_talk(bed, "answer await go recv 26 eof", client, LAZY)
    bed.client.posted("forked")
    bed.server.write("go", "")
    reader.wait()
    bed.assert_probed_lane(bed.client)
