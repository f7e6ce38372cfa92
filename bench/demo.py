"""What `make demo` shows: a server and two microbenchmarks on this host, each over TCP and under Sidelane."""

import contextlib
import sys
from dataclasses import replace

from harness import Lab, staged

from .model import Path
from .rows import ROWS
from .runner import RunFailed, compare
from .table import comparison, middle, number

RUNS = 3
TITLES = {
    "shm-redis-1": "Redis: GETs by one client",
    "shm-redis-50": "Redis: GETs by 50 clients",
    "shm-sockperf": "sockperf: a 64-byte round trip",
    "shm-iperf3": "iperf3: one stream",
}
OPENING = f"""
Each program runs unmodified on this host: over loopback TCP, and with Sidelane, which moves its connections to
shared memory. A figure is the median of {RUNS} runs. The kernel's counters confirm which way the bytes went.
"""
ENDING = """
These programs do little but send and receive, so they gain the most. One that mostly computes gains little,
and a connection that ends after one request stays on TCP.

Try next:
  target/release/sidelane run -- SERVER              start your own server under Sidelane,
  target/release/sidelane run --summary -- CLIENT    then its client, and read which way the bytes went
  target/release/sidelane doctor                     see whether this host can use RDMA too
  docs/rollout.md                                    take it from a trial to many hosts"""


def line(title: str, tcp: str, ours: str, speed: str) -> str:
    return f"  {title:<32}{tcp:>16}{ours:>16}{speed:>18}"


def main() -> int:
    print(OPENING)
    print(line("", "TCP", "Sidelane", "Sidelane's speed"), flush=True)
    rows = {row.name: row for row in ROWS}
    with staged() as stage, contextlib.closing(Lab()) as lab:
        for name, title in TITLES.items():
            row, [peer] = rows[name], [side for side in rows[name].peers if side.path is Path.TCP]
            try:
                figures = compare(replace(row, peers=(peer,)), RUNS, lab, stage)
            except RunFailed as failure:
                print(failure, file=sys.stderr)
                return 1
            tcp, ours = middle(figures[peer]), middle(figures[row.ours])
            texts = (f"{number(figure)} {row.unit.name}" for figure in (tcp, ours))
            print(line(title, next(texts), next(texts), comparison(ours, tcp, row.unit.better)), flush=True)
    print(ENDING)
    return 0


if __name__ == "__main__":
    sys.exit(main())
