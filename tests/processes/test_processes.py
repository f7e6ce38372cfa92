"""A lane follows its socket through forks and changes to the process, and ends as TCP would."""

import signal

import pytest

from harness import KIB, MIB, Mode, eventually
from harness.workloads import PROBE, start_talk, talk

SIZE = 128 * KIB
UNREAD = 16 * KIB
ENDINGS = ["close", "exit", "_exit", "kill", "pthread-exit"]

both_modes = pytest.mark.parametrize("mode", [Mode.EAGER, Mode.LAZY], ids=["eager", "lazy"])


@both_modes
@pytest.mark.parametrize(
    "steps",
    ["accept fork", "fork accept", "daemon accept", "accept daemon", "setuid accept", "accept fork setuid"],
)
def test_whichever_process_serves_a_connection_gets_the_lane(bed, steps, mode):
    target = f"{bed.address} {bed.port}"
    script = f"listen {target} post listening {steps} answer recv {SIZE} send {SIZE} eof post end"
    bed.server.start(f"talk {script}", mode, privileged="setuid" in steps)
    bed.server.posted("listening")
    bed.client.run(f"talk connect {target} {PROBE} send {SIZE} recv {SIZE}", mode)
    bed.server.posted("end")
    bed.assert_probed_lane(bed.client)


def change_on_the_lane(bed, change, last=""):
    """The server makes `change` with bytes unread both ways. The client probes before and after."""
    target = f"{bed.address} {bed.port}"
    steps = f"answer send {UNREAD} recv 1 {change} post changed recv {UNREAD - 1} answer eof {last} post end"
    server = bed.server.start(f"talk listen {target} accept {steps}", port=bed.port, privileged="setuid" in change)
    client = bed.client.start(f"talk connect {target} {PROBE} send {UNREAD} await go recv {UNREAD} {PROBE}")
    bed.server.posted("changed")
    bed.client.write("go", "")
    client.wait()
    server.wait()
    return bed.server.posted("end")


@pytest.mark.parametrize("change", ["fork", "daemon", "setuid", "cloexec exec-fails", "new-thread"])
def test_the_stream_is_whole_and_back_on_its_lane_after(bed, change):
    change_on_the_lane(bed, change)
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.parametrize(
    "change", ["fork-idle", "cloexec system-idle", "cloexec vfork-idle", "close-range", "closefrom", "close-loop"]
)
def test_the_lane_is_undisturbed_by(bed, change):
    change_on_the_lane(bed, change)
    bed.assert_probed_lane(bed.client, times=2)
    bed.assert_left_tcp(2 * UNREAD)


def test_the_background_thread_still_watches_a_socket_after_a_copy_of_it_is_closed(bed):
    server, _ = start_talk(bed, "answer await go close-copy post closed await never", f"{PROBE} post up await never")
    bed.client.posted("up")
    inode = bed.server.shell(f"ss -Htne sport = :{bed.port}").split("ino:")[1].split()[0]

    def is_watched():
        return f"ino:{int(inode):x} " in bed.server.shell(f"cat /proc/{server.pid}/fdinfo/* || true")

    assert eventually(is_watched, bed.server.seconds)
    bed.server.write("go", "")
    bed.server.posted("closed")
    assert is_watched()


def test_dup2_takes_the_librarys_descriptor_numbers_for_the_program(bed):
    posted = change_on_the_lane(bed, "dup2-over", last="close dup2-held")
    bed.assert_probed_lane(bed.client, times=2)
    assert posted["count"] > 0


@pytest.mark.parametrize("change", ["unshare", "seccomp-by-prctl", "seccomp-on-all-threads"])
def test_the_stream_is_whole_after(bed, change):
    confined = f"answer send {UNREAD} recv 1 {change} recv {UNREAD - 1} send {MIB} recv {MIB} eof"
    talk(bed, confined, f"{PROBE} send {UNREAD} recv {UNREAD + MIB} send {MIB}")
    bed.assert_probed_lane(bed.client)


