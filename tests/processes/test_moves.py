"""A socket that goes to another program earns a lane there, and no holder that might use it is ever left out."""

import signal

import pytest

from harness import KIB, LIBRARY, MIB, Mode, eventually
from harness.workloads import PROBE, start_talk, talk

SIZE = 16 * KIB
BULK = 2 * MIB
ROUTES = ["exec", "fork exec", "vfork", "cloexec vfork-dup2", "cloexec vfork-setfd", "posix-spawn", "system", "popen"]
ROUTES += ["cloexec posix-spawnp-dup2", "pass", "pass-to-self", "activate", "exec exec pass"]
# So long a probe finds any lane that is allowed.
FUTILE_PROBE = "probe 2"
LAZY = (Mode.LAZY, Mode.LAZY)


def probes(end):
    return end.read("probes").split()


@pytest.mark.parametrize("side", ["server", "client"])
@pytest.mark.parametrize(
    ("bed", "route"), [("shm", route) for route in ROUTES] + [("rdma", "exec"), ("rdma", "pass")], indirect=["bed"]
)
@pytest.mark.parametrize("had_lane", [True, False], ids=["from_a_lane", "fresh"])
def test_an_heir_earns_a_lane(bed, side, route, had_lane):
    """The bytes that are unread at the move must reach the heir too."""
    before, answer = (PROBE, "answer") if had_lane else ("", "")
    mover = f"{before} {route} recv {SIZE} {PROBE} send {BULK} recv {BULK} shutdown eof"
    peer = f"{answer} send {SIZE} answer recv {BULK} send {BULK} eof"
    talk(bed, *((mover, peer) if side == "server" else (peer, mover)), LAZY, {"SIDELANE_STALL_TIME": "3s"})
    bed.assert_probed_lane(getattr(bed, side), times=1 + had_lane)
    bed.assert_left_tcp(2 * BULK, tcp_share=0.15)


@pytest.mark.lanes("shm")
def test_a_parent_that_once_slept_on_the_socket_does_not_keep_its_heir_off_a_lane(bed):
    scripts = "answer await go send 5 answer eof", f"{PROBE} post ready recv 5 activate {PROBE}"
    server, client = start_talk(bed, *scripts, LAZY)
    bed.client.posted("ready")
    assert eventually(lambda: bed.client.shell(f"cat /proc/{client.pid}/stat").split()[2] == "S", 20)
    bed.server.write("go", "")
    client.wait()
    server.wait()
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.variants("shm-churn", "shm-churn_plain_server", "shm-churn_plain_client", "bridge-churn")
@pytest.mark.lanes
@pytest.mark.parametrize("route", ["exec", "fork exec", "vfork", "system", "pass"])
def test_moves_in_any_state_lose_nothing(bed, route):
    turns = 300
    mover = f"{f'send {SIZE} recv {SIZE} ' * turns} send 5 {route} " * 3
    talk(bed, f"{mover} shutdown eof", f"{f'recv {SIZE} send {SIZE} ' * turns} recv 5 " * 3 + "eof")
    bed.assert_left_tcp(6 * turns * SIZE)


@pytest.mark.parametrize("wait", ["", "epoll cloexec-others"], ids=["blocking", "epoll"])
@pytest.mark.parametrize("child", ["system-idle", "spawn await,never", "spawn exec,await,never"])
def test_a_child_that_never_uses_the_socket_does_not_cost_its_lane(bed, child, wait):
    talk(bed, f"answer answer recv {BULK} eof", f"{PROBE} {wait} {child} {PROBE} send {BULK} shutdown", LAZY)
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.lanes("shm")
def test_many_children_do_not_cost_it_either(bed):
    talk(bed, "answer " * 40 + "eof", f"{PROBE} system-idle " * 40, LAZY)
    bed.assert_probed_lane(bed.client, times=40)


@pytest.mark.lanes("shm")
def test_a_failed_exec_does_not_cost_the_lane(bed):
    talk(bed, "answer answer eof", f"{PROBE} exec-fails {PROBE}", LAZY)
    bed.assert_probed_lane(bed.client, times=2)


