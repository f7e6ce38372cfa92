"""The results as a Markdown table, a line at a time."""

from statistics import median

from harness import Mode

from .rows import Unit
from .runner import Comparison

COLUMNS = {"Row": 15, "Measure": 15, "Sidelane": 30, "Peer": 39, "Speed-up": 8}
PEER_NAMES = {Mode.PLAIN: "TCP", Mode.RSOCKETS: "rsockets"}


def cells(*texts: str) -> str:
    return "| " + " | ".join(text.ljust(width) for text, width in zip(texts, COLUMNS.values(), strict=True)) + " |"


def header() -> str:
    return cells(*COLUMNS) + "\n" + cells(*("-" * width for width in COLUMNS.values()))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def summary(values: list[float], unit: Unit) -> str:
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return f"{number(median(values))} {unit.name}{spread}"


def line(result: Comparison) -> str:
    row = result.row
    theirs = f"{PEER_NAMES[row.peer]} {summary(result.theirs, row.unit)}"
    return cells(row.name, row.title, summary(result.ours, row.unit), theirs, f"{result.speed_up:.2f}x")
