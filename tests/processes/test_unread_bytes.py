"""Bytes that a peer has sent stay with the socket for whoever reads next, whatever has become of that peer."""

import signal
import time

import pytest

from harness import KIB, Mode, eventually
from harness.workloads import PROBE, start_talk

LAZY = (Mode.LAZY, Mode.LAZY)
IDLE_CHILDREN = ["fork-exec-idle", "vfork-exec-idle", "system-idle", "spawn exit reap 0"]
IDLE_CHILDREN += [f"unload {child}" for child in IDLE_CHILDREN]
MOVES = ["fork", "exec", "pass", "unload exec", "unload pass"]
# The steps by which a reader lets the test deal with the peer, once the bytes have arrived.
MEET = "readable poll post arrived await go"
CONFIRMATION_SECONDS = 1

pytestmark = pytest.mark.cards
any_ending = pytest.mark.parametrize("ending", ["closed", "killed"])
not_in_lab = pytest.mark.lanes("shm")


def commas(steps):
    return steps.replace(" ", ",")


def start_with_bytes_unread(bed, reader):
    """The server sends 10 bytes on a lane. The `reader` script must probe, and then take the steps of MEET."""
    server, client = start_talk(bed, "answer send 10 await close close", reader, LAZY)
    bed.client.posted("arrived")
    bed.assert_probed_lane(bed.client)
    return server, client


def kill(bed, sender):
    """On rdma only a sender whose card has confirmed its bytes ends cleanly."""
    time.sleep(CONFIRMATION_SECONDS if bed.lane == "rdma" else 0)
    sender.stop(signal.SIGKILL)


def read_after_peer_has_gone(bed, ending, reader):
    server, client = start_with_bytes_unread(bed, reader)
    if ending == "killed":
        kill(bed, server)
    else:
        bed.server.write("close", "")
        server.wait()
    bed.client.write("go", "")
    client.wait()


def stop_and_go(bed, server):
    server.send_signal(signal.SIGSTOP)
    bed.client.write("go", "")


def prompt_seconds(bed):
    """Less than any time-out of the library's."""
    return bed.size(shm=3, rdma=15)


@any_ending
def test_a_command_that_is_run_before_the_read_leaves_the_answer(bed, ending):
    read_after_peer_has_gone(bed, ending, f"{PROBE} {MEET} fork-exec-idle recv 10 eof")


@not_in_lab
@any_ending
@pytest.mark.parametrize("child", IDLE_CHILDREN)
def test_no_idle_child_takes_the_bytes_or_changes_the_socket(bed, ending, child):
    read_after_peer_has_gone(bed, ending, f"{PROBE} {MEET} {child} is-tcp recv 4 {child} recv 6 eof")


@any_ending
def test_the_first_send_after_a_command_succeeds_though_the_peer_has_gone(bed, ending):
    read_after_peer_has_gone(bed, ending, f"{PROBE} {MEET} system-idle is-tcp send 2 recv 10")


@not_in_lab
@any_ending
@pytest.mark.parametrize("child", ["fork-exec-idle", "system-idle", "unload fork-exec-idle"])
@pytest.mark.parametrize("unread", [0, 10])
def test_an_idle_child_leaves_the_parents_epoll_event(bed, ending, child, unread):
    steps = f"recv {10 - unread} {child} {'readable epoll ' * 3} recv {unread} eof"
    read_after_peer_has_gone(bed, ending, f"{PROBE} watch {MEET} {steps}")


@not_in_lab
@any_ending
@pytest.mark.parametrize("move", MOVES)
def test_the_bytes_go_on_with_the_socket(bed, ending, move):
    read_after_peer_has_gone(bed, ending, f"{PROBE} {MEET} recv 4 {move} recv 6 eof")


