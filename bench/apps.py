"""Whole applications under their usual load generators. Each value is requests a second."""

import os
import time
from collections.abc import Callable

from harness import KIB, Bed, Mode
from harness.databases import postgresql, start_mariadb
from harness.servers import NGINX_CONFIG, grpc_calls, start_node_http, wrk
from harness.workloads import Result, number_after

from .model import TimedResult
from .speeds import wrk_result

SECONDS = 4
CLIENTS = 4
# No query and its answer are shorter together.
QUERY_BYTES = 100
WSGI_APP = """
body = b"x" * {size}
def app(environment, respond):
    respond("200 OK", [("Content-Length", "{size}")])
    return [body]
"""
RACK_APP = """
body = "x" * {size}
run ->(environment) {{ [200, {{"content-length" => "{size}"}}, [body]] }}
"""
SAMBA_FOLDERS = ("private dir", "lock directory", "state directory", "cache directory", "pid directory", "ncalrpc dir")
SAMBA_CONFIG = """
[global]
{folders}
smb ports = {port}
load printers = no
map to guest = bad user
[share]
path = {share}
guest ok = yes
"""


def pgbench(bed: Bed, mode: Mode) -> Result:
    with postgresql(bed, mode) as target:
        bed.client.run(f"bin/pgbench --initialize --quiet {target}", Mode.PLAIN)
        bed.forget_traffic()
        output = bed.client.run(
            f"bin/pgbench --no-vacuum --select-only -c {CLIENTS} -T {SECONDS} {target}", mode
        ).stdout
    return Result(
        number_after("tps =", output), int(number_after("actually processed:", output)) * QUERY_BYTES, CLIENTS
    )


def sysbench(bed: Bed, mode: Mode) -> Result:
    start_mariadb(bed, mode)
    command = f"sysbench oltp_point_select --mysql-host={bed.address} --mysql-port={bed.port} --mysql-db=test"
    bed.client.run(f"{command} prepare", Mode.PLAIN)
    bed.forget_traffic()
    output = bed.client.run(f"{command} --threads={CLIENTS} --time={SECONDS} run", mode).stdout
    rate, count = number_after(r"queries: +\d+ +\(", output), int(number_after("queries:", output))
    return Result(rate, count * QUERY_BYTES, CLIENTS)


def node(bed: Bed, mode: Mode) -> Result:
    start_node_http(bed, KIB, mode=mode)
    return wrk_result(wrk(bed, f"--connections 16 --duration {SECONDS}s", mode), KIB)


def grpc(bed: Bed, mode: Mode) -> Result:
    count = 8000
    return Result(grpc_calls(bed, count, KIB, mode), 2 * count * KIB)


def processor_seconds(bed: Bed) -> float:
    """Of every command so far, with its children. Each leads a session, and stays a zombie until the bed closes."""
    sessions = {str(process.pid) for end in (bed.server, bed.client) for process in end.processes}
    lines = bed.server.shell("cat /proc/[0-9]*/stat || true").splitlines()
    stats = (line.rpartition(")")[2].split() for line in lines)
    # After the name, field 3 is the session, and 11 to 14 are the times of the process and of its reaped children.
    ticks = sum(int(field) for stat in stats if stat[3] in sessions for field in stat[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def timed(bed: Bed, size: int, load: Callable[[], Result]) -> Result:
    """Adds the processor time for each answer of `size` bytes."""
    bed.forget_traffic()
    before = processor_seconds(bed)
    result = load()
    each = 1e6 * (processor_seconds(bed) - before) * size / result.payload
    return TimedResult(result.value, result.payload, processor=each, tcp_bytes=bed.traffic().tcp_bytes)


def gunicorn(bed: Bed, port: int, size: int) -> str:
    bed.server.write("app.py", WSGI_APP.format(size=size))
    return f"gunicorn --workers 2 --bind {bed.address}:{port} app:app"


def puma(bed: Bed, port: int, size: int) -> str:
    bed.server.write("config.ru", RACK_APP.format(size=size))
    return f"puma --environment production --bind tcp://{bed.address}:{port}"


def behind_nginx(bed: Bed, mode: Mode, upstream: Callable[[Bed, int, int], str], size: int) -> Result:
    """As nginx does by default, it opens a connection to the upstream server for each request."""
    port = bed.port + 1
    bed.server.start(upstream(bed, port, size), mode, port=port)
    proxy = f"location / {{ proxy_pass http://{bed.address}:{port}; }}"
    config = bed.server.write("nginx.conf", NGINX_CONFIG.format(listen=bed.port, workers=1).replace("root .;", proxy))
    bed.server.start(f"nginx -e stderr -p {bed.server.folder} -c {config}", mode, port=bed.port)
    # The upstream server listens before its workers are ready.
    wrk(bed, "--connections 16 --duration 1s", mode).wait()
    return timed(bed, size, lambda: wrk_result(wrk(bed, "--connections 16 --duration 2s", mode), size))


def samba(bed: Bed, mode: Mode) -> Result:
    """The value is files a second. smbd runs as root, since its changes of user are part of the work."""
    count, size, folder = 2000, 4 * KIB, bed.server.folder
    bed.server.shell(f"mkdir share; head -c {count * size} /dev/urandom | split --bytes {size} - share/")
    folders = "\n".join(f"{name} = {folder}/state" for name in SAMBA_FOLDERS)
    config = bed.server.write("smb.conf", SAMBA_CONFIG.format(folders=folders, port=bed.port, share=f"{folder}/share"))
    bed.server.shell("mkdir state", privileged=True)
    command = f"smbd --foreground --no-process-group --debug-stdout --log-basename {folder} --configfile {config}"
    bed.server.start(command, mode, port=bed.port, privileged=True)

    def fetch() -> Result:
        share, started = f"//{bed.address}/share --port {bed.port}", time.monotonic()
        bed.client.run(f"smbclient {share} --no-pass --configfile /dev/null --command 'prompt; mget *'", mode)
        return Result(count / (time.monotonic() - started), count * size)

    return timed(bed, size, fetch)
