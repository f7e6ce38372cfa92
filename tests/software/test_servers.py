"""Real servers and runtimes, unmodified, serve their usual clients on a lane."""

import re
import shlex

import pytest

from harness import KIB, MIB, Variant, eventually
from harness.servers import node, start_nginx, start_redis
from harness.variants import ON_SHM
from harness.workloads import netpipe_verified_bytes

CLIENTS = 4
VALUE = "".join(f"{number:07} " for number in range(64 * KIB))

pytestmark = [pytest.mark.variants(*ON_SHM), pytest.mark.cards]
either_listener = pytest.mark.parametrize("option", ["", "reuseport"], ids=["shared", "reuseport"])


def assert_curl_downloads_on_the_lane(bed):
    size = bed.size(shm=16, rdma=4, default=128) * MIB
    checksum = bed.server.random_file("file", size)
    bed.client.run(f"curl --silent --show-error --fail --output copy http://{bed.address}:{bed.port}/file")
    assert bed.client.checksum("copy") == checksum
    bed.assert_on_lane(size)


@pytest.mark.siw
def test_redis_returns_what_it_was_given(bed):
    target = start_redis(bed)
    bed.client.run(f"redis-cli {target} -x set key", stdin=bed.client.write("value", VALUE))
    gets = bed.size(shm=30, rdma=1, default=200)
    assert bed.client.run(f"redis-cli {target} -r {gets} get key").stdout == (VALUE + "\n") * gets
    bed.assert_on_lane((1 + gets) * len(VALUE), connections=2)


@pytest.mark.variants("rdma-default", "bridge-default", "bridge-churn")
@pytest.mark.siw
def test_redis_serves_redis_benchmark(bed):
    requests, size = bed.size(shm=20_000, rdma=400), 2 * KIB
    bed.client.run(f"redis-benchmark {start_redis(bed)} -q -t set,get -n {requests} -d {size} -c {CLIENTS}")
    bed.assert_on_lane(2 * requests * size, connections=2 * CLIENTS + 1)


def test_memcached_returns_what_it_was_given(bed):
    bed.server.start(f"memcached --port {bed.port} --threads 2", port=bed.port)
    gets = bed.size(shm=60, rdma=1)
    lines = [f"set key 0 0 {len(VALUE)}", VALUE, *["get key"] * gets, "quit"]
    requests = bed.client.write("requests", "".join(f"{line}\r\n" for line in lines))
    replies = bed.client.run(f"nc {bed.address} {bed.port}", stdin=requests).stdout
    assert replies.splitlines() == ["STORED", *[f"VALUE key 0 {len(VALUE)}", VALUE, "END"] * gets]
    bed.assert_on_lane((1 + gets) * len(VALUE))


@either_listener
def test_nginx_sends_a_file_to_curl(bed, option):
    start_nginx(bed, option)
    assert_curl_downloads_on_the_lane(bed)


@either_listener
@pytest.mark.variants("rdma-default")
def test_nginx_serves_wrk(bed, option):
    size = 16 * KIB
    bed.server.random_file("file", size)
    start_nginx(bed, option)
    options = f"--threads 2 --connections {CLIENTS} --duration {bed.size(shm=1, rdma=5)}s --timeout 30s"
    output = bed.client.run(f"wrk {options} http://{bed.address}:{bed.port}/file").stdout
    assert "Socket errors" not in output
    assert "Non-2xx" not in output
    requests = int(re.search(r"(\d+) requests in", output)[1])
    bed.assert_on_lane(requests * size, connections=CLIENTS + 1)


def test_python_http_server_sends_a_file_to_curl(bed):
    bed.server.start(f"python3 -m http.server --bind {bed.address} {bed.port}", port=bed.port)
    assert_curl_downloads_on_the_lane(bed)


def echo_through(bed, command):
    """Gives the payload."""
    sizes = [1, 100, 4 * KIB, 100 * KIB] * bed.size(shm=10, rdma=10, default=1000)
    turns = " ".join(f"send {size} recv {size}" for size in sizes)
    server = bed.server.start(f"{command.format(stage=bed.server.stage)} {bed.port}", port=bed.port)
    bed.client.run(f"talk connect {bed.address} {bed.port} {turns} shutdown eof")
    server.wait()
    return 2 * sum(sizes)


@pytest.mark.parametrize(
    "command",
    [
        "python3 {stage}/echo.py",
        "python3 {stage}/select_echo.py",
        "no-io-uring node {stage}/echo.js",
        "java -Xint -XX:+UseSerialGC -cp {stage} Echo",
    ],
    ids=["asyncio", "select", "node_without_io_uring", "java_nio"],
)
def test_an_echo_server_returns_every_byte(bed, command):
    bed.assert_on_lane(echo_through(bed, command))


def test_node_returns_every_byte(bed):
    bed.assert_on_lane(echo_through(bed, f"{node(bed)} {{stage}}/echo.js"))


@pytest.mark.parametrize(("binder", "connector"), [("PULL", "PUSH"), ("REP", "REQ"), ("XPUB", "SUB")])
def test_zeromq_delivers_every_message(bed, binder, connector):
    count, size = 200, 10_000 if bed.variant is Variant.AS_WRITTEN else 300_000
    program, target = f"python3 {bed.server.stage}/zeromq.py", f"tcp://{bed.address}:{bed.port} {count} {size}"
    server = bed.server.start(f"{program} {binder} bind {target}", port=bed.port)
    bed.client.run(f"{program} {connector} connect {target}")
    server.wait()
    bed.assert_on_lane(count * size)


def test_open_mpi_passes_netpipes_integrity_check(bed):
    """mpirun starts one rank at the server's end. In the lab, its daemon starts the other at the client's."""
    interface, hosts = ("eth0", "guest1,guest2") if bed.is_in_lab else ("lo", "localhost:2")
    settings = {
        "pml": "ob1",
        "btl": "tcp,self",
        "btl_tcp_if_include": interface,
        "oob_tcp_if_include": interface,
        "plm_rsh_agent": "mpi-launcher.sh",
        "mpi_yield_when_idle": 1,
    }
    options = " ".join(f"--mca {name} {value}" for name, value in settings.items())
    ranks = f"--host {hosts} --bind-to none --wdir /tmp -n 2 NPopenmpi -i -u {MIB} -n 4 -o /dev/null"
    mpirun = bed.start_both_ends(f"mpirun --leave-session-attached {options} {ranks}", env={})
    if bed.is_in_lab:
        assert eventually(lambda: bed.server.read("remote-command"), bed.server.seconds)
        bed.client.start(shlex.join(["sh", "-c", bed.server.read("remote-command")]))
    payload = netpipe_verified_bytes(mpirun.wait().stderr)
    if bed.is_in_lab:
        bed.assert_on_lane(payload, connections=8)
    else:
        # Both ranks are mpirun's children, so its end's report has each byte twice.
        bed.assert_left_tcp(payload, connections=8)
        bed.assert_reported(bed.server, 2 * payload)
