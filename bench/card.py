"""Measures on the model card. Each runs programs/pair.c, or the same loop on bare verbs."""

from typing import Any

from harness import LIBRARY, MIB, Bed, Mode, eventually
from harness.copying import copy_routine
from harness.workloads import Result, number_after

from .model import CardResult
from .speeds import MESSAGE, pair_result

# Opening the device takes longer than a whole run's share of noise.
SETTLED = {"SETTLE": "200"}


def run_pair(bed: Bed, mode: Mode, work: str, size: int, env: dict[str, str] | None = None) -> Any:
    command, target, env = f"pair {work} {size} 1", f"{bed.address} {bed.port}", SETTLED | (env or {})
    server = bed.server.start(f"{command} listen {target}", mode, port=bed.port, env=env)
    found = bed.client.run(f"{command} connect {target}", mode, env=env).json()
    server.wait()
    return found


def result_of(bed: Bed, work: str, size: int, found: Any) -> Result:
    """The value is a stream's MB a second, or else the median round trip in microseconds."""
    work, figure = ("stream", "MB") if work == "stream" else ("round-trip", "p50")
    result = pair_result(work, size, figure, found)
    spent = sum(number_after("microseconds:", end.processes[-1].stderr) for end in (bed.server, bed.client))
    busy = spent - bed.card_counts()["waiting_nanoseconds"] / 1000
    return CardResult(result.value, result.payload, busy=busy * size / result.payload, size=size)


def ours(bed: Bed, mode: Mode, work: str, size: int = MESSAGE) -> Result:
    return result_of(bed, work, size, run_pair(bed, mode, work, size))


def bare(bed: Bed, mode: Mode, work: str, size: int = MESSAGE) -> Result:
    command, target = f"bare-verbs {work} {size} 1", f"{bed.address} {bed.port}"
    server = bed.server.start(f"{command} listen {target}", mode)
    if not eventually(lambda: server.stdout, bed.server.seconds):
        raise AssertionError("bare-verbs does not listen")
    found = bed.client.run(f"{command} connect {target}", mode).json()
    server.wait()
    return result_of(bed, work, size, found)


def copying(bed: Bed, mode: Mode, threshold: str = "auto") -> Result:
    """The value is the microseconds that both ends spend in copies, for each write of 1 MiB."""
    stage = bed.client.stage
    env = {"LD_PRELOAD": f"{stage / LIBRARY.name} {stage}/libcopy-clock.so", "SIDELANE_ZCOPY_THRESHOLD": threshold}
    env |= copy_routine()
    count = run_pair(bed, mode, "stream", MIB, env)["count"]
    nanoseconds = sum(number_after("copying:", end.processes[-1].stderr) for end in (bed.server, bed.client))
    return Result(nanoseconds / 1000 / count, count * MIB)


def wake_ups(bed: Bed, mode: Mode, work: str) -> Result:
    """The value is how often the sender's background thread wakes in a second."""
    found = run_pair(bed, mode, work, MESSAGE)
    return Result(found["wake_ups"] / found["seconds"], found["count"] * MESSAGE)
