"""A process whose code can reach a socket by its own system call instructions has no lane, and works as on TCP."""

import pytest

from harness import KIB, Variant
from harness.workloads import PROBE, talk


def plugin(bed, build=""):
    return f"{bed.server.stage}/libraw{build}.so"


def verdicts(end):
    return {(line["reason"], line["detail"]) for line in end.report()}


@pytest.mark.parametrize("way", ["raw-poll", "raw-busy-poll", "raw-select", "raw-epoll", "raw-read"])
@pytest.mark.variants("shm-default", "shm-churn")
def test_a_plugin_with_raw_calls_finds_the_stream_on_tcp(bed, way):
    steps = f"answer raw-plugin {plugin(bed)} {way} {'recv 100 send 100 ' * 20} eof"
    talk(bed, steps, f"{PROBE} {'send 100 recv 100 ' * 20}")
    bed.assert_probed_lane(bed.client)
    assert bed.variant.has_churn or verdicts(bed.server) == {("raw-calls", plugin(bed))}


@pytest.mark.variants("shm-default", "shm-churn")
def test_a_rust_program_on_async_io_stays_on_tcp(bed):
    server = bed.server.start(f"async-echo {bed.port}", port=bed.port)
    turns = f"send {KIB} recv {KIB} " * 300
    bed.client.run(f"talk connect {bed.address} {bed.port} {turns} shutdown eof", env={"SIDELANE_EAGER_WAIT": "50ms"})
    server.wait()
    bed.assert_on_tcp(600 * KIB)
    assert bed.variant is Variant.CHURN or verdicts(bed.server) == {("raw-calls", f"{bed.server.stage}/async-echo")}
