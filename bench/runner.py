"""Runs a row: Sidelane and its peers in turns, each run proven to have gone the way that it claims."""

import pathlib

from harness import Lab, Mode, open_bed
from harness.workloads import Result

from .model import Path, Row, Side

Figures = dict[Side, list[Result]]


class RunFailed(Exception):
    pass


def run_once(row: Row, side: Side, lab: Lab, stage: pathlib.Path) -> Result:
    settings = {"CARD_SKIP_LARGE": "1", "CARD_GIGABITS": str(row.gigabits)}
    with open_bed(side.bed or row.bed, lab, stage, card_settings=settings) as bed:
        # A report is no default setting, and costs a write to a file for each connection.
        bed.server.writes_report = bed.client.writes_report = False
        try:
            if side.mode is Mode.SMC:
                for end in (bed.server, bed.client):
                    end.run("smc-eid", Mode.PLAIN, privileged=True)
            result = (side.measure or row.measure)(bed, side.mode)
            if side.path is Path.TCP:
                bed.assert_on_tcp(result.payload)
            elif side.path is Path.OFF_TCP:
                bed.assert_left_tcp(result.payload, connections=result.connections)
        except AssertionError as error:
            raise RunFailed(f"{row.name}, {side.name}: {error}\n{bed.describe()}") from error
        return result


def compare(row: Row, runs: int, lab: Lab, stage: pathlib.Path) -> Figures:
    order = [*row.peers, row.ours]
    figures: Figures = {side: [] for side in order}
    for _ in range(runs):
        for side in order:
            figures[side].append(run_once(row, side, lab, stage))
        # No side always runs on the caches that the same other has warmed.
        order.reverse()
    return figures
