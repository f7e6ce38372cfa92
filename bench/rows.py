"""What is measured. A new row is one entry in `ROWS`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from harness import MIB, Bed, Mode
from harness.workloads import Result, iperf3, netpipe, sockperf


@dataclass(frozen=True)
class Unit:
    name: str
    more_is_better: bool


@dataclass(frozen=True)
class Row:
    name: str  # It starts with the lane.
    title: str
    unit: Unit
    peer: Mode
    measure: Callable[[Bed, Mode], Result]

    @property
    def lane(self) -> str:
        return self.name.split("-")[0]


TIME = Unit("µs", more_is_better=False)
RATE = Unit("MB/s", more_is_better=True)

ROWS = [
    Row("shm-sockperf", "64 B round trip", TIME, Mode.PLAIN, partial(sockperf, size=64, seconds=1)),
    Row("shm-iperf3", "one stream", RATE, Mode.PLAIN, partial(iperf3, options="--time 2")),
    Row("rdma-netpipe-64", "64 B one way", TIME, Mode.RSOCKETS, partial(netpipe, size=64, repeats=300)),
    Row("rdma-netpipe-1m", "1 MiB one way", TIME, Mode.RSOCKETS, partial(netpipe, size=MIB, repeats=5)),
    Row("rdma-sockperf", "64 B round trip", TIME, Mode.PLAIN, partial(sockperf, size=64, seconds=2)),
    Row("rdma-iperf3", "one stream", RATE, Mode.PLAIN, partial(iperf3, options="--time 3")),
]
