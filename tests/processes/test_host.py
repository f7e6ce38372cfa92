"""The library does its host no harm: no crash, no abort, no call past a filter, and no noise in a checker."""

import re

import pytest

from harness import KIB, LIBRARY, MIB, ROOT, Mode
from harness.workloads import PROBE, start_talk, talk

EXCHANGES, ANSWERS = "send 1000 recv 1000 " * 300, "recv 1000 send 1000 " * 300


@pytest.mark.lanes("shm")
def test_a_task_with_no_thread_local_storage_can_exit_and_exec(bed):
    bed.client.run("talk blank-tasks")
    talk(bed, "answer answer eof", f"{PROBE} cloexec blank-tasks {PROBE}")
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.siw
@pytest.mark.parametrize("meddler", ["client", "server"])
@pytest.mark.parametrize("way", ["opening", "using", "waiting", "closing", "replacing", "forking"])
def test_the_lowest_free_number_stays_free_while_a_lane_is_made(bed, way, meddler):
    rounds, probe = bed.size(shm=8, rdma=1), f"meddling-probe {way} 60"
    server, client = (probe, "answer") if meddler == "server" else ("answer", probe)
    scripts = " accept ".join([server] * rounds), f" connect {bed.address} {bed.port} ".join([client] * rounds)
    talk(bed, *scripts, (Mode.LAZY, Mode.LAZY))
    bed.assert_probed_lane(getattr(bed, meddler), times=rounds)


@pytest.mark.parametrize("ending", ["exit", "_exit", "close exit"])
def test_a_confined_process_makes_no_call_of_the_librarys(bed, ending):
    talk(bed, "answer recv 5 send 5 eof", f"{PROBE} seccomp-strictly send 5 recv 5 {ending}")
    bed.assert_probed_lane(bed.client)


def system_calls(bed, mode):
    """What both ends call under a filter that they have inherited, from the switch to an escape."""
    bed.start_over()
    changes = f"cloexec vfork-idle epoll recv {2 * MIB} send 5 fork recv 5 unshare recv 5 stdio eof"
    scripts = f"answer {changes}", f"probe {20 if mode is Mode.EAGER else 0} send {2 * MIB} recv 5 send 10"
    preload = bed.server.environment(mode).get("LD_PRELOAD", "")
    wrapper = f"no-io-uring strace --follow-forks -qq --output calls --env LD_PRELOAD={preload}"
    talk(bed, *scripts, (mode, mode), {"LD_PRELOAD": "", "SIDELANE_ZCOPY_THRESHOLD": "64k"}, wrapper)
    return set(re.findall(r"^\d+ +(\w+)\(", bed.server.read("calls") + bed.client.read("calls"), re.MULTILINE))