@not_in_lab
@any_ending
@pytest.mark.parametrize("start", ["child", "spawn", "unload spawn"])
@pytest.mark.parametrize("fate", ["exit", "await never"])
def test_a_parent_reads_on_where_its_child_has_stopped(bed, ending, start, fate):
    child = commas(f"recv 4 post read {fate}")
    read_after_peer_has_gone(bed, ending, f"{PROBE} {MEET} {start} {child} await read skip 0 4 recv 6 eof")


@any_ending
@pytest.mark.parametrize("start", ["child", "spawn"])
def test_a_child_that_had_the_lane_leaves_the_rest_to_its_parent(bed, ending, start):
    child = commas(f"{PROBE} {MEET} recv 4")
    read_after_peer_has_gone(bed, ending, f"{start} {child} reap 0 skip 0 4 recv 6 eof")


def test_a_sender_that_is_killed_after_its_bytes_were_read_ends_cleanly(bed):
    server, client = start_talk(bed, "answer send 3 await never", f"{PROBE} recv 3 post read eof", LAZY)
    bed.client.posted("read")
    kill(bed, server)
    client.wait()
    bed.assert_probed_lane(bed.client)


@not_in_lab
@pytest.mark.parametrize("child", IDLE_CHILDREN)
def test_starting_a_child_does_not_wait_for_a_stopped_peer(bed, child):
    server, client = start_with_bytes_unread(bed, f"{PROBE} {MEET} {child} post started recv 10 eof")
    stop_and_go(bed, server)
    bed.client.posted("started", prompt_seconds(bed))
    bed.server.write("close", "")
    server.send_signal(signal.SIGCONT)
    client.wait()


@not_in_lab
def test_an_exec_does_not_wait_for_a_stopped_peer_whose_socket_it_would_close(bed):
    server, client = start_with_bytes_unread(bed, f"{PROBE} {MEET} cloexec exec-fails post started recv 10 eof")
    stop_and_go(bed, server)
    bed.client.posted("started", prompt_seconds(bed))
    bed.server.write("close", "")
    server.send_signal(signal.SIGCONT)
    client.wait()


@not_in_lab
@pytest.mark.no_card
def test_the_waits_for_many_stopped_peers_do_not_add_up(bed):
    target, count, size = f"{bed.address} {bed.port}", 60, 16 * KIB
    sender = f"listen {target} gather {count} {size} crowd-send 1 post sent await end"
    server = bed.server.start(f"talk {sender}", port=bed.port)
    client = bed.client.start(f"talk crowd {target} {count} {size} await go {'system-idle ' * count} crowd-close")
    bed.server.posted("sent")
    bed.assert_left_tcp(count * 2 * size, connections=count)
    stop_and_go(bed, server)
    client.wait(seconds=prompt_seconds(bed))
    assert {line["lane"] for line in bed.client.report()} == {"shm"}


def test_an_heir_does_not_get_what_its_giver_reads_while_the_peer_is_stopped(bed):
    heir = "await,read,skip,0,5,recv,5"
    script = f"{PROBE} {MEET} unload spawn {heir} post started recv 5 post read reap 0"
    server, client = start_with_bytes_unread(bed, script)
    stop_and_go(bed, server)
    bed.client.posted("started", prompt_seconds(bed))
    time.sleep(0.3)
    server.send_signal(signal.SIGCONT)
    client.wait()


@not_in_lab
@pytest.mark.no_card
def test_a_process_that_dies_with_both_ends_of_a_lane_leaves_its_child_no_clean_end(bed):
    target = f"{bed.address} {bed.port}"
    script = f"listen {target} connect {target} accept probe-own 20 send 10 swap child await,go,drain,post,end kill"
    bed.client.start(f"talk {script}", Mode.LAZY).wait(-signal.SIGKILL)
    bed.client.write("go", "")
    assert bed.client.posted("end")["ending"] == "ECONNRESET"
    bed.assert_probed_lane(bed.client)


