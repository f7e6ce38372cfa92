"""Real servers that fork, exec and reload keep their lanes where they can, and lose nothing where they cannot."""

import re
import signal

import pytest

from harness import KIB, MIB, Mode, NotOnLane, Variant, eventually
from harness.databases import postgresql
from harness.servers import NGINX_WORKERS, start_nginx, start_redis, wrk
from harness.variants import ON_SHM

pytestmark = [pytest.mark.variants(*ON_SHM), pytest.mark.cards]

CLIENTS = 4
ROW_SIZE = 16 * KIB

PGBENCH_SCRIPT = f"""
INSERT INTO visits VALUES (:client_id);
SELECT repeat('x', {ROW_SIZE});
"""

SSHD_CONFIG = """
Port {port}
HostKey {folder}/key
AuthorizedKeysFile {folder}/authorized_keys
PidFile none
StrictModes no
UsePAM no
Subsystem sftp internal-sftp
"""


def assert_escaped(bed, end, reasons):
    if end.name != bed.variant.plain_end and not eventually(lambda: end.reasons() & reasons, 5):
        # Churn may have come first, with a reason of its own.
        raise NotOnLane(f"the {end.name}'s reasons are {end.reasons()}")


@pytest.mark.variants("rdma-default")
def test_postgresql_serves_pgbench_from_forked_backends(bed):
    # With no options, the first transactions go by TCP while each backend loads the RDMA libraries.
    transactions = bed.size(shm=500, rdma=300 if bed.variant is Variant.DEFAULT else 15)
    script = bed.client.write("script.sql", PGBENCH_SCRIPT)
    with postgresql(bed) as target:
        bed.client.run(f"bin/psql -c 'CREATE TABLE visits (client int)' {target}")
        bed.client.run(f"bin/pgbench --no-vacuum -f {script} -c {CLIENTS} -t {transactions} {target}")
        visits = bed.client.run(f"bin/psql -tc 'SELECT count(*) FROM visits' {target}").stdout
    assert int(visits) == CLIENTS * transactions
    bed.assert_on_lane(CLIENTS * transactions * ROW_SIZE, connections=CLIENTS + 3)


def run_php(bed, extension, command="", count=None):
    """Gives the payload."""
    count = count or bed.size(shm=500, rdma=15, default=5000)
    php = f"php --no-php-ini -d extension={extension} {bed.client.stage}/client.php"
    bed.client.run(f"{php} {extension} {bed.address} {bed.port} {count} {ROW_SIZE} {command}")
    return 2 * count * ROW_SIZE


def test_phps_extension_queries_postgresql(bed):
    with postgresql(bed):
        payload = run_php(bed, "pgsql")
    bed.assert_left_tcp(payload)
    bed.assert_reported(bed.client, 0.95 * payload)


def test_phps_sockets_extension_gets_its_echo(bed):
    bed.server.start(f"talk listen {bed.address} {bed.port} serve", port=bed.port)
    bed.assert_on_lane(run_php(bed, "sockets"))


@pytest.mark.variants("rdma-default")
@pytest.mark.parametrize("command", ["true", "'sleep 100 >/dev/null &'"], ids=["ended", "running"])
def test_php_keeps_its_lane_after_shell_exec(bed, command):
    """The child inherits the socket."""
    bed.server.start(f"talk listen {bed.address} {bed.port} serve", port=bed.port)
    # With no options, the rounds also go by TCP while the RDMA libraries load.
    count = bed.size(shm=20_000, rdma=5000 if bed.variant is Variant.DEFAULT else 1500)
    bed.assert_nine_tenths_left_tcp(run_php(bed, "sockets", command, count=count))


def test_scp_copies_a_file_to_an_sshd_that_execs_with_the_socket(bed):
    size = bed.size(shm=8, rdma=1) * MIB
    for end in (bed.server, bed.client):
        end.shell("ssh-keygen -q -t ed25519 -N '' -f key")
    bed.server.write("authorized_keys", bed.client.read("key.pub"))
    known_hosts = bed.client.write("known_hosts", f"[{bed.address}]:{bed.port} {bed.server.read('key.pub')}")
    config = bed.server.write("sshd_config", SSHD_CONFIG.format(port=bed.port, folder=bed.server.folder))
    # This sshd knows one account, of the test's own making, and none of the host's.
    bed.server.shell('echo "tester:x:$(id -u):$(id -g)::$HOME:/bin/sh" >passwd; echo "testers:x:$(id -g):" >group')
    env = {f"NSS_WRAPPER_{name.upper()}": f"{bed.server.folder}/{name}" for name in ("passwd", "group")}
    env["LD_PRELOAD"] = f"libnss_wrapper.so {bed.server.environment(Mode.LAZY).get('LD_PRELOAD', '')}"
    bed.server.start(f"/usr/sbin/sshd -D -e -f {config}", Mode.LAZY, port=bed.port, env=env)
    checksum = bed.client.random_file("original", size)
    options = f"-B -F none -i key -o UserKnownHostsFile={known_hosts} -o KexAlgorithms=curve25519-sha256 -P {bed.port}"
    bed.client.run(f"scp {options} original tester@{bed.address}:copy", Mode.LAZY)
    assert bed.server.checksum("copy") == checksum
    bed.assert_on_tcp(size)
    assert_escaped(bed, bed.server, {"exec", "stdio"})


