"""The library works whenever it is called, and keeps out of the program's output and environment."""

import pytest

from harness import LIBRARY, MIB, Mode
from harness.workloads import talk

JEMALLOC = "libjemalloc.so.2"

# The loader runs the constructors of preloads from last to first, and their destructors from first to last.
either_order = pytest.mark.parametrize("order", ["{sidelane} {other}", "{other} {sidelane}"], ids=["first", "last"])


def talk_beside(bed, other, order):
    preload = order.format(sidelane=bed.server.stage / LIBRARY.name, other=other)
    talk(bed, f"recv {MIB} send {MIB} eof", f"send {MIB} recv {MIB}", env={"LD_PRELOAD": preload})
    bed.assert_on_lane(2 * MIB, connections=3)
    return bed.client.processes[0]


@either_order
def test_hooks_work_in_constructors_destructors_and_malloc(bed, order):
    client = talk_beside(bed, bed.server.stage / "libintruder.so", order)
    assert client.stderr == "constructor: ok\ndestructor: ok\n"


@either_order
def test_a_program_on_jemalloc_gets_its_lane(bed, order):
    client = talk_beside(bed, JEMALLOC, order)
    assert (client.stdout, client.stderr) == ("", "")


@pytest.mark.lanes("shm")
def test_a_second_copy_of_the_library_stands_aside(bed):
    library = bed.server.stage / LIBRARY.name
    bed.server.shell(f"cp {library} copy.so")
    talk_beside(bed, f"{bed.server.folder}/copy.so", "{sidelane} {other}")
    assert [line["lane"] for line in bed.client.report()] == ["shm"]


@pytest.mark.lanes("shm")
def test_a_program_sees_only_the_environment_that_it_was_given(bed):
    seen = dict(line.split("=", 1) for line in bed.client.run("env").stdout.splitlines())
    assert seen == bed.client.environment(Mode.EAGER)


@pytest.mark.parametrize("first_thread", ["PTHREAD", "C11"])
def test_a_plugin_may_wait_for_its_threads_as_it_is_loaded_and_unloaded(bed, first_thread):
    env = {first_thread: "1", "ADDRESS": bed.address, "SIDELANE_LANE": bed.lane}
    assert bed.server.run(f"plugin {bed.server.stage}/libplugin.so", env=env).stdout == "echoed\ncancelled\n"
    assert [line["lane"] for line in bed.server.report()] == [bed.lane] * 2