@not_in_lab
@pytest.mark.no_card
@pytest.mark.parametrize("leaving", ["", "close", "cloexec exec"], ids=["exit", "close", "exec"])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGCONT])
def test_an_heir_gets_no_clean_end_in_place_of_bytes_that_a_stopped_peer_has_yet_to_resend(bed, leaving, fate):
    heir = "await,read,drain,post,end" if fate == signal.SIGKILL else "await,read,recv,10,post,end"
    server, client = start_with_bytes_unread(bed, f"{PROBE} child {heir} {MEET} {leaving}")
    stop_and_go(bed, server)
    client.wait(seconds=prompt_seconds(bed))
    server.send_signal(fate)
    bed.client.write("read", "")
    end = bed.client.posted("end")
    assert (end["ending"] == "ECONNRESET", end["received"]) == ((True, 0) if fate == signal.SIGKILL else (False, 10))


@pytest.mark.parametrize("leaving", ["", "close"], ids=["exit", "close"])
@pytest.mark.parametrize("past", ["shutdown", "shutdown unload", "epoll"])
def test_a_giver_that_issues_no_ticket_leaves_the_unread_bytes_to_its_heir(bed, past, leaving):
    server, client = start_with_bytes_unread(bed, f"{PROBE} {MEET} {past} spawn await,read,recv,10,post,end {leaving}")
    stop_and_go(bed, server)
    client.wait(seconds=prompt_seconds(bed))
    server.send_signal(signal.SIGCONT)
    bed.client.write("read", "")
    assert bed.client.posted("end")["received"] == 10


@not_in_lab
@pytest.mark.no_card
def test_an_heir_gets_a_clean_end_once_another_has_read_the_resend(bed):
    heirs = "child await,read,recv,10,post,first child await,first,drain,post,end"
    server, client = start_with_bytes_unread(bed, f"{PROBE} {heirs} {MEET}")
    stop_and_go(bed, server)
    client.wait(seconds=prompt_seconds(bed))
    server.send_signal(signal.SIGCONT)
    bed.server.write("close", "")
    server.wait()
    bed.client.write("read", "")
    assert bed.client.posted("end")["ending"] == "eof"


@not_in_lab
@pytest.mark.no_card
def test_the_waits_of_a_forked_child_for_many_stopped_peers_do_not_add_up(bed):
    target, count, size = f"{bed.address} {bed.port}", 60, 16 * KIB
    server = bed.server.start(
        f"talk listen {target} gather {count} {size} crowd-send 1 post sent await end", port=bed.port
    )
    client = bed.client.start(f"talk crowd {target} {count} {size} await go fork-exec-idle fork-exec-idle crowd-close")
    bed.server.posted("sent")
    bed.assert_left_tcp(count * 2 * size, connections=count)
    stop_and_go(bed, server)
    client.wait(seconds=prompt_seconds(bed))


@not_in_lab
@pytest.mark.no_card
def test_a_giver_splices_each_byte_once_though_the_peer_leaves_the_lane_meanwhile(bed):
    """The reader's write to its pipe returns late, and the peer's resend begins later still."""
    steps = f"{PROBE} {MEET} system-idle splice post given await splice recv 4 recv 6"
    server, client = start_with_bytes_unread(bed, steps)
    delays = (server, "sendto,sendmsg:delay_enter=700ms"), (client, "splice:delay_exit=500ms:when=1")
    stop_and_go(bed, server)
    bed.client.posted("given")
    for process, delay in delays:
        command = f"strace --follow-forks --inject={delay} --attach {process.pid}"
        tracer = process.end.start(command, Mode.PLAIN, privileged=True)
        assert eventually(lambda: "attached" in tracer.stderr, 5)  # noqa: B023
    bed.client.write("splice", "")
    time.sleep(0.2)
    server.send_signal(signal.SIGCONT)
    client.wait()


