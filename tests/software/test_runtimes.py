"""The scan for raw system calls keeps on TCP the run-time that makes them, and no other."""

import re

import pytest

from harness import KIB, MIB, Mode
from harness.servers import wrk
from harness.stage import stage_runtime

pytestmark = pytest.mark.lanes("shm")


@pytest.mark.parametrize(
    "env", [{}, {"SIDELANE_EAGER": "1"}, {"SIDELANE_LANE": "off"}], ids=["default", "eager", "off"]
)
def test_bun_serves_and_fetches_on_tcp(bed, env):
    size, count = 16 * KIB, 2000
    bun = f"{stage_runtime(bed.server.stage, 'bun')}/bun"
    program, env = f"{bun} {bed.server.stage}/bun.js", env | {"DO_NOT_TRACK": "1"}
    bed.server.start(f"{program} serve {bed.port} {size}", Mode.LAZY, port=bed.port, env=env)
    fetcher = bed.client.run(f"{program} fetch http://{bed.address}:{bed.port}/ {count}", Mode.LAZY, env=env)
    assert int(fetcher.stdout) == size * count
    expected = ("drained", None) if "SIDELANE_LANE" in env else ("raw-calls", bun)
    assert {(line["reason"], line["detail"]) for line in bed.client.report()} == {expected}
    for mode in (Mode.PLAIN, Mode.LAZY):
        output = wrk(bed, "--connections 4 --duration 1s", mode).wait().stdout
        assert "Socket errors" not in output
        count += (served := int(re.search(r"(\d+) requests in", output)[1]))
        assert served > 4
    bed.assert_on_tcp(size * count)


@pytest.mark.variants("shm-default", "shm-churn")
def test_a_tokio_server_keeps_its_lane(bed):
    size = 32 * MIB
    server = bed.server.start(f"tokio-echo {bed.port}", port=bed.port)
    bed.client.run(f"talk crowd {bed.address} {bed.port} 1 {size}")
    server.wait()
    bed.assert_on_lane(2 * size)


def test_python_keeps_its_lane_as_it_loads_scikit_learn(bed):
    packages = stage_runtime(bed.server.stage, "scikit-learn")
    command = f"python3 {bed.server.stage}/learner.py {bed.port}"
    server = bed.server.start(command, port=bed.port, env={"PYTHONPATH": str(packages)})
    client = bed.client.start(
        f"talk connect {bed.address} {bed.port} {f'send {KIB} recv {KIB} ' * 200} post end await go"
    )
    bed.client.posted("end")
    assert "libgomp-" in bed.server.shell(f"cat /proc/{server.pid}/maps")
    bed.client.write("go", "")
    client.wait()
    server.wait()
    bed.assert_on_lane(400 * KIB, tcp_share=0.1)
    assert bed.server.reasons() == {None}
