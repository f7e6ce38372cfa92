"""`run --summary` says which way the bytes went, and changes nothing else about a run."""

import re
import shlex
import signal

import pytest

from harness import MIB, Mode, eventually

pytestmark = pytest.mark.lanes("shm")
RUN = "sidelane run --summary"


def test_it_gives_each_lane_and_each_reason_with_its_cure(bed):
    bed.server.start(f"talk listen {bed.address} {bed.port} accept drain", port=bed.port)
    bed.server.start(f"talk listen {bed.address} {bed.port + 1} accept drain", Mode.PLAIN, port=bed.port + 1)
    bed.client.write("rules.conf", f"use tcp client * *:{bed.port + 1}\nuse sdp client * *:*\n")
    script = "; ".join(f"talk connect {bed.address} {port} send {MIB}" for port in (bed.port, bed.port + 1))
    # The close waits a tenth of this for the reader, and gives TCP what is unread then.
    run = f"env SIDELANE_STALL_TIME=9s {RUN} --config rules.conf sh -c '{script}'"
    summary = bed.client.run(run, Mode.PLAIN).stderr.splitlines()
    assert summary[:3] == [
        "sidelane: shm: 1 connection of talk, 1.00 MiB by bcopy",
        "sidelane: tcp: 1 connection of talk, 1.00 MiB by tcp",
        "sidelane:   rule: A rule says `tcp`.",
    ]
    assert summary[3].startswith("sidelane:   cure: Change the rule")
    assert bed.client.shell("find . -name 'sidelane-*'") == ""


@pytest.mark.parametrize(("script", "status"), [("exit 42", 42), ("kill -USR1 $$", -signal.SIGUSR1)])
def test_the_run_ends_as_the_program_did(bed, script, status):
    run = bed.client.run(f"{RUN} sh -c '{script}'", Mode.PLAIN, status=status)
    assert "no TCP connection" in run.stderr


def test_a_signal_to_the_command_reaches_the_program(bed):
    script = "trap 'exit 7' TERM; echo {} >ready; while :; do sleep 0.05; done"
    run = bed.client.start(f"{RUN} sh -c {shlex.quote(script)}", Mode.PLAIN)
    bed.client.posted("ready")
    bed.client.shell(f"kill -TERM {run.pid}")
    run.wait(status=7)


def test_killing_the_command_kills_the_program(bed):
    run = bed.client.start(f"{RUN} talk post ready await never", Mode.PLAIN)
    pid = bed.client.posted("ready")["pid"]
    bed.client.shell(f"kill -KILL {run.pid}")
    assert eventually(lambda: "talk" not in bed.client.shell(f"cat /proc/{pid}/cmdline || true"), 5)


def test_the_program_gets_the_callers_signal_mask_and_dispositions(bed):
    caller, show = "env --ignore-signal=CHLD,PIPE --block-signal=USR2", "grep -E 'Sig(Blk|Ign)' /proc/self/status"
    direct, summarised = (bed.client.run(f"{caller} {run} {show}", Mode.PLAIN).stdout for run in ("", RUN))
    assert summarised == direct


BUILDS = {
    "statically linked": "echo 'int main(){}' | cc -static -xc - -o program",
    "a 32-bit program": "echo 'mov $1, %eax; xor %ebx, %ebx; int $0x80' | as --32 -o o; ld -m elf_i386 o -o program",
    "a Go program": "objcopy --add-section .go.buildinfo=/etc/passwd /bin/true program",
}


@pytest.mark.parametrize("obstacle", BUILDS)
def test_run_warns_of_a_program_that_is(bed, obstacle):
    bed.client.shell(f"{BUILDS[obstacle]}; echo '#!./program' >script; chmod +x script")
    for name in ("program", "script"):
        warning = bed.client.run(f"sidelane run ./{name}", Mode.PLAIN, status=None).stderr
        assert re.match(rf"sidelane: warning: \./program is {obstacle}", warning)


@pytest.mark.lanes("shm")
def test_run_warns_of_a_musl_program_and_runs_it_without_the_library(bed):
    bed.client.shell("echo 'int main(){return 7;}' | musl-gcc -xc - -o program")
    warning = bed.client.run("sidelane run ./program", Mode.PLAIN, status=7).stderr
    assert re.fullmatch(r"sidelane: warning: \./program is linked with musl.*\n", warning)


def test_run_warns_of_a_setuid_program_and_not_of_an_ordinary_one(bed):
    assert "mount is setuid" in bed.client.run("sidelane run mount --version", Mode.PLAIN).stderr
    assert bed.client.run("sidelane run true", Mode.PLAIN).stderr == ""
