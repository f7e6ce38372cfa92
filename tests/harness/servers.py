"""Servers and load generators that tests and benchmarks share."""

from .bed import Bed
from .commands import Mode, Process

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