def test_a_child_that_wakes_gets_the_bytes_from_its_parents_lane(bed):
    child = f"await,go,recv,{SIZE},probe,0,send,{SIZE}"
    parent = f"spawn {child} {PROBE} post probed reap 0 skip {SIZE} {SIZE} {PROBE} send 5 eof"
    peer = f"answer send {SIZE} post sent answer recv {SIZE} answer recv 5"
    processes = start_talk(bed, peer, parent, LAZY)
    bed.server.posted("sent")
    bed.client.posted("probed")
    bed.client.write("go", "")
    for process in processes:
        process.wait()
    assert probes(bed.client)[::2] == ["lane", "lane"]


@pytest.mark.parametrize("parent", ["reap 0", "close reap 0"], ids=["open", "closed"])
def test_a_child_that_wakes_after_the_peer_has_closed_gets_every_byte(bed, parent):
    script = f"spawn await,go,drain,post,end {PROBE} await sent {parent}"
    server, client = start_talk(bed, f"answer send {SIZE}", script, LAZY)
    server.wait()
    bed.client.write("sent", "")
    bed.client.write("go", "")
    client.wait()
    posted = bed.client.posted("end")
    assert (posted["received"], posted["ending"]) == (SIZE, "eof")
    bed.assert_probed_lane(bed.client)


def test_an_heirs_close_does_not_end_the_stream_for_its_parent(bed):
    parent = f"spawn probe,20,send,{SIZE} reap 0 skip {SIZE} 0 send {SIZE} recv {SIZE} eof"
    talk(bed, f"answer recv {2 * SIZE} send {SIZE}", parent, LAZY)
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm")
def test_a_holder_that_has_fallen_quiet_lets_another_have_a_lane(bed):
    script = f"spawn send,{SIZE},post,sent,await,go await sent skip {SIZE} 0 {PROBE} post go reap 0"
    talk(bed, f"recv {SIZE} answer eof", script, LAZY)
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm")
def test_two_programs_that_both_use_the_socket_stay_on_tcp(bed):
    child = f"epoll,send,{SIZE},post,sent,await,go"
    script = f"spawn {child} await sent skip {SIZE} 0 {FUTILE_PROBE} post go reap 0 {PROBE}"
    talk(bed, f"recv {SIZE} answer answer eof", script, LAZY)
    assert probes(bed.client) == ["tcp", "lane"]


@pytest.mark.lanes("shm")
def test_a_child_without_the_library_keeps_its_parent_on_tcp(bed):
    script = f"{PROBE} unload spawn await,go,send,{SIZE} {FUTILE_PROBE} post go reap 0 skip {SIZE} 0 send 5"
    talk(bed, f"answer answer recv {SIZE + 5} eof", script, LAZY)
    assert probes(bed.client) == ["lane", "tcp"]
    assert bed.client.reasons() == {"exec"}


@pytest.mark.lanes("shm")
def test_a_grandchild_does_not_speak_for_a_program_without_the_library(bed):
    """The program in between has the process id of the giver, and goes on using the socket."""
    child = f"spawn {FUTILE_PROBE.replace(' ', ',')},post,probed,await,go await probed send 5 post go reap 0"
    talk(bed, "answer recv 5 eof", f"unload exec load {bed.client.stage / LIBRARY.name} {child}", LAZY)
    assert probes(bed.client) == ["tcp"]


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("route", ["fork exec", "posix-spawn", "pass", "activate"])
def test_a_giver_without_the_library_leaves_a_lane_to_its_heir(bed, route):
    talk(bed, "answer eof", f"load {bed.client.stage / LIBRARY.name} {route} {PROBE}", (Mode.LAZY, Mode.PLAIN))
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm")
def test_a_giver_without_the_library_that_keeps_the_socket_can_go_on_using_it(bed):
    child = FUTILE_PROBE.replace(" ", ",")
    script = f"load {bed.client.stage / LIBRARY.name} spawn {child},post,probed,await,go await probed send 5 post go"
    talk(bed, "answer recv 5 eof", f"{script} reap 0", (Mode.LAZY, Mode.PLAIN))
    assert probes(bed.client) == ["tcp"]


@pytest.mark.lanes("shm")
def test_a_stopped_child_that_never_uses_the_socket_holds_nobody_up(bed):
    server, client = start_talk(
        bed, "answer answer eof", f"spawn post,started,await,never await go {PROBE} {PROBE} shutdown", LAZY
    )
    bed.client.shell(f"kill -{signal.SIGSTOP.value} {bed.client.posted('started')['pid']}")
    bed.client.write("go", "")
    client.wait()
    server.wait()
    bed.assert_probed_lane(bed.client, times=2)
