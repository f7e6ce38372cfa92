"""What a row of the comparison is made of."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from harness import Bed, Mode
from harness.workloads import Result

Measure = Callable[[Bed, Mode], Result]


@dataclass(frozen=True)
class CountedResult(Result):
    copied: int = 0  # Bytes that Sidelane's code copied, at both ends together.


@dataclass(frozen=True, kw_only=True)
class TimedResult(Result):
    processor: float  # Microseconds of processor time for each operation, in all processes together.
    tcp_bytes: int  # By the kernel's count, with headers.


@dataclass(frozen=True, kw_only=True)
class CardResult(Result):
    busy: float  # Microseconds of processor time for each message, at both ends together, without the spinning.
    size: int


class Path(enum.Enum):
    """Where the kernel's counters must find a run's payload."""

    TCP = enum.auto()
    OFF_TCP = enum.auto()
    EITHER = enum.auto()  # Sidelane may rightly leave these connections on TCP.
    NOWHERE = enum.auto()  # The run has no payload to speak of.


class Better(enum.Enum):
    MORE = enum.auto()
    LESS = enum.auto()
    LESS_ADDED = enum.auto()  # The difference from the peer counts, and not the ratio.


@dataclass(frozen=True)
class Unit:
    name: str
    better: Better


@dataclass(frozen=True)
class Side:
    """Sidelane, or something that it is compared with."""

    name: str
    mode: Mode
    path: Path = Path.OFF_TCP
    measure: Measure | None = None  # In place of the row's, where that tool cannot use this path.
    target: str = ""
    processor_target: str = ""
    bed: str | None = None  # In place of the row's.


@dataclass(frozen=True)
class Row:
    name: str  # It starts with the bed, with "sdp" for zero copy on rdma, or with "card" and a profile or "pattern".
    title: str
    unit: Unit
    measure: Measure
    ours: Side
    peers: tuple[Side, ...]
    gigabits: int = 100  # The model card's rate.

    @property
    def bed(self) -> str:
        kind, second, *_ = self.name.split("-")
        profile = "mlx5" if second == "pattern" else second
        return {"shm": "shm", "bridge": "bridge", "card": profile, "siw": "rdma_siw"}.get(kind, "rdma")
