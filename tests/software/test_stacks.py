"""Programs that use io_uring, TCP_INQ, splice or other processes' sockets get a lane with no change of any setting."""

import re

import pytest

from harness import KIB, MIB, Mode
from harness.databases import start_mariadb
from harness.servers import grpc_calls, python_with_packages, start_node_http, wrk
from harness.variants import ON_SHM

pytestmark = pytest.mark.variants(*ON_SHM)

CLIENTS = 4
HAPROXY_CONFIG = """
defaults
    mode tcp
    option splice-request
    option splice-response
    timeout connect 60s
    timeout client 60s
    timeout server 60s
listen relay
    bind {address}:{port}
    server echo {address}:{backend_port}
"""


def has_had_a_ring(bed, process):
    return "io_uring" in bed.server.shell(f"cat /proc/{process.pid}/maps")


@pytest.mark.parametrize("workers", [0, 2], ids=["alone", "cluster"])
def test_node_serves_wrk(bed, workers):
    size = 16 * KIB
    start_node_http(bed, size, workers)
    output = wrk(bed, f"--connections {CLIENTS} --duration {bed.size(shm=1, rdma=8)}s").wait().stdout
    assert "Socket errors" not in output
    assert "Non-2xx" not in output
    bed.assert_nine_tenths_left_tcp(int(re.search(r"(\d+) requests in", output)[1]) * size, CLIENTS + 1)


def test_uvloop_echoes_every_byte_though_it_has_a_ring(bed):
    size = bed.size(shm=64, rdma=2) * MIB
    server = bed.server.start(
        f"{python_with_packages(bed)} {bed.server.stage}/echo.py uvloop {bed.port}", port=bed.port
    )
    client = bed.client.start(f"talk crowd {bed.address} {bed.port} 1 {size} post echoed await go")
    bed.client.posted("echoed")
    assert has_had_a_ring(bed, server)
    bed.client.write("go", "")
    client.wait()
    server.wait()
    bed.assert_nine_tenths_left_tcp(2 * size)


def test_mariadb_answers_though_it_has_a_ring_for_its_files(bed):
    rows, size = bed.size(shm=2000, rdma=100), 16 * KIB
    server = start_mariadb(bed)
    statements = ["CREATE TABLE notes (text blob);", f"INSERT INTO notes VALUES (repeat('x', {size}));"]
    script = bed.client.write("script.sql", "\n".join([*statements, *["SELECT * FROM notes;"] * rows]))
    client = f"mariadb --no-defaults --skip-ssl --skip-column-names --host {bed.address} --port {bed.port} test"
    bed.client.run(client, stdin=script, stdout="rows")
    assert bed.client.shell("uniq -c rows").split() == [str(rows), "x" * size]
    assert has_had_a_ring(bed, server)
    bed.assert_nine_tenths_left_tcp(rows * size)


def test_grpc_echoes_every_byte(bed):
    count, size = bed.size(shm=1000, rdma=50), 32 * KIB
    grpc_calls(bed, count, size)
    bed.assert_nine_tenths_left_tcp(2 * count * size)


def test_haproxy_splices_from_lane_to_lane(bed):
    size, backend_port = bed.size(shm=64, rdma=2) * MIB, bed.port + 1
    bed.server.start(f"talk listen {bed.address} {backend_port} serve", port=backend_port)
    config = HAPROXY_CONFIG.format(address=bed.address, port=bed.port, backend_port=backend_port)
    config += f"global\n    stats socket {bed.server.folder}/stats\n"
    bed.server.start(f"haproxy -db -f {bed.server.write('haproxy.cfg', config)}", port=bed.port)
    bed.client.run(f"talk crowd {bed.address} {bed.port} 1 1 crowd-push {size}")
    stats = bed.server.shell("echo show info | socat - UNIX-CONNECT:stats")
    assert int(re.search(r"TotalSplic\w+BytesOut: (\d+)", stats)[1]) > size / 2
    if not bed.variant.plain_end:
        # In the lab, the leg to the backend is on shm.
        bed.assert_nine_tenths_left_tcp((2 if bed.is_in_lab else 4) * size, connections=2)


def test_diod_serves_a_file(bed):
    size = bed.size(shm=128, rdma=4) * MIB
    checksum, target = bed.server.random_file("file", size), f"{bed.address}:{bed.port}"
    options = (
        f"--foreground --no-auth --no-userdb --config-file /dev/null --logdest stderr --export {bed.server.folder}"
    )
    bed.server.start(f"diod {options} --listen {target}", port=bed.port)
    bed.client.run(f"diodcat --server {target} --aname {bed.server.folder} file", stdout="copy")
    assert bed.client.checksum("copy") == checksum
    bed.assert_nine_tenths_left_tcp(size)


@pytest.mark.parametrize("launcher", [Mode.EAGER, Mode.PLAIN], ids=["preloaded", "plain"])
def test_a_server_that_is_started_for_each_connection_echoes_on_descriptor_3(bed, launcher):
    size = bed.size(shm=32, rdma=1) * MIB
    library = bed.server.environment(Mode.EAGER)
    server = f"EXEC:'env LD_PRELOAD={library.pop('LD_PRELOAD', '')} talk resume 3 0 0 echo',nofork,fdin=3,fdout=3"
    bed.server.start(f'socat TCP-LISTEN:{bed.port},fork "{server}"', launcher, port=bed.port, env=library)
    bed.client.run(f"talk {f'crowd {bed.address} {bed.port} 1 {size} crowd-close ' * 2}")
    bed.assert_nine_tenths_left_tcp(4 * size, connections=2)
