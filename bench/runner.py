"""Runs a row: Sidelane and its peer in turns, each run proven to have gone the way that it claims."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median

from harness import Lab, Mode, open_bed

from .rows import Row


class RunFailed(Exception):
    pass


@dataclass(frozen=True)
class Comparison:
    row: Row
    ours: list[float]
    theirs: list[float]

    @property
    def speed_up(self) -> float:
        ratio = median(self.ours) / median(self.theirs)
        return ratio if self.row.unit.more_is_better else 1 / ratio


def run_once(row: Row, mode: Mode, lab: Lab, stage: Path) -> float:
    with open_bed(row.lane, lab, stage) as bed:
        try:
            result = row.measure(bed, mode)
            if mode is Mode.PLAIN:
                bed.assert_on_tcp(result.payload)
            elif mode is Mode.RSOCKETS:
                bed.assert_left_tcp(result.payload, connections=result.connections)
            else:
                bed.assert_on_lane(result.payload, connections=result.connections)
        except AssertionError as error:
            raise RunFailed(f"{row.name}: {error}\n{bed.describe()}") from error
        return result.value


def compare(row: Row, runs: int, lab: Lab, stage: Path) -> Comparison:
    values: dict[Mode, list[float]] = {row.peer: [], Mode.EAGER: []}
    order = list(values)
    for _ in range(runs):
        for mode in order:
            values[mode].append(run_once(row, mode, lab, stage))
        # Neither side always runs on the caches that the other has warmed.
        order.reverse()
    return Comparison(row, values[Mode.EAGER], values[row.peer])
