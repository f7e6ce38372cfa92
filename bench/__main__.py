"""Compares Sidelane with its peers: the median of interleaved runs, with the least and the greatest."""

import argparse
import contextlib
import os
import platform
import sys
from fnmatch import fnmatch

from harness import CARDS, Lab, staged

from . import table
from .model import Row
from .rows import ROWS
from .runner import RunFailed, compare

LAB_NOTE = """
The rdma and sdp rows run on Soft-RoCE between two emulated guests, and the siw rows on soft iWARP. That is RDMA done
in software, and slower than TCP: it shows that the lane works, and says nothing about hardware."""
CARD_NOTE = """
The card rows are modelled. No card has run them: see docs/cards.md for what the model assumes and leaves out."""


def parse_arguments() -> tuple[list[Row], int]:
    names = ", ".join(row.name for row in ROWS)
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("rows", nargs="*", default=["*"], metavar="ROW", help=f"a name or a pattern: {names}")
    parser.add_argument("--runs", type=int, default=5, help="runs of each side of a row (default: 5)")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    for pattern in arguments.rows:
        if not any(fnmatch(row.name, pattern) for row in ROWS):
            parser.error(f"no row matches '{pattern}'; there are: {names}")
    return [row for row in ROWS if any(fnmatch(row.name, pattern) for pattern in arguments.rows)], arguments.runs


def main() -> int:
    rows, runs = parse_arguments()
    failures = []
    print(f"Linux {platform.release()}, {os.cpu_count()} cores. Runs of each side: {runs}.")
    print("The kernel's counters confirm which way each run's bytes went.\n")
    table.make_room_for(rows)
    print(table.header(), flush=True)
    with staged() as stage, contextlib.closing(Lab()) as lab:
        for row in rows:
            try:
                print(table.lines(row, compare(row, runs, lab, stage)), flush=True)
            except RunFailed as failure:
                failures.append(failure)
                print(table.cells(row.name, row.title, "failed"), flush=True)
    if any(row.bed.startswith("rdma") for row in rows):
        print(LAB_NOTE)
    if any(row.bed in CARDS for row in rows):
        print(CARD_NOTE)
    for reason in failures:
        print(f"\n{reason}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
