"""Servers and load generators that tests and benchmarks share."""

from .bed import Bed
from .commands import Mode, Process, eventually
from .stage import stage_runtime

NGINX_WORKERS = 3
NGINX_CONFIG = """
daemon off;
worker_processes {workers};
pid nginx.pid;
events {{}}
http {{
    access_log off;
    sendfile on;
    keepalive_requests 100000000;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {{ listen {listen}; root .; }}
}}
"""


def start_redis(
    bed: Bed, mode: Mode = Mode.EAGER, options: str = "", env: dict[str, str] | None = None, wrapper: str = ""
) -> str:
    """Gives the options by which its clients reach it."""
    command = f"{wrapper} redis-server --port {bed.port} --protected-mode no --save '' {options}"
    bed.server.start(command, mode, port=bed.port, env=env)
    return f"-h {bed.address} -p {bed.port}"


def start_nginx(bed: Bed, option: str = "", mode: Mode = Mode.EAGER, workers: int = NGINX_WORKERS) -> Process:
    """It serves the server's folder. `option` goes on its `listen` line."""
    config = bed.server.write("nginx.conf", NGINX_CONFIG.format(listen=f"{bed.port} {option}", workers=workers))
    return bed.server.start(f"nginx -e stderr -p {bed.server.folder} -c {config}", mode, port=bed.port)


def wrk(bed: Bed, options: str, mode: Mode = Mode.EAGER) -> Process:
    """Starts fetching the server's `file`."""
    return bed.client.start(f"wrk --threads 1 --timeout 30s {options} http://{bed.address}:{bed.port}/file", mode)


def node(bed: Bed) -> str:
    """A Node.js whose libuv uses io_uring, if the Makefile could get one."""
    runtime = stage_runtime(bed.server.stage, "node")
    return f"{runtime}/bin/node" if runtime else "node"


def python_with_packages(bed: Bed) -> str:
    """It has those of scripts/runtimes.txt."""
    return f"env PYTHONPATH={stage_runtime(bed.server.stage, 'python')} python3"


def start_node_http(bed: Bed, size: int, workers: int = 0, mode: Mode = Mode.EAGER) -> None:
    """It answers each request with `size` bytes. With workers, it runs in cluster mode."""
    server = bed.server.start(
        f"{node(bed)} {bed.server.stage}/http.js {bed.port} {size} {workers}", mode, port=bed.port
    )
    if not eventually(lambda: server.stdout.count("listening") == max(workers, 1), bed.server.seconds):
        raise AssertionError("node does not start")


def grpc_calls(bed: Bed, count: int, size: int, mode: Mode = Mode.EAGER) -> float:
    """Has `size` bytes echoed so many times, and gives the calls a second."""
    program = f"{python_with_packages(bed)} {bed.server.stage}/grpc_echo.py"
    bed.server.start(f"{program} serve 0.0.0.0:{bed.port}", mode, port=bed.port)
    return float(bed.client.run(f"{program} call {bed.address}:{bed.port} {count} {size}", mode).stdout)
