"""The program's memory, and its faults, stay its own."""

import pytest

from harness import KIB, MIB, Mode
from harness.servers import node
from harness.workloads import PROBE, talk

pytestmark = pytest.mark.lanes("shm")

USUAL_LOCK_LIMIT = 8 * MIB


def test_a_small_daemon_locks_its_memory_after_it_has_listened(bed):
    bed.server.run(f"talk listen {bed.address} {bed.port} mlockall {USUAL_LOCK_LIMIT}", Mode.LAZY)


def test_a_small_program_locks_its_memory_and_keeps_its_lane(bed):
    talk(bed, "answer answer eof", f"{PROBE} mlockall {USUAL_LOCK_LIMIT} {PROBE}", (Mode.LAZY, Mode.LAZY))
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.parametrize(("peer", "handlers"), [(Mode.PLAIN, 0), (Mode.LAZY, 2)])
def test_the_kernel_gets_handlers_for_faults_only_with_a_lane(bed, peer, handlers):
    probe = "probe 1" if peer is Mode.PLAIN else PROBE
    talk(bed, "answer send 1 eof", f"{probe} bad-buffers recv 1 fault-handlers post seen", (peer, Mode.LAZY))
    assert bed.client.posted("seen")["count"] == handlers
    assert bed.client.read("probes").split() == ["tcp" if peer is Mode.PLAIN else "lane"]


def test_a_descriptor_with_a_high_number_gets_a_lane(bed):
    talk(bed, "answer answer eof", f"{PROBE} renumber 17000 {PROBE}", wrapper="prlimit --nofile=17500")
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.lanes("shm", "mlx5")
@pytest.mark.parametrize("runtime", ["java", "node"])
def test_a_runtime_handles_its_own_faults_while_it_echoes(bed, runtime):
    stage, rounds, size = bed.server.stage, 200, 10 * KIB
    command = f"java -XX:+UseSerialGC -cp {stage} Faults" if runtime == "java" else f"{node(bed)} {stage}/faults.js"
    server = bed.server.start(f"{command} {bed.port}", port=bed.port)
    bed.client.run(f"talk connect {bed.address} {bed.port} {f'send {size} recv {size} ' * rounds} shutdown eof")
    assert int(server.wait().stdout) >= rounds
    bed.assert_on_lane(2 * rounds * size)