def echo_through_socat(bed, address, mode):
    """Gives the payload of two connections, one after the other."""
    size = bed.size(shm=512, rdma=512, default=32 * 1024) * KIB
    bed.server.start(f"socat TCP-LISTEN:{bed.port},fork {address}", mode, port=bed.port)
    bed.client.run(f"talk {f'crowd {bed.address} {bed.port} 1 {size} crowd-close ' * 2}", mode)
    return 4 * size


@pytest.mark.variants("rdma-default")
def test_socat_relays_to_a_program_from_a_forked_child(bed):
    bed.assert_on_lane(echo_through_socat(bed, "EXEC:cat", Mode.EAGER), connections=2)


def test_socat_gives_the_socket_itself_to_a_program(bed):
    bed.assert_on_tcp(echo_through_socat(bed, "EXEC:cat,nofork", Mode.LAZY))
    assert_escaped(bed, bed.server, {"exec", "stdio"})


@pytest.mark.parametrize("direction", ["-t", "-r"], ids=["transmit", "receive"])
def test_nuttcp_streams_on_the_lane_and_keeps_its_stdio_control_on_tcp(bed, direction):
    size, ports = bed.size(shm=64, rdma=4) * MIB, f"-P{bed.port} -p{bed.port + 1}"
    env = {"SIDELANE_EAGER_WAIT": "500ms"}
    bed.server.start(f"nuttcp -S --nofork -P{bed.port}", port=bed.port, env=env)
    output = bed.client.run(f"nuttcp {direction} -fparse -l64k -n{size // (64 * KIB)} {ports} {bed.address}", env=env)
    assert float(re.search(r"megabytes=([0-9.]+)", output.stdout)[1]) * MIB == size
    bed.assert_on_lane(size, connections=2)
    assert_escaped(bed, bed.client, {"stdio"})


def test_redis_saves_and_replicates_under_load(bed):
    requests, keys, size = bed.size(shm=20_000, rdma=500), 500, 2 * KIB
    options = "--enable-debug-command yes"
    primary = start_redis(bed, options=f"{options} --repl-diskless-sync-delay 0")
    replica = f"-p {bed.port + 1}"

    def ask(target, command):
        return bed.client.run(f"redis-cli {target} {command}").stdout

    load = f"redis-benchmark {primary} -q -t set -r {keys} -n {requests} -d {size} -c {CLIENTS}"
    bed.client.run(load)
    endless_load = bed.client.start(f"{load} -l")
    command = f"redis-server --port {bed.port + 1} --save '' {options} --replicaof {bed.address} {bed.port}"
    bed.client.start(command, port=bed.port + 1)
    assert eventually(lambda: "master_link_status:up" in ask(replica, "info replication"), bed.client.seconds)
    for _ in range(3):
        assert eventually(lambda: "saving started" in ask(primary, "bgsave"), bed.client.seconds)
    assert eventually(lambda: "rdb_bgsave_in_progress:0" in ask(primary, "info persistence"), bed.client.seconds)
    assert endless_load.status() is None
    endless_load.stop()

    assert "rdb_last_bgsave_status:ok" in ask(primary, "info persistence")
    assert eventually(lambda: ask(primary, "debug digest") == ask(replica, "debug digest"), bed.client.seconds)
    stats = ask(primary, "info stats")
    assert "sync_full:1\n" in stats
    assert "sync_partial_ok:0\n" in stats
    payload = sum(int(count) for count in re.findall(r"total_net_(?:input|output)_bytes:(\d+)", stats))
    # Redis 8 has a forked child send the snapshot, and a connection that changes hands starts on TCP again.
    snapshot = keys * size if "rdb-channel" in bed.server.processes[0].stdout else 0
    connections = int(re.search(r"total_connections_received:(\d+)", stats)[1]) * 2
    bed.assert_left_tcp(payload, connections=connections, tcp_share=0.05 + snapshot / payload)


@pytest.mark.parametrize("keep_alive", [True, False], ids=["keep_alive", "close"])
def test_nginx_reloads_under_wrk_and_fails_no_more_requests_than_on_tcp(bed, keep_alive):
    """On TCP too, a reload closes each idle connection, and wrk counts a request that crosses the close as failed."""
    # With no options, a connection for one request needs a long answer to earn a lane.
    long_answer = bed.size(shm=8, rdma=8, default=128) * MIB
    size = 64 * KIB if keep_alive or bed.variant is Variant.AS_WRITTEN else long_answer
    # The old workers are told to quit one by one. On TCP too, one can accept a client which another has just closed.
    closes_per_reload, reloads = CLIENTS * NGINX_WORKERS, 0
    bed.server.random_file("file", size)
    # Churn would end nearly every switch while megabytes were still draining from the kernel.
    nginx = start_nginx(bed, option="sndbuf=128k" if bed.variant.has_churn and not keep_alive else "")
    header = "" if keep_alive else "--header 'Connection: close'"
    load = wrk(bed, f"--connections {CLIENTS} --duration {bed.size(shm=4, rdma=8)}s {header}")
    while load.status(seconds=bed.size(shm=1, rdma=2)) is None:
        nginx.send_signal(signal.SIGHUP)
        reloads += 1

    output = load.wait().stdout
    errors = {kind: int(count) for kind, count in re.findall(r"(connect|read|write|timeout) (\d+)", output)}
    assert "Non-2xx" not in output
    assert errors.get("connect", 0) == errors.get("timeout", 0) == 0
    assert sum(errors.values()) <= (reloads * closes_per_reload if keep_alive else 0)
    requests = int(re.search(r"(\d+) requests in", output)[1])
    bed.assert_left_tcp(requests * size, connections=CLIENTS * (reloads + 2) if keep_alive else requests + CLIENTS)
