"""The results as a Markdown table, a row at a time."""

from statistics import median

from .model import Better, Row, Side, Unit
from .runner import Figures

COLUMNS = {"Row": 21, "Measure": 25, "Path": 11, "Result": 40, "Sidelane is": 11, "Target": 6}


def cells(*texts: str) -> str:
    padded = (text.ljust(width) for text, width in zip((*texts, *[""] * len(COLUMNS)), COLUMNS.values(), strict=False))
    return f"| {' | '.join(padded)} |"


def header() -> str:
    return cells(*COLUMNS) + "\n" + cells(*("-" * width for width in COLUMNS.values()))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def summary(values: list[float], unit: Unit) -> str:
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return f"{number(median(values))} {unit.name}".rstrip() + spread


def comparison(ours: float, theirs: float, better: Better) -> str:
    """A ratio above 1 is in Sidelane's favour."""
    if better is Better.LESS_ADDED:
        return f"{ours - theirs:+,.0f}"
    above, below = (ours, theirs) if better is Better.MORE else (theirs, ours)
    return f"{above / below:.2f}x" if below else ""


def lines(row: Row, figures: Figures) -> str:
    def peer_line(peer: Side) -> str:
        verdict = comparison(median(figures[row.ours]), median(figures[peer]), row.unit.better)
        return cells("", "", peer.name, summary(figures[peer], row.unit), verdict, peer.target)

    first = cells(row.name, row.title, row.ours.name, summary(figures[row.ours], row.unit), "", row.ours.target)
    return "\n".join([first, *map(peer_line, row.peers)])
