"""Each hook stands for the function that the program asked for, under this system's glibc and under older ones."""

import re
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

from harness import LIBRARY, MIB, ROOT, Mode
from harness.stage import stage_runtime

pytestmark = pytest.mark.lanes("shm")
# The Makefile gets the older ones through micromamba.
FOLDERS = {"system": Path("/lib/x86_64-linux-gnu")} | {
    folder.name: folder for folder in sorted(ROOT.glob("target/runtimes/glibc-*"))
}
each_glibc = pytest.mark.parametrize("glibc", FOLDERS)


def run(bed, glibc, arguments, mode=Mode.EAGER):
    stage = bed.client.stage
    if glibc == "system":
        return bed.client.run(f"versions {arguments}", mode)
    folder = stage_runtime(stage, glibc)
    env = {} if mode is Mode.PLAIN else {"LD_PRELOAD": str(stage / "libsidelane-old.so")}
    loader = f"{folder}/ld-linux-x86-64.so.2 --library-path {folder}"
    return bed.client.run(f"{loader} {stage}/versions {arguments}", mode, env=env)


@each_glibc
def test_each_caller_gets_the_version_that_it_was_linked_against(bed, glibc):
    bed.client.shell("echo true >script; chmod +x script")
    plain, preloaded = (
        run(bed, glibc, f"show {bed.client.stage}/libversions.so", mode) for mode in (Mode.PLAIN, Mode.EAGER)
    )
    assert plain.stdout.startswith("ENOEXEC ENOEXEC shell shell")
    assert (preloaded.stdout, preloaded.stderr) == (plain.stdout, "")


@each_glibc
@pytest.mark.parametrize("library", ["libc.so.6", "libpthread.so.0"])
def test_a_threaded_program_that_opens_libc_by_name_uses_the_lane(bed, glibc, library):
    server = bed.server.start(f"socat -u TCP-LISTEN:{bed.port} /dev/null", port=bed.port)
    run(bed, glibc, f"send {library} {bed.address} {bed.port}")
    server.wait()
    bed.assert_on_lane(MIB)


def functions(file):
    """The public names at each address."""
    listing = subprocess.run(["nm", "-D", "--defined-only", file], check=True, capture_output=True, text=True).stdout
    names = defaultdict(set)
    for address, name in re.findall(r"^(\w+) [TWi] (\w+)(?!.*PRIVATE)\b", listing, re.MULTILINE):
        names[address].add(name)
    return list(names.values())


@each_glibc
def test_no_hooked_function_has_an_alias_or_a_version_that_the_library_does_not_know(glibc):
    hooked = set().union(*functions(LIBRARY))
    versioned = set(re.findall(r'\(c"(\w+)", c"GLIBC', (ROOT / "src/sys/next/versions.rs").read_text()))
    for part in ["libc.so.6", "libpthread.so.0", "libdl.so.2", "librt.so.1", "libutil.so.1"]:
        definitions = [names for names in functions(FOLDERS[glibc] / part) if names & hooked]
        assert set().union(*definitions) <= hooked
        assert {name for name in hooked if sum(name in names for names in definitions) > 1} <= versioned