def test_the_docs_list_each_system_call_that_the_library_adds(bed):
    programs = system_calls(bed, Mode.PLAIN)
    added = system_calls(bed, Mode.EAGER) - programs
    bed.assert_probed_lane(bed.client)
    section = (ROOT / "docs/guarantees.md").read_text().partition("## System calls")[2].partition("\n## ")[0]
    assert "eventfd2" in added
    assert added - set(re.findall(r"`(\w+)`", section.partition("|---")[2])) == set()


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("shortage", ["exhaust-addresses", "exhaust-mappings"])
def test_a_program_with_no_memory_left_hands_back_and_accepts(bed, shortage):
    target, count = f"{bed.address} {bed.port}", 200
    steps = f"answer {shortage} {f'send {64 * KIB} ' * 16} post sent {'accept recv 5 send 5 ' * count}"
    server = bed.server.start(f"talk listen {target} accept {steps}", Mode.LAZY, port=bed.port)
    later = f"connect {target} send 5 recv 5 " * count
    client = bed.client.start(f"talk connect {target} {PROBE} await go recv {MIB} {later}", Mode.LAZY)
    bed.server.posted("sent")
    bed.client.write("go", "")
    client.wait()
    server.wait()
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm")
def test_more_hand_backs_than_the_reserve_holds_lose_nothing(bed):
    """The kernel's buffers are tiny, so every full ring must stay in the sender's memory."""
    target, count, size = f"{bed.address} {bed.port}", 80, 208 * KIB
    sizes = "/proc/sys/net/ipv4/tcp_wmem"
    bed.alter(bed.client, f"echo 4096 4096 4096 >{sizes}", "true")
    server = bed.server.start(f"talk listen {target} gather {count} 5 await go crowd-recv {size}", port=bed.port)
    steps = f"crowd {target} {count} 5 crowd-send {size} hoard-addresses post sent await leave setuid post left"
    client = bed.client.start(f"talk {steps}")
    bed.client.posted("sent")
    bed.assert_left_tcp(count * size, connections=count)
    bed.client.write("leave", "")
    bed.client.posted("left")
    bed.server.write("go", "")
    server.wait()
    client.wait()
    assert [(line["lane"], line["sent"]["tcp"]) for line in bed.client.report()] == [("shm", size)] * count
    # A connection whose bytes the kernel has taken may seek a new lane before the exit, and find no memory for it.
    assert bed.client.reasons() <= {"quiesced", "no-resources"}


def talk_checked(bed, program, env):
    server = bed.server.start(f"talk listen {bed.address} {bed.port} accept {ANSWERS} {ANSWERS} eof", port=bed.port)
    client = bed.client.run(
        f"{program} connect {bed.address} {bed.port} {EXCHANGES} epoll fork-idle {EXCHANGES}", env=env
    )
    server.wait()
    return client


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
@pytest.mark.parametrize("is_first", [False, True], ids=["as-linked", "preloaded-first"])
def test_a_sanitizer_finds_nothing(bed, sanitizer, is_first):
    program = bed.client.stage / f"talk-{sanitizer}"
    runtime = re.search(r"/\S+/lib[at]san\.so\S*", bed.client.shell(f"ldd {program}"))[0]
    preload = f"{runtime if is_first else ''} {bed.client.stage / LIBRARY.name}"
    # talk leaks by design. Older runtimes fail under a kernel with much address randomisation.
    env = {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"}
    assert talk_checked(bed, f"setarch --addr-no-randomize {program}", env).stderr == ""
    if (sanitizer, is_first) == ("address", True):
        bed.assert_on_lane(2000 * 600)


@pytest.mark.lanes("shm")
def test_memcheck_finds_nothing(bed):
    assert talk_checked(bed, "valgrind --quiet --error-exitcode=9 talk", {}).stderr == ""
    bed.assert_on_lane(2000 * 600)


@pytest.mark.lanes("shm")
def test_a_long_conversation_of_small_messages_holds_little_memory(bed):
    server, client = start_talk(bed, f"{ANSWERS * 3} eof", f"{EXCHANGES * 3} post talked await go")
    maps = bed.client.shell(f"cat /proc/{bed.client.posted('talked')['pid']}/smaps")
    bed.client.write("go", "")
    client.wait()
    server.wait()
    bed.assert_on_lane(2000 * 900)
    [resident] = re.findall(r"memfd:sidelane.*?Rss: +(\d+) kB", maps, re.DOTALL)
    assert int(resident) * KIB <= 32 * KIB


@pytest.mark.lanes("shm")
def test_a_rule_file_full_of_mistakes_costs_a_program_little_memory(bed):
    env = {"SIDELANE_CONFIG": bed.client.write("rules", "x\n" * 500_000)}
    server = bed.server.start(f"talk listen {bed.address} {bed.port} accept recv 5 eof", port=bed.port)
    client = bed.client.run(f"prlimit --as={40 * MIB} talk connect {bed.address} {bed.port} send 5", env=env)
    server.wait()
    assert "(and 499999 more mistakes)" in client.stderr
