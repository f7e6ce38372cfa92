"""Runs unmodified programs on either lane and proves where their bytes went. See docs/testing.md."""

from .bed import CARDS, KIB, LANES, MIB, Bed, NotOnLane, lane_bytes, open_bed
from .commands import End, Mode, Process, eventually
from .hosts import Lab
from .stage import LIBRARY, ROOT, staged
from .variants import Variant

__all__ = [
    "CARDS",
    "KIB",
    "LANES",
    "LIBRARY",
    "MIB",
    "ROOT",
    "Bed",
    "End",
    "Lab",
    "Mode",
    "NotOnLane",
    "Process",
    "Variant",
    "eventually",
    "lane_bytes",
    "open_bed",
    "staged",
]