def read_after_the_end(bed, sender, reader="", modes=(Mode.EAGER, Mode.EAGER)):
    """The client ends, and only then does the server read. Gives what the server found."""
    server, client = start_talk(bed, f"{reader} await go drain post end", sender, modes)
    client.wait(status=-signal.SIGKILL if sender.endswith("kill") else 0)
    bed.server.write("go", "")
    return server.wait().end.posted("end")


@pytest.mark.parametrize("ending", ENDINGS)
def test_sent_bytes_outlive_their_process(bed, ending):
    posted = read_after_the_end(bed, f"{PROBE} send {SIZE} {ending}", "answer")
    # A kill can catch bytes on their way to an rdma peer, so that peer cannot take it for a clean end.
    if (bed.lane, ending, posted["ending"]) != ("rdma", "kill", "ECONNRESET"):
        assert (posted["received"], posted["ending"]) == (SIZE, "eof")
    bed.assert_probed_lane(bed.client)
    if ending != "kill":
        bed.assert_on_tcp(SIZE)


@pytest.mark.parametrize("ending", ["exit-sending", "exit-forking", "quick-exit-sending", "exit-flushing"])
def test_what_is_sent_as_the_process_ends_arrives(bed, ending):
    posted = read_after_the_end(bed, f"{PROBE} {ending} {KIB}", "answer")
    assert (posted["received"], posted["ending"]) == (KIB, "eof")
    bed.assert_probed_lane(bed.client)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_process_that_ends_with_bytes_unread_resets_its_peer(bed, ending):
    posted = read_after_the_end(bed, f"{PROBE} recv 1 {ending}", f"answer send {KIB}")
    assert posted["ending"] == "ECONNRESET"
    bed.assert_probed_lane(bed.client)


def test_a_kill_while_first_bytes_wait_for_a_lane_is_no_clean_end(bed):
    posted = read_after_the_end(bed, f"send {KIB} kill", modes=(Mode.PLAIN, Mode.EAGER))
    assert (posted["received"], posted["ending"]) in [(KIB, "eof"), (0, "ECONNRESET")]


@pytest.mark.parametrize("ending", ["close", "exit", "_exit"])
def test_ending_needs_nothing_from_a_stopped_peer(bed, ending):
    scripts = "answer post answered drain post end", f"{PROBE} await go send {UNREAD} {ending}"
    server, client = start_talk(bed, *scripts, env={"SIDELANE_HANDSHAKE_TIMEOUT": "3600s"})
    bed.server.posted("answered")
    server.send_signal(signal.SIGSTOP)
    bed.client.write("go", "")
    client.wait()
    server.send_signal(signal.SIGCONT)
    posted = server.wait().end.posted("end")
    assert (posted["received"], posted["ending"]) == (UNREAD, "eof")
    bed.assert_probed_lane(bed.client)


@pytest.mark.parametrize("side", ["server", "client"])
@pytest.mark.parametrize("ending", ["exit", "pthread-exit"])
def test_ending_does_not_wait_for_an_unanswered_handshake(bed, side, ending):
    env, step = {"SIDELANE_HANDSHAKE_TIMEOUT": "3600s"}, 1 if side == "server" else -1
    scripts = f"send {SIZE} recv 1 {ending}", f"recv {SIZE} send 1 eof"
    talk(bed, *scripts[::step], (Mode.LAZY, Mode.PLAIN)[::step], env)
    assert getattr(bed, side).reasons() == {"no-answer"}


def test_killed_processes_leave_nothing_behind(bed):
    def leftovers():
        script = "ls -A /dev/shm . | grep -v -e ^command- -e ^probes -e ^live; grep sidelane /proc/net/unix || true"
        if bed.lane == "rdma":
            script += "; for kind in qp mr cm_id; do rdma resource show $kind; done | grep -w pid || true"
        return set(bed.client.shell(script, privileged=True).splitlines())

    before = leftovers()
    processes = start_talk(bed, "answer await never", f"{PROBE} post live await never")
    bed.client.posted("live")
    for process in reversed(processes):
        process.stop(signal.SIGKILL)
    bed.assert_probed_lane(bed.client)
    assert eventually(lambda: leftovers() <= before, 10), leftovers() - before
