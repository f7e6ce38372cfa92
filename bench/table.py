"""The results as a Markdown table, a row at a time."""

from statistics import median

from harness.workloads import Result

from .model import Better, CountedResult, Row, Side, Unit
from .runner import Figures

COLUMNS = {"Row": 21, "Measure": 25, "Path": 13, "Result": 45, "Sidelane is": 11, "Target": 6}


def cells(*texts: str) -> str:
    padded = (text.ljust(width) for text, width in zip((*texts, *[""] * len(COLUMNS)), COLUMNS.values(), strict=False))
    return f"| {' | '.join(padded)} |"


def header() -> str:
    return cells(*COLUMNS) + "\n" + cells(*("-" * width for width in COLUMNS.values()))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def middle(results: list[Result]) -> float:
    return median(result.value for result in results)


def copies(results: list[Result]) -> str:
    """A byte that goes through the rings is copied twice."""
    counts = [result.copied / result.payload for result in results if isinstance(result, CountedResult)]
    return f", {median(counts):.2f} copies a byte" if counts else ""


def summary(results: list[Result], unit: Unit) -> str:
    values = [result.value for result in results]
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return f"{number(median(values))} {unit.name}".rstrip() + spread + copies(results)


def comparison(ours: float, theirs: float, better: Better) -> str:
    """A ratio above 1 is in Sidelane's favour."""
    if better is Better.LESS_ADDED:
        return f"{ours - theirs:+,.0f}"
    above, below = (ours, theirs) if better is Better.MORE else (theirs, ours)
    return f"{above / below:.2f}x" if below else ""


def lines(row: Row, figures: Figures) -> str:
    def peer_line(peer: Side) -> str:
        verdict = comparison(middle(figures[row.ours]), middle(figures[peer]), row.unit.better)
        return cells("", "", peer.name, summary(figures[peer], row.unit), verdict, peer.target)

    first = cells(row.name, row.title, row.ours.name, summary(figures[row.ours], row.unit), "", row.ours.target)
    return "\n".join([first, *map(peer_line, row.peers)])
