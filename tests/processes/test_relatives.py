"""Any holder of a socket can use it, wherever it runs and whatever has become of the lane's owner."""

import signal
import time

import pytest

from harness import MIB, Mode
from harness.workloads import PROBE, start_talk, talk

LAZY = (Mode.LAZY, Mode.LAZY)
# The server's side of each test, and a relative's exchange with it.
ECHO = "answer echo"
PING = "send,4,recv,4"
# The parent's steps once that relative has exited.
GO_ON = "reap 0 skip 4 4 send 5 recv 5"
# Longer than a running owner would take to answer.
STOP_SECONDS = 0.3
NAMESPACES = {"pid": "unshare,new-pids,fork", "network": "unshare,new-network"}

pytestmark = pytest.mark.cards
any_start = pytest.mark.parametrize("start", ["child", "spawn"])


def let_relative_go_while_owner_is_stopped(bed, owner):
    owner.send_signal(signal.SIGSTOP)
    bed.client.write("go", "")
    time.sleep(STOP_SECONDS)
    owner.send_signal(signal.SIGCONT)


@any_start
def test_a_child_that_can_open_no_descriptor_uses_the_socket(bed, start):
    talk(bed, ECHO, f"{start} forbid-descriptors,await,go,{PING} {PROBE} post go {GO_ON}", LAZY)
    bed.assert_probed_lane(bed.client)


def test_a_child_that_can_open_no_descriptor_reads_what_its_parent_left_on_the_lane(bed):
    child = "forbid-descriptors,recv,4"
    talk(bed, ECHO, f"{PROBE} send 4 readable poll child {child} reap 0 skip 0 4 send 5 recv 5", LAZY)
    bed.assert_probed_lane(bed.client)


@any_start
@pytest.mark.parametrize("namespace", NAMESPACES)
def test_a_child_in_another_namespace_uses_the_socket(bed, namespace, start):
    child = f"{NAMESPACES[namespace]},post,moved,await,go,{PING}"
    talk(bed, ECHO, f"{start} {child} await moved {PROBE} post go {GO_ON}", LAZY)
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("namespace", NAMESPACES)
def test_a_child_in_another_namespace_does_not_take_a_stopped_owner_for_dead(bed, namespace):
    child = f"{NAMESPACES[namespace]},post,moved,await,go,{PING}"
    _, client = start_talk(bed, ECHO, f"{PROBE} child {child} {GO_ON}", LAZY)
    bed.client.posted("moved")
    let_relative_go_while_owner_is_stopped(bed, client)
    client.wait()
    bed.assert_probed_lane(bed.client)


@any_start
def test_an_owner_that_has_closed_one_of_two_descriptors_still_shares_the_socket(bed, start):
    talk(bed, ECHO, f"{start} await,go,{PING} {PROBE} renumber 30 post go {GO_ON}", LAZY)
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm")
@any_start
def test_an_owner_that_is_stopped_as_it_closes_one_of_two_descriptors_is_not_taken_for_dead(bed, start):
    """Chance decides where the stop finds it."""
    for _ in range(5):
        script = f"{start} await,go,{PING},post,done {PROBE} post probed juggle done {GO_ON}"
        _, client = start_talk(bed, ECHO, script, LAZY)
        bed.client.posted("probed")
        let_relative_go_while_owner_is_stopped(bed, client)
        client.wait()
        bed.assert_probed_lane(bed.client)
        bed.start_over()


@pytest.mark.lanes("shm", "bridge")
@pytest.mark.no_card
@any_start
@pytest.mark.parametrize("unread", [0, 4])
def test_a_parent_goes_on_after_the_lanes_owner_was_killed(bed, start, unread):
    """On rdma this may give a reset."""
    child = f"probe,20,send,4,readable,poll,recv,{4 - unread},kill"
    parent = f"reap 137 skip 4 {4 - unread} recv {unread} send 5 recv 5 shutdown eof"
    talk(bed, ECHO, f"{start} {child} {parent}", LAZY)
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm")
@pytest.mark.no_card
def test_an_owner_that_has_half_closed_a_full_socket_makes_way_for_its_child(bed):
    """No timer of the owner's would fire in time."""
    target = f"{bed.address} {bed.port}"
    server = f"talk buffers 16384 listen {target} accept answer send 10 await end"
    bed.server.start(server, Mode.LAZY, port=bed.port)
    steps = f"{PROBE} offer {MIB} shutdown pause 1300000 1300000 post forking child recv,10,post,read reap 0"
    client = bed.client.start(f"talk buffers 65536 connect {target} {steps}", Mode.LAZY)
    bed.client.posted("forking")
    client.wait(seconds=2)
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm")
@pytest.mark.no_card
def test_a_relay_without_the_library_can_use_the_copy_that_it_has_kept(bed):
    bed.client.run(f"python3 {bed.client.stage}/provoke.py pass_through_a_relay {bed.port}", Mode.LAZY)
    assert {line["lane"] for line in bed.client.report()} >= {"shm"}


@pytest.mark.lanes("shm", "bridge")
@pytest.mark.no_card
def test_the_answer_to_a_client_that_has_half_closed_stays_on_the_lane(bed):
    reader = f"{PROBE} shutdown post shut recv {MIB}"
    _, client = start_talk(bed, f"answer eof await go send {MIB} await end", reader, LAZY)
    bed.client.posted("shut")
    bed.forget_traffic()
    bed.server.write("go", "")
    client.wait()
    bed.assert_left_tcp(MIB)


def test_a_server_can_bind_its_port_again_after_its_client_has_ended_first(bed):
    """TIME_WAIT must be the client's, since talk does not set SO_REUSEADDR."""
    rebind = f"close-listener await ended pause 100000 100000 listen {bed.listening_address} {bed.port}"
    scripts = f"answer recv 1 eof send 1 close {rebind}", f"{PROBE} send 1 shutdown recv 1 eof close"
    server, client = start_talk(bed, *scripts, LAZY)
    client.wait()
    bed.server.write("ended", "")
    server.wait()
    bed.assert_probed_lane(bed.client)
