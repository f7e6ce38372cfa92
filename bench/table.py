"""The results as a Markdown table, a row at a time."""

from collections.abc import Callable
from dataclasses import replace
from statistics import median

from harness.workloads import Result

from .model import Better, CardResult, CountedResult, Row, Side, TimedResult, Unit
from .runner import Figures

COLUMNS = {"Row": 21, "Measure": 25, "Path": 13, "Result": 45, "Sidelane is": 11, "Target": 6}
PROCESSOR_TIME = Unit("µs", Better.LESS)


def make_room_for(rows: list[Row]) -> None:
    COLUMNS["Row"] = max(COLUMNS["Row"], *(len(row.name) for row in rows))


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


def timed_lines(row: Row, ours: list[TimedResult], theirs: list[TimedResult]) -> str:
    """Each ratio is the median of those of the pairs, which drifts less than a ratio of medians."""

    def ratio(figure: Callable[[TimedResult], float]) -> float:
        return median(figure(one) / figure(other) for one, other in zip(ours, theirs, strict=True))

    def processor(results: list[TimedResult]) -> str:
        return summary([replace(result, value=result.processor) for result in results], PROCESSOR_TIME)

    (tcp,) = row.peers
    # TCP's own run tells how many bytes of headers go with a payload.
    off_tcp = max(0, 1 - ratio(lambda result: result.tcp_bytes / result.payload))
    speed, cost = ratio(lambda result: result.value), ratio(lambda result: result.processor)
    return "\n".join(
        [
            cells(row.name, row.title, row.ours.name, f"{summary([*ours], row.unit)}, {off_tcp:.0%} off TCP"),
            cells("", "", tcp.name, summary([*theirs], row.unit), f"{speed:.2f}x", tcp.target),
            cells("", "processor time for each", row.ours.name, processor(ours)),
            cells("", "", tcp.name, processor(theirs), f"{cost:.2f} of it", tcp.processor_target),
        ]
    )


def added_time(row: Row, figures: Figures) -> list[str]:
    """For a card row, the processor time that Sidelane takes beyond that of bare verbs."""
    sides = [[run for run in figures[side] if isinstance(run, CardResult)] for side in (row.ours, *row.peers)]
    if not all(sides):
        return []
    ours, theirs = sides
    added = median(one.busy - other.busy for one, other in zip(ours, theirs, strict=True))
    text = f"{number(added)} µs a message, {number(added * 1e6 / ours[0].size)} µs a MB"
    return [cells("", "processor time added", row.ours.name, text)]


def lines(row: Row, figures: Figures) -> str:
    timed = [[run for run in figures[side] if isinstance(run, TimedResult)] for side in (row.ours, *row.peers)]
    if all(timed):
        return timed_lines(row, *timed)

    def peer_line(peer: Side) -> str:
        verdict = comparison(middle(figures[row.ours]), middle(figures[peer]), row.unit.better)
        return cells("", "", peer.name, summary(figures[peer], row.unit), verdict, peer.target)

    first = cells(row.name, row.title, row.ours.name, summary(figures[row.ours], row.unit), "", row.ours.target)
    return "\n".join([first, *map(peer_line, row.peers), *added_time(row, figures)])
