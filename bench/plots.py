"""Plots latency and throughput by message size on this host, into docs/."""

import contextlib
import statistics
from collections.abc import Callable

from matplotlib.figure import Figure

from harness import ROOT, Bed, Lab, Mode, open_bed, staged

SIZES = [64 << shift for shift in range(0, 15, 2)]
SIDES = {"Sidelane (shm)": Mode.EAGER, "loopback TCP": Mode.PLAIN}
RUNS = 5


def ttcp(bed: Bed, mode: Mode, options: str, count: int, size: int) -> dict[str, float]:
    common = f"--json -p {bed.port} -l {size} {options} {'--kernel' if mode is Mode.PLAIN else ''}"
    bed.server.start(f"sidelane ttcp -r {common}", mode, port=bed.port)
    result = bed.client.run(f"sidelane ttcp -t {common} -n {count} {bed.address}", mode).json()
    (bed.assert_on_tcp if mode is Mode.PLAIN else bed.assert_left_tcp)(count * size)
    return {"rate": result["bytes_per_second"] / 1e6, **(result["round_trip_us"] or {})}


def latency(bed: Bed, mode: Mode, size: int) -> float:
    return ttcp(bed, mode, "--round-trip", min(3000, (64 << 20) // size), size)["p50"]


def throughput(bed: Bed, mode: Mode, size: int) -> float:
    return ttcp(bed, mode, "-s", min(50_000, (256 << 20) // size), size)["rate"]


PLOTS: dict[str, Callable[[Bed, Mode, int], float]] = {"round trip, µs": latency, "throughput, MB/s": throughput}


def main() -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    with staged() as stage, contextlib.closing(Lab()) as lab:
        for place, (title, measure) in enumerate(PLOTS.items(), start=1):
            values: dict[tuple[str, int], list[float]] = {}
            for size, name in [(size, name) for size in SIZES for _ in range(RUNS) for name in SIDES]:
                with open_bed("shm", lab, stage) as bed:
                    values.setdefault((name, size), []).append(measure(bed, SIDES[name], size))
            axes = figure.add_subplot(1, len(PLOTS), place, xlabel="message size, bytes", ylabel=title, yscale="log")
            axes.set_xscale("log", base=2)
            for name in SIDES:
                series = [values[name, size] for size in SIZES]
                axes.plot(SIZES, [statistics.median(runs) for runs in series], marker="o", label=name)
                axes.fill_between(SIZES, [min(runs) for runs in series], [max(runs) for runs in series], alpha=0.2)
            axes.grid(alpha=0.3)
            axes.legend()
    figure.savefig(ROOT / "docs/by-size.png", dpi=90, metadata={"Software": None})


if __name__ == "__main__":
    main()