def test_a_givers_edge_trigger_fires_again_for_bytes_that_its_peer_resends(bed):
    reader = f"{PROBE} epoll post waiting recv 1 post arrived await go system-idle post given recv 9"
    server, client = start_talk(bed, "answer await send send 10 await never", reader, LAZY)
    bed.client.posted("waiting")
    bed.server.write("send", "")
    bed.client.posted("arrived")
    bed.assert_probed_lane(bed.client)
    stop_and_go(bed, server)
    bed.client.posted("given")
    time.sleep(0.2)
    server.send_signal(signal.SIGCONT)
    client.wait()


@pytest.mark.lanes("rdma")
def test_a_giver_gets_no_eagain_for_bytes_that_poll_has_shown(bed):
    reader = f"{PROBE} {MEET} system-idle post given still-readable recv 10"
    server, client = start_talk(bed, "answer send 10 await never", reader, LAZY, {"SIDELANE_STALL_TIME": "4s"})
    bed.client.posted("arrived")
    bed.assert_probed_lane(bed.client)
    stop_and_go(bed, server)
    bed.client.posted("given")
    time.sleep(0.1)
    server.send_signal(signal.SIGCONT)
    client.wait()


@pytest.mark.parametrize("past", ["system-idle", "child await,never", "spawn await,never"])
def test_exit_with_bytes_unread_does_not_wait_for_a_stopped_peer(bed, past):
    server, client = start_with_bytes_unread(bed, f"{past} {PROBE} {MEET}")
    stop_and_go(bed, server)
    client.wait(seconds=prompt_seconds(bed))


@not_in_lab
@pytest.mark.no_card
@pytest.mark.parametrize("shortage", ["exhaust-data", "exhaust-addresses"])
def test_a_reader_with_no_memory_left_gets_all_that_its_peers_sent_before_they_closed(bed, shortage):
    target, count, size, turns = f"{bed.address} {bed.port}", 100, 192 * KIB, 8
    answers = f"crowd-recv {16 * KIB} crowd-send {16 * KIB} " * turns
    questions = f"crowd-send {16 * KIB} crowd-recv {16 * KIB} pause 50000 50000 " * turns
    reader = f"listen {target} gather {count} 5 {answers} {shortage} post full await go crowd-recv {size}"
    server = bed.server.start(f"talk {reader}", Mode.LAZY, port=bed.port)
    sender = f"crowd {target} {count} 5 {questions} post warm await go crowd-send {size} post sent await close"
    client = bed.client.start(f"talk {sender} crowd-close", Mode.LAZY)
    bed.server.posted("full")
    bed.client.posted("warm")
    bed.forget_traffic()
    bed.client.write("go", "")
    bed.client.posted("sent")
    bed.assert_left_tcp(count * size, connections=count, tcp_share=0.5)
    bed.client.write("close", "")
    client.wait()
    # The reader's background thread gets time to notice.
    time.sleep(0.5)
    bed.server.write("go", "")
    server.wait()


@pytest.mark.lanes("bridge")
@pytest.mark.no_card
def test_an_heir_gets_the_bytes_of_a_peer_that_was_slow_to_die(bed):
    """From another container, a stopped peer looks like one that gets no processor."""
    server, client = start_with_bytes_unread(bed, f"{PROBE} {MEET} post giving unload spawn recv,10,eof reap 0")
    stop_and_go(bed, server)
    bed.client.posted("giving")
    time.sleep(0.3)
    server.stop(signal.SIGKILL)
    client.wait()


@not_in_lab
@pytest.mark.no_card
def test_an_heir_gets_the_bytes_of_a_peer_that_has_left_the_lane_and_dies_before_its_resend(bed):
    server, client = start_with_bytes_unread(bed, f"{PROBE} {MEET} post giving unload spawn recv,10,eof reap 0")
    delay = f"strace --follow-forks --inject=sendto,sendmsg:delay_enter=1s --attach {server.pid}"
    tracer = bed.server.start(delay, Mode.PLAIN, privileged=True)
    assert eventually(lambda: "attached" in tracer.stderr, 5)
    bed.client.write("go", "")
    bed.client.posted("giving")
    time.sleep(0.4)
    server.stop(signal.SIGKILL)
    client.wait()
