"""Database servers for tests and benchmarks. Their files are made on this host, as that takes minutes in a guest."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

from .bed import Bed, open_bed
from .commands import Mode, Process, eventually
from .hosts import Lab

POSTGRES_SETTINGS = "-c listen_addresses=* -c unix_socket_directories= -c fsync=off -c autovacuum=off -c jit=off"

RECIPES = {
    "postgresql": """
        $(ls /usr/lib/postgresql/*/bin/initdb | tail -1) --no-sync --auth trust --wal-segsize 1 -U bench data
        echo 'host all all all trust' >>data/pg_hba.conf
        ln -s $(ls -d /usr/lib/postgresql/*/bin | tail -1) bin
        tar -cf archive.tar --exclude data/base/1 --exclude data/base/4 data bin
    """,
    "mariadb": """
        mariadb-install-db --no-defaults --datadir="$PWD/data" --skip-name-resolve --innodb-log-file-size=4M
        tar -cf archive.tar data
    """,
}


def archive(stage: Path, name: str) -> Path:
    """A new database's files. They are made at first use."""
    path = stage / f"{name}.tar"
    if not path.exists():
        with open_bed("shm", Lab(), stage) as bed:
            bed.server.shell(RECIPES[name])
            path.write_bytes(Path(bed.server.folder, "archive.tar").read_bytes())
            path.chmod(0o644)
    return path


def _await_ready(bed: Bed, server: Process, words: str) -> None:
    if not eventually(lambda: words in server.stderr, bed.server.seconds):
        raise AssertionError("the database does not start")


@contextlib.contextmanager
def postgresql(bed: Bed, mode: Mode = Mode.EAGER) -> Iterator[str]:
    """Gives the arguments by which its clients reach it. They are in the client's `bin`."""
    files = archive(bed.server.stage, "postgresql")
    bed.server.shell(f"tar -xf {files}")
    bed.client.shell(f"tar -xf {files} bin")
    server = bed.server.start(f"bin/postgres -D data -p {bed.port} {POSTGRES_SETTINGS}", mode, port=bed.port)
    try:
        _await_ready(bed, server, "ready to accept connections")
        yield f"-h {bed.address} -p {bed.port} -U bench postgres"
    finally:
        # Its children have sessions of their own, and only it removes its shared memory.
        server.stop(signal.SIGQUIT)


def start_mariadb(bed: Bed, mode: Mode = Mode.EAGER) -> Process:
    """It lets anybody in, and has the database `test`."""
    bed.server.shell(f"tar -xf {archive(bed.server.stage, 'mariadb')}")
    places = f"--datadir={bed.server.folder}/data --socket={bed.server.folder}/socket --port={bed.port}"
    options = "--skip-grant-tables --skip-name-resolve --innodb-log-file-size=4M"
    server = bed.server.start(f"mariadbd --no-defaults {places} {options}", mode, port=bed.port)
    _await_ready(bed, server, "ready for connections")
    return server
